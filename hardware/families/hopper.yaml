# H100, H800 and H200.
extends: gpu.yaml

chip:
  matmul_flops: {value: 989 TFLOP/s, kind: datasheet, source: "dense; NVIDIA/dgxc-benchmarking 841f546"}
  vector_flops: {value: 67 TFLOP/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  precisions: {value: [bf16, fp16, fp8], kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  cores: {value: 132, kind: datasheet, source: "deepseek-ai/profile-data 44960242"}
  memory_bytes: {value: 79.1 GiB, kind: measured, source: "deepseek-ai/profile-data 44960242"}
  memory_bandwidth: {value: 3350 GB/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  power_w: {value: 1275 W, kind: datasheet, source: "10.2 kW a DGX H100; second-hand"}

kernels:
  gemm_efficiency: {value: 0.834, kind: fitted, source: "GPU kernel timings, then published training runs"}
  attention_efficiency: {value: 0.588, kind: measured, source: "forward timings in ai-dynamo/aiconfigurator 095f58a5"}
  attention_backward_efficiency: {value: 0.653, kind: fitted, source: "GPU kernel timings, then published training runs"}
  plain_attention_efficiency: {value: 0.401, kind: fitted, source: "published training runs"}

scale_up:
  bandwidth: {value: 450 GB/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  efficiency: {value: 0.651, kind: fitted, source: "nccl-tests timings, then published training runs"}
