# A user's own cluster: a shipped profile, and what differs.
name: our-a2
extends: ascend-910b2
chip:
  memory_bytes: {value: 60 GiB, kind: measured, source: "npu-smi"}
scale_out:
  bandwidth: 400 Gb/s
  oversubscription: 2
