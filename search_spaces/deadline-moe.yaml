# The best model that 256 NPUs can train in 60 days and that we can afford to serve, with two attention designs.
format: 1
model: qwen3-30b-a3b
reference: qwen3-30b-a3b  # trained for the same 60 days

deadline: 60d
objectives: [throughput, loss]
loss:
  max_tokens: 10T  # all the data that there is

vary:
  num_hidden_layers: {min: 32, max: 56, step: 4}
  hidden_size: {min: 2048, max: 3584, step: 512}
  n_routed_experts: [96, 128, 192, 256]
  moe_intermediate_size: {min: 512, max: 1536, step: 256}
  num_experts_per_tok: [6, 8]
  n_shared_experts: [0, 1]
  attention:
    gqa: {}  # the base model's own: 32 heads on 4 KV heads
    mla: {q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, qk_rope_head_dim: 64, v_head_dim: 128, qk_norm: false}

limits:
  total_params: {min: 20B, max: 120B}
  serving_device_s: {max: 2.5}  # device-seconds a request

cluster:
  hardware: ascend-910b2
  devices: 256
training:
  seq_len: 4096
  global_batch: 1024

serving:
  input_len: 4096
  output_len: 1024
  tpot_ms: 50

trials: 160
