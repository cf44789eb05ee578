# B200 and GB200.
extends: gpu.yaml

chip:
  vector_flops: {value: 80 TFLOP/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  fp4_speedup: {value: 4, kind: datasheet, source: "dense FP4 peak over the BF16 peak"}
  precisions: {value: [bf16, fp16, fp8, mxfp8], kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}

kernels:
  attention_efficiency: {value: 0.561, kind: fitted, source: "GPU kernel timings, then published training runs"}
  attention_backward_efficiency: {value: 0.423, kind: fitted, source: "GPU kernel timings, then published training runs"}
  scan_efficiency: {value: 0.143, kind: fitted, source: "published training runs"}

scale_up:
  bandwidth: {value: 900 GB/s, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  efficiency: {value: 0.474, kind: fitted, source: "nccl-tests timings, then published training runs"}
