description: DGX B200, 8 a node, 400 Gb/s a GPU
extends: families/blackwell.yaml

chip:
  matmul_flops: {value: 2250 TFLOP/s, kind: datasheet, source: "dense; NVIDIA/dgxc-benchmarking 841f546"}
  cores: {value: 148, kind: datasheet, source: "public device listings"}
  memory_bytes: {value: 178.4 GiB, kind: assumed, source: "180 GB, less what an H800 hides"}
  memory_bandwidth: {value: 7700 GB/s, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  power_w: {value: 1790 W, kind: datasheet, source: "14.3 kW a DGX B200; second-hand"}

kernels:
  gemm_efficiency: {value: 0.51, kind: fitted, source: "GPU kernel timings, then published training runs"}
