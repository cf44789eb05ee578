description: Atlas 850e with Ascend 950DT, 16 a node, 128 a supernode
extends: families/ascend.yaml

chip:
  matmul_flops: {value: 432.5 TFLOP/s, kind: datasheet, source: "32 cores x 1650 MHz x 8192 FLOP (hicann/runtime 681ef761, platform_config)"}
  vector_flops: {value: 27 TFLOP/s, kind: assumed, source: "the 950PR figure of msmodeling, scaled by cores"}
  cores: {value: 32, kind: datasheet, source: "hicann/runtime 681ef761, platform_config"}
  fp4_speedup: {value: 4, kind: measured, source: "1701 TFLOP/s in DeepGEMM-Ascend 0937b5f2"}
  precisions: {value: [bf16, fp16, fp8, mxfp8], kind: datasheet, source: "Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  memory_bytes: {value: 137 GiB, kind: assumed, source: "144 GiB, less the share that a 910B hides"}
  memory_bandwidth: {value: 4 TB/s, kind: datasheet, source: "cann-recipes-train 956ea346; DeepGEMM-Ascend 0937b5f2 reaches 3.46"}
  power_w: {value: 1200 W, kind: assumed, source: "no figure was found"}

kernels:
  key_gather_efficiency: {value: 0.538, kind: fitted, source: "published training runs"}
  gemm_efficiency: {value: 0.916, kind: fitted, source: "GEMM timings in deepseek-ai/DeepGEMM-Ascend 0937b5f2, then published training runs"}
  fp8_efficiency: {value: 0.95, kind: measured, source: "95 to 100% in deepseek-ai/DeepGEMM-Ascend 0937b5f2; over 1.8 times BF16 in cann-recipes-train ac583bfe"}
  vector_efficiency: {value: 0.511, kind: fitted, source: "published profiles and training runs"}
  attention_backward_efficiency: {value: 0.619, kind: fitted, source: "published profiles and training runs"}

scale_up:
  topology: {value: switch, kind: datasheet, source: "Atlas 850e, in cann-recipes-train 956ea346"}
  devices_per_node: {value: 16, kind: datasheet, source: "Atlas 850e, in cann-recipes-train 956ea346"}
  domain_devices: {value: 128, kind: datasheet, source: "Atlas 850e, in cann-recipes-train 956ea346"}
  bandwidth: {value: 400 GB/s, kind: datasheet, source: "Atlas 850e, in cann-recipes-train 956ea346"}
  efficiency: {value: 0.86, kind: assumed, source: "as its all-to-all"}
  all_to_all_efficiency: {value: 0.86, kind: measured, source: "a combine reaches 346 GB/s on 8 ranks and 275 on 128 (deepseek-ai/DeepEP-Ascend 31a754eb)"}
  crowding: {value: 0.08, kind: measured, source: "the same two rates"}

scale_out:
  bandwidth: {value: 50 GB/s, kind: datasheet, source: "Atlas 850e, in cann-recipes-train 956ea346"}

host:
  bandwidth: {value: 37 GB/s, kind: measured, source: "43 in and 37 out with 8 ranks (cann-recipes-train 517a7557)"}
  memory_bytes: {value: 1.2 TB, kind: assumed, source: "80% of 1536 GB; Atlas 850e, in cann-recipes-train 956ea346"}
  storage_bandwidth: {value: 400 Gb/s, kind: assumed, source: "as on A3"}

stack:
  dispatchers: {value: [alltoall, allgather, hierarchical, deepep], kind: assumed, source: "as on A3"}
