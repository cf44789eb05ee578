# Shapes from the published config.json of Qwen/Qwen3-30B-A3B.
name: qwen3-30b-a3b
num_hidden_layers: 48
hidden_size: 2048
vocab_size: 151936
intermediate_size: 6144
num_attention_heads: 32
num_key_value_heads: 4
head_dim: 128
qk_norm: true
n_routed_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 768
