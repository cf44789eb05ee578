# About 16B parameters on four Atlas A2 nodes. Small enough for --sampler exhaustive.
format: 1
model: deepseek-v2-lite  # heads and MLA ranks stay as here, since no loss law sees them
reference: deepseek-v2-lite

vary:
  num_hidden_layers: {min: 20, max: 32, step: 2}
  hidden_size: {min: 1792, max: 2560, step: 256}
  n_routed_experts: [64, 96, 128]
  moe_intermediate_size: {min: 768, max: 1536, step: 256}
  num_experts_per_tok: [4, 6, 8]
  n_shared_experts: [1, 2]

limits:
  total_params: {min: 13B, max: 19B}
  active_params: {max: 3.5B}
  granularity: {min: 2.5, max: 12}  # the reference has 2.9

loss:
  tokens: 2T

cluster:
  hardware: ascend-910b2
  devices: 32
training:
  seq_len: 4096
  global_batch: 256

serving:  # assumed traffic
  input_len: 2048
  output_len: 512

trials: 120
