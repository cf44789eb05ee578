# NVIDIA GPUs under Megatron, on rail-optimised InfiniBand.
extends: common.yaml

kernels:
  gemm_memory_share: {value: 0.823, kind: fitted, source: "GPU kernel timings, then published training runs"}
  fp8_efficiency: {value: 0.81, kind: fitted, source: "GPU kernel timings, then published training runs"}
  attention_ramp_tokens: {value: 461.0, kind: fitted, source: "GPU kernel timings, then published training runs"}
  key_gather_efficiency: {value: 1, kind: assumed, source: "chosen keys go straight into shared memory; no training timing was found"}
  scan_efficiency: {value: 1, kind: assumed, source: "the Triton kernels of fla-org/flash-linear-attention are taken to be memory-bound"}
  vector_efficiency: {value: 0.661, kind: fitted, source: "GPU kernel timings, then published training runs"}
  latency_s: {value: 3 us, kind: measured, source: "the smallest GEMMs in ai-dynamo/aiconfigurator 095f58a5"}
  unfused_vector_factor: {value: 1.1, kind: assumed, source: "Transformer Engine fuses most vector work by hand"}
  plain_vector_factor: {value: 2.74, kind: fitted, source: "published training runs"}

scale_up:
  topology: {value: switch, kind: datasheet, source: "NVSwitch; NVIDIA/dgxc-benchmarking 841f546"}
  devices_per_node: {value: 8, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  domain_devices: {value: 8, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  all_to_all_efficiency: {value: 0.586, kind: fitted, source: "nccl-tests timings, then published training runs"}
  latency_s: {value: 15 us, kind: measured, source: "small collectives in ai-dynamo/aiconfigurator 095f58a5"}
  deepep_speedup: {value: 1.38, kind: fitted, source: "published training runs"}

scale_out:
  bandwidth: {value: 400 Gb/s, kind: datasheet, source: "NVIDIA/dgxc-benchmarking 841f546"}
  efficiency: {value: 0.95, kind: measured, source: "46 to 49 GB/s of 50 (NVIDIA/nccl-tests, threads 267 and 290)"}
  all_to_all_efficiency: {value: 0.971, kind: fitted, source: "dispatch timings of arXiv 2603.07685, then published training runs"}
  latency_s: {value: 3.7 us, kind: measured, source: "across leaves; arXiv 2505.09343"}
  leaf_devices: {value: 256, kind: assumed, source: "32 nodes on one leaf a rail"}
  load_balancing: {value: spray, kind: assumed, source: "InfiniBand adaptive routing"}
  qps: {value: 1, kind: assumed, source: "one queue pair a connection"}

host:
  bandwidth: {value: 51 GB/s, kind: assumed, source: "80% of PCIe 5.0 x16"}
  memory_bytes: {value: 1.6 TB, kind: assumed, source: "80% of 2 TB; NVIDIA/dgxc-benchmarking 841f546"}
  storage_bandwidth: {value: 50 GB/s, kind: assumed, source: "one 400 Gb/s port a node"}
  launch_s: {value: 33 us, kind: fitted, source: "published training runs"}
  expert_launch_share: {value: 0.143, kind: fitted, source: "published training runs"}
  sync_s: {value: 621 us, kind: fitted, source: "published training runs"}
  tuned_share: {value: 0.507, kind: fitted, source: "published training runs"}

stack:
  framework: {value: megatron, kind: datasheet, source: "NVIDIA/Megatron-LM d98e8a64"}
  dispatchers: {value: [alltoall, allgather, hierarchical, deepep], kind: assumed, source: "Megatron's three, and the hierarchical one, which needs only standard collectives"}
  fused_cross_entropy: {value: true, kind: assumed, source: "Transformer Engine fuses it in place"}
  keeps_expert_output: {value: false, kind: datasheet, source: "NVIDIA/Megatron-LM d98e8a64"}
  dummy_weight_gradients: {value: true, kind: datasheet, source: "Transformer Engine d0067d0d"}
  tp_overlap_share: {value: 0.644, kind: fitted, source: "published training runs"}
  contention: {value: 0.0854, kind: fitted, source: "published training runs"}
  runtime_bytes: {value: 1 GiB, kind: assumed, source: "the CUDA context; recalled, unverified"}
  communicator_bytes: {value: 200 MB, kind: assumed, source: "NCCL buffers; recalled, unverified"}
