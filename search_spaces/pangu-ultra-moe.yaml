# About 700B parameters on 6,144 Ascend NPUs: the question that Pangu Ultra MoE (arXiv 2505.04519) asked.
# The paper does not publish its ranges. These hold its eight finalists and keep its multiples of 256.
format: 1
model: pangu-ultra-moe-718b  # heads and MLA ranks stay as here, since no loss law sees them
reference: deepseek-v3
landmarks: [pangu-ultra-moe-718b]

vary:
  num_hidden_layers: {min: 52, max: 74}
  hidden_size: {min: 5632, max: 8704, step: 256}
  n_routed_experts: [192, 224, 240, 256, 288, 320, 384, 512]  # all but the paper's 240 divide over ep 32
  moe_intermediate_size: {min: 1280, max: 2816, step: 256}
  num_experts_per_tok: [4, 6, 8, 10]
  n_shared_experts: [1, 2]

limits:  # proportions keep to the defaults, which are those of published models
  total_params: {min: 640B, max: 790B}
  active_params: {min: 25B, max: 50B}

cluster:
  hardware: ascend-910b4-64g
  devices: 6144
training:
  seq_len: 4096
  global_batch: 6144

serving:  # The paper ranks by inference throughput too, but gives no traffic, so this is assumed.
  input_len: 4096
  output_len: 1024
  weights: int8
  tpot_ms: 100

trials: 300
