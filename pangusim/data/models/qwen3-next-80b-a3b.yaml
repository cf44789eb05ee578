# From the published config.json of Qwen/Qwen3-Next-80B-A3B.
name: qwen3-next-80b-a3b
num_hidden_layers: 48
hidden_size: 2048
vocab_size: 151936
intermediate_size: 5120
num_attention_heads: 16
num_key_value_heads: 2
head_dim: 256
qk_norm: true
attention_output_gate: true
linear_num_key_heads: 16
linear_num_value_heads: 32
linear_key_head_dim: 128
linear_value_head_dim: 128
linear_conv_kernel_dim: 4
n_routed_experts: 512
num_experts_per_tok: 10
moe_intermediate_size: 512
shared_expert_intermediate_size: 512
shared_expert_gate: true
hidden_act: silu
rms_norm_eps: 1.0e-6
max_position_embeddings: 262144
rope_theta: 10000000
partial_rotary_factor: 0.25
scoring_func: softmax
norm_topk_prob: true
score_correction_bias: false
router_aux_loss_coef: 0.001
layer_types: [
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  gated_delta, gated_delta, gated_delta, full,
  ]
