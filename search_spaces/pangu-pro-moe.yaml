# 60 to 80B parameters, over the depths, widths and expert counts that Pangu Pro MoE (arXiv 2505.21411)
# searched. The batch of 4M tokens is the paper's; it gives no cluster size, so 512 NPUs is assumed.
format: 1
model:  # Pangu Pro MoE without the keys that vary. Heads stay as here, since no loss law sees them.
  vocab_size: 153376
  num_attention_heads: 40
  num_key_value_heads: 8
  head_dim: 128
  qkv_bias: true
  attention_out_bias: true
  num_experts_per_tok: 8
  router_bias: true
  n_group: 8
  grouped_routing: true
  hidden_act: silu
  rms_norm_eps: 1.0e-5
  rope_theta: 1000000
  scoring_func: softmax
  norm_topk_prob: false
  score_correction_bias: false
reference: pangu-pro-moe-72b

vary:
  num_hidden_layers: {min: 40, max: 64, step: 2}
  hidden_size: {min: 4096, max: 8192, step: 256}
  n_routed_experts: [32, 48, 64]
  moe_intermediate_size: {min: 1024, max: 2560, step: 256}
  n_shared_experts: [1, 2, 3, 4]

limits:  # proportions keep to the defaults, which are those of published models
  total_params: {min: 60B, max: 80B}
  active_params: {min: 8B, max: 22B}

cluster:
  hardware: ascend-910b2
  devices: 512
training:
  seq_len: 4096
  global_batch: 1024

serving:  # assumed traffic
  input_len: 2048
  output_len: 1024
  weights: int8
  tpot_ms: 100

trials: 300
