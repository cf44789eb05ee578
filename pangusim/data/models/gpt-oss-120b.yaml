# Shapes from the published config.json of openai/gpt-oss-120b.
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
