description: CloudMatrix384 (Atlas A3). A device is one die of a 910C card, so a supernode has 768
extends: families/ascend.yaml

chip:
  matmul_flops: {value: 353.9 TFLOP/s, kind: datasheet, source: "24 cores x 1800 MHz x 8192 FLOP (hicann/runtime 681ef761, platform_config)"}
  vector_flops: {value: 11 TFLOP/s, kind: datasheet, source: "FP32, Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  cores: {value: 24, kind: datasheet, source: "hicann/runtime 681ef761, platform_config"}
  memory_bytes: {value: 61.27 GiB, kind: measured, source: "github.com/sgl-project/sglang/issues/29838"}
  power_w: {value: 728 W, kind: assumed, source: "559 kW a supernode: an estimate by SemiAnalysis"}

scale_up:
  topology: {value: switch, kind: datasheet, source: "the non-blocking UB plane; arXiv 2506.12708, through public quotations"}
  devices_per_node: {value: 16, kind: datasheet, source: "8 cards of 2 dies; arXiv 2506.12708, through public quotations"}
  domain_devices: {value: 768, kind: datasheet, source: "48 nodes; arXiv 2506.12708, through public quotations"}
  bandwidth: {value: 196 GB/s, kind: datasheet, source: "392 GB/s a card; arXiv 2506.12708, through public quotations"}
  efficiency: {value: 0.898, kind: fitted, source: "HCCL timings in hudingyi688/aiconfigurator-npu c6a138db, then published training runs"}
  all_to_all_efficiency: {value: 0.653, kind: fitted, source: "HCCL and DeepEP timings, then published training runs"}
  dies_per_card: {value: 2, kind: datasheet, source: "arXiv 2506.12708, through public quotations"}
  die_bandwidth: {value: 270 GB/s, kind: datasheet, source: "arXiv 2506.12708, through public quotations"}
  crowding: {value: 0.132, kind: fitted, source: "HCCL and DeepEP timings, then published training runs"}

scale_out:
  bandwidth: {value: 200 Gb/s, kind: datasheet, source: "the RDMA plane, 400 Gb/s a card; arXiv 2506.12708, through public quotations"}

host:
  bandwidth: {value: 21 GB/s, kind: measured, source: "17 out and 27 in while all 16 dies copy (pierreleca/hyper-parallel 3a16fea6)"}
  memory_bytes: {value: 1.6 TB, kind: assumed, source: "80% of a 2 TB node"}
  storage_bandwidth: {value: 400 Gb/s, kind: datasheet, source: "the VPC plane; arXiv 2506.12708, through public quotations"}

stack:
  dispatchers: {value: [alltoall, allgather, hierarchical, deepep], kind: datasheet, source: "sgl-project/sgl-kernel-npu f425bdf1 has DeepEP kernels for A3"}

kernels:
  gemm_efficiency: {value: 0.672, kind: fitted, source: "published training runs; INT8 GEMMs reach 77 to 83% (arXiv 2506.12708, through public quotations)"}
