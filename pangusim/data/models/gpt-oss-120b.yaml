# From the published config.json of openai/gpt-oss-120b.
name: gpt-oss-120b
num_hidden_layers: 36
hidden_size: 2880
vocab_size: 201088
intermediate_size: 2880
num_attention_heads: 64
num_key_value_heads: 8
head_dim: 64
qkv_bias: true
attention_out_bias: true
attention_sinks: all
sliding_window: 128
n_routed_experts: 128
num_experts_per_tok: 4
moe_intermediate_size: 2880
expert_bias: true
router_bias: true
hidden_act: swigluoai
swiglu_limit: 7
rms_norm_eps: 1.0e-5
max_position_embeddings: 131072
rope_theta: 150000
rope_scaling:
  rope_type: yarn
  factor: 32
  original_max_position_embeddings: 4096
  beta_fast: 32
  beta_slow: 1
  truncate: false
scoring_func: softmax
norm_topk_prob: true
score_correction_bias: false
router_aux_loss_coef: 0.9
layer_types: [
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  sliding, full, sliding, full,
  ]
