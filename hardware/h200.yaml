description: DGX H200, 8 a node, 400 Gb/s a GPU
extends: families/hopper.yaml

chip:
  memory_bytes: {value: 139.8 GiB, kind: assumed, source: "141 GB, less what an H800 hides"}
  memory_bandwidth: {value: 4800 GB/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
