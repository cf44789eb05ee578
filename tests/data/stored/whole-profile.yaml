# A profile that extends nothing, as written for release 0.1. Never edit it: every later release must open it.
format: 1
name: whole-a2
description: An Atlas A2 cluster, with every constant stated
extrapolated: false
chip:
  fp8_speedup: 2
  tile_rows: 128
  tile_columns: 256
  precisions: [bf16, fp16]
  memory_bytes: 60.96 GiB
  memory_bandwidth: 1.6 TB/s
  power_w: 700 W
  matmul_flops: 245.76 TFLOP/s
  vector_flops: 8 TFLOP/s
  cores: 20
kernels:
  permute_efficiency: 0.5
  unfused_permute_factor: 2.12
  gemm_efficiency: 0.829
  gemm_memory_share: 0.584
  fp8_efficiency: 0.85
  attention_efficiency: 0.49
  attention_backward_efficiency: 0.404
  attention_ramp_tokens: 942.0
  vector_efficiency: 0.734
  latency_s: 3 us
scale_out:
  oversubscription: 1
  scheduler: round_robin
  buffer_bytes: 1 MB
  bandwidth: 200 Gb/s
  efficiency: 0.987
  all_to_all_efficiency: 0.968
  latency_s: 10 us
  leaf_devices: 32
  load_balancing: ecmp
  qps: 1
host:
  tuned_share: 0.19
  bandwidth: 25.6 GB/s
  memory_bytes: 1.2 TB
  storage_bandwidth: 25 GB/s
  launch_s: 43.4 us
  expert_launch_share: 0
  sync_s: 8720 us
stack:
  straggler_spread: 0.0108
  typical_skew: 0.0603
  fragmentation: 0.04
  framework: mindspeed
  dispatchers: [alltoall, allgather, hierarchical]
  fused_cross_entropy: false
  keeps_expert_output: true
  dummy_weight_gradients: false
  tp_overlap_share: 0.473
  contention: 0.128
  runtime_bytes: 0.64 GiB
  communicator_bytes: 400 MB
scale_up:
  topology: mesh
  devices_per_node: 8
  domain_devices: 8
  bandwidth: 28 GB/s
  efficiency: 0.685
  all_to_all_efficiency: 0.672
  latency_s: 10 us
