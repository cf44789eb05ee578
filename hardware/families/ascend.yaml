# Ascend NPUs under MindSpeed. Links are those of an Atlas A2 cluster.
extends: common.yaml

chip:
  precisions: {value: [bf16, fp16], kind: datasheet, source: "Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  memory_bytes: {value: 60.96 GiB, kind: measured, source: "visible to PyTorch: github.com/vllm-project/vllm-omni/issues/1199"}
  memory_bandwidth: {value: 1.6 TB/s, kind: datasheet, source: "arXiv 2506.12708, through public quotations"}
  power_w: {value: 700 W, kind: assumed, source: "5 to 6 kW for an Atlas 800T A2; recalled, unverified"}

kernels:
  gemm_efficiency: {value: 0.897, kind: fitted, source: "Ascend kernel profiles, then published training runs"}
  gemm_memory_share: {value: 0.475, kind: fitted, source: "Ascend kernel profiles, then published training runs"}
  fp8_efficiency: {value: 0.85, kind: assumed, source: "as on GPUs; no Ascend 950 kernel timing was found"}
  attention_efficiency: {value: 0.572, kind: fitted, source: "Ascend kernel profiles, then published training runs"}
  attention_backward_efficiency: {value: 0.402, kind: fitted, source: "Ascend kernel profiles, then published training runs"}
  attention_ramp_tokens: {value: 1170.0, kind: fitted, source: "published training runs"}
  key_gather_efficiency: {value: 0.22, kind: fitted, source: "published training runs"}
  scan_efficiency: {value: 0.12, kind: fitted, source: "published training runs"}
  vector_efficiency: {value: 0.594, kind: fitted, source: "Ascend kernel profiles, then published training runs"}
  latency_s: {value: 3 us, kind: assumed, source: "2 to 5 us in Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  grouped_gemm_efficiency: {value: 0.868, kind: fitted, source: "expert timings in hudingyi688/aiconfigurator-npu 90d7765a, then published training runs"}
  unfused_vector_factor: {value: 1.71, kind: fitted, source: "published training runs"}
  stream_mix_factor: {value: 15.6, kind: fitted, source: "published profiles and training runs"}
  unfused_permute_factor: {value: 2.36, kind: fitted, source: "published training runs"}

scale_up:
  topology: {value: mesh, kind: datasheet, source: "HCCS, one link to each of 7 peers"}
  devices_per_node: {value: 8, kind: datasheet, source: "Atlas 800T A2"}
  domain_devices: {value: 8, kind: datasheet, source: "Atlas 800T A2"}
  bandwidth: {value: 28 GB/s, kind: datasheet, source: "Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  efficiency: {value: 0.67, kind: fitted, source: "collective throughput in Ascend/MindSpeed 028de58c"}
  all_to_all_efficiency: {value: 0.594, kind: fitted, source: "collective throughput in Ascend/MindSpeed 028de58c"}
  crowding: {value: 0.11, kind: measured, source: "18.5 GiB/s a link on 2 ranks and 14.9 on 8 (Ascend/MindSpeed 028de58c)"}
  latency_s: {value: 10 us, kind: assumed, source: "the fixed cost of a collective in Ascend/msmodeling 84fec853, tensor_cast/device.py"}

scale_out:
  bandwidth: {value: 200 Gb/s, kind: datasheet, source: "Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  efficiency: {value: 0.987, kind: measured, source: "24.3 GB/s of payload in profiles in Ascend/msinsight 4e16fca1"}
  all_to_all_efficiency: {value: 0.968, kind: measured, source: "27.0 GiB/s of buffer on 64 ranks (Ascend/MindSpeed 028de58c)"}
  latency_s: {value: 10 us, kind: measured, source: "profiles in Ascend/msinsight 4e16fca1"}
  leaf_devices: {value: 32, kind: assumed, source: "64-port switches, half of them uplinks"}
  load_balancing: {value: ecmp, kind: assumed, source: "RoCE without adaptive routing"}
  qps: {value: 1, kind: datasheet, source: "HCCL_RDMA_QPS_PER_CONNECTION default"}

host:
  bandwidth: {value: 11 GB/s, kind: fitted, source: "published runs that keep the optimizer on the host"}
  memory_bytes: {value: 1.2 TB, kind: assumed, source: "80% of a common 1.5 TB node"}
  storage_bandwidth: {value: 25 GB/s, kind: assumed, source: "one 200 Gb/s port a node"}
  launch_s: {value: 59.4 us, kind: fitted, source: "published training runs"}
  expert_launch_share: {value: 0, kind: assumed, source: "GroupedMatmul is one kernel"}
  sync_s: {value: 1160 us, kind: fitted, source: "published training runs"}
  tuned_share: {value: 0.226, kind: fitted, source: "published training runs"}
  mask_sync_factor: {value: 2.28, kind: fitted, source: "published training runs"}

stack:
  framework: {value: mindspeed, kind: datasheet, source: "Ascend/MindSpeed 028de58c"}
  dispatchers: {value: [alltoall, allgather, hierarchical], kind: datasheet, source: "Ascend/MindSpeed 028de58c; arXiv 2505.04519"}
  fused_cross_entropy: {value: false, kind: measured, source: "FP32 passes over the logits in profiles in Ascend/msinsight 4e16fca1"}
  keeps_expert_output: {value: true, kind: datasheet, source: "arXiv 2505.04519"}
  dummy_weight_gradients: {value: false, kind: datasheet, source: "Ascend/MindSpeed 028de58c"}
  tp_overlap_share: {value: 0.506, kind: fitted, source: "published training runs"}
  contention: {value: 0.117, kind: fitted, source: "published training runs"}
  runtime_bytes: {value: 0.64 GiB, kind: measured, source: "60.96 GiB visible and 60.32 reached (FlagOpen/FlagPerf 1b5a0303)"}
  communicator_bytes: {value: 400 MB, kind: datasheet, source: "2 x HCCL_BUFFSIZE (hicann/hccl 09300b70)"}
  compiles_gates: {value: false, kind: datasheet, source: "torch.compile is replaced by a function that does nothing (Ascend/MindSpeed 028de58c)"}
  fused_gradient_accumulation: {value: false, kind: datasheet, source: "off unless --gemm-gradient-accumulation-fusion is given (Ascend/MindSpeed 028de58c)"}
