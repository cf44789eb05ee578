# A user's profile, as written for release 0.1. Never edit it: every later release must open it.
format: 1
name: our-a2
description: Atlas A2 with 400 Gb/s ports behind a 2:1 fabric
extends: ascend-910b2
chip:
  memory_bytes: {value: 60 GiB, kind: measured, source: "npu-smi"}
kernels:
  gemm_efficiency: {value: 0.8, kind: fitted, source: "our own runs"}
scale_up:
  efficiency: 70%
scale_out:
  bandwidth: 400 Gb/s
  oversubscription: 2
  load_balancing: spray
host:
  bandwidth: 20 GB/s
  launch_s: 30 us
stack:
  dispatchers: [alltoall, hierarchical]
