model:
  num_hidden_layers: 6
  hidden_size: 1280
  vocab_size: 32000
  num_attention_heads: 8
  n_routed_experts: 32
  num_experts_per_tok: 4
  moe_intermediate_size: 512
  n_shared_experts: 1
cluster:
  hardware: ascend-910b2
  devices: 8
training:
  seq_len: 2048
  global_batch: 32
plan:
  tp: 1
  pp: 1
  vpp: 1
  cp: 1
  ulysses: 1
  ep: 1
  etp: 1
  micro_batch: 4
  schedule: 1f1b
  layout: Et*6L
  sequence_parallel: true
  zero: 1
  dispatcher: alltoall
  recompute: none
  recompute_layers: all
  swap: []
  swap_layers: all
  overlap: [dp]
  placement: static
