# A space that plans in milliseconds: one node, with most of the plan given.
format: 1
model:
  name: tiny
  num_hidden_layers: 8
  hidden_size: 1024
  vocab_size: 32000
  num_attention_heads: 8
  n_routed_experts: 16
  num_experts_per_tok: 4
  moe_intermediate_size: 512
  n_shared_experts: 1
vary:
  num_hidden_layers: {min: 6, max: 12, step: 2}
  hidden_size: [768, 1024, 1280]
  n_routed_experts: [8, 16, 32]
  moe_intermediate_size: [256, 512, 768]
limits:
  total_params: {min: 200M, max: 600M}
  hidden_per_layer: {}
  granularity: {}
  attention_share: {}
loss:
  tokens: 100B
cluster:
  hardware: ascend-910b2
  devices: 8
training:
  seq_len: 2048
  global_batch: 32
plan: {tp: 1, pp: 1, cp: 1, etp: 1, zero: 1, recompute: none, swap: [], placement: static, dispatcher: alltoall}
trials: 20
