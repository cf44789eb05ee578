description: GB200 NVL72, 4 a node; a job gets 64 GPUs of a rack
extends: families/blackwell.yaml

chip:
  matmul_flops: {value: 2450 TFLOP/s, kind: datasheet, source: "dense; NVIDIA/dgxc-benchmarking 841f546"}
  cores: {value: 152, kind: assumed, source: "recalled, unverified"}
  memory_bytes: {value: 189471 MiB, kind: measured, source: "ai-dynamo/aiconfigurator 095f58a5"}
  memory_bandwidth: {value: 8000 GB/s, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  power_w: {value: 2000 W, kind: assumed, source: "145 kW a rack: an analyst estimate"}

kernels:
  gemm_efficiency: {value: 0.806, kind: fitted, source: "GPU kernel timings, then published training runs"}

scale_up:
  devices_per_node: {value: 4, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  domain_devices: {value: 64, kind: assumed, source: "jobs use 64 of the 72"}

host:
  bandwidth: {value: 180 GB/s, kind: assumed, source: "80% of half a 450 GB/s C2C link"}
  memory_bytes: {value: 768 GB, kind: assumed, source: "80% of two 480 GB Grace CPUs"}
  launch_s: {value: 65.2 us, kind: fitted, source: "published training runs"}
