description: DGX A100, 80 GB SXM, 8 a node, 200 Gb/s a GPU
extends: families/gpu.yaml

chip:
  matmul_flops: {value: 312 TFLOP/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  vector_flops: {value: 19.5 TFLOP/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  precisions: {value: [bf16, fp16], kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  cores: {value: 108, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  memory_bytes: {value: 79.2 GiB, kind: assumed, source: "80 GB, as reported on an H800"}
  memory_bandwidth: {value: 2039 GB/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  power_w: {value: 810 W, kind: datasheet, source: "6.5 kW a DGX A100; second-hand"}

kernels:
  gemm_efficiency: {value: 0.852, kind: fitted, source: "GPU kernel timings, then published training runs"}
  attention_efficiency: {value: 0.767, kind: measured, source: "A100 forward timings in MooreThreads/SimuMax 4dcaae51"}
  attention_backward_efficiency: {value: 0.6, kind: measured, source: "A100 backward timings in MooreThreads/SimuMax 4dcaae51"}

scale_up:
  bandwidth: {value: 300 GB/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}
  efficiency: {value: 0.595, kind: fitted, source: "nccl-tests timings, then published training runs"}

scale_out:
  bandwidth: {value: 200 Gb/s, kind: datasheet, source: "stas00/ml-engineering 744d01e1"}

host:
  bandwidth: {value: 25.6 GB/s, kind: assumed, source: "80% of PCIe 4.0 x16"}
