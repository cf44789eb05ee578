# A scenario with every kind of key, as written for release 0.1. Never edit it: every later release must open it.
model:
  num_hidden_layers: 15
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 32
  vocab_size: 131072
  sandwich_norm: true
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_nope_head_dim: 128
  qk_rope_head_dim: 64
  v_head_dim: 128
  n_routed_experts: 64
  num_experts_per_tok: 8
  moe_intermediate_size: 1024
  n_shared_experts: 1
  first_k_dense_replace: 1
  num_nextn_predict_layers: 1
cluster:
  hardware: profile.yaml
  devices: 128
  scale: {compute: 1, scale_out_bandwidth: 2}
  network: {oversubscription: 4, load_balancing: ecmp, qps: 4, scheduler: rate_paced}
training:
  seq_len: 8k
  global_batch: 256
  precision: bf16
plan:
  tp: 2
  pp: 4
  vpp: 2
  cp: 4
  ulysses: 2
  ep: 16
  etp: 1
  micro_batch: 2
  schedule: 1f1b
  layout: "Et*3|(tt|)*6mL"
  sequence_parallel: true
  zero: 1
  dispatcher: hierarchical
  recompute: [mla_kv, moe_act]
  recompute_layers: [2, 2, 1, 0]
  swap: [probs]
  overlap: [tp, cp, dp, pp, ep]
  placement: static
routing:
  skew: 0.3
software:
  framework: any
  host: tuned
  flash_attention: true
  grouped_gemm: true
  fused_permute: true
  grad_bytes: 4
  moment_bytes: 2
  reuse_fp32_param: false
