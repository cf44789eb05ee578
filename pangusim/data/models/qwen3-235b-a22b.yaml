# Shapes from the published config.json of Qwen/Qwen3-235B-A22B.
name: qwen3-235b-a22b
num_hidden_layers: 94
hidden_size: 4096
vocab_size: 151936
intermediate_size: 12288
num_attention_heads: 64
num_key_value_heads: 4
head_dim: 128
qk_norm: true
n_routed_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 1536
