# Shapes from the published config.json of mistralai/Mixtral-8x22B-v0.1.
name: mixtral-8x22b
num_hidden_layers: 56
hidden_size: 6144
vocab_size: 32000
intermediate_size: 16384
num_attention_heads: 48
num_key_value_heads: 8
n_routed_experts: 8
num_experts_per_tok: 2
moe_intermediate_size: 16384
