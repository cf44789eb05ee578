# Shapes from the published config.json of mistralai/Mixtral-8x7B-v0.1.
name: mixtral-8x7b
num_hidden_layers: 32
hidden_size: 4096
vocab_size: 32000
intermediate_size: 14336
num_attention_heads: 32
num_key_value_heads: 8
n_routed_experts: 8
num_experts_per_tok: 2
moe_intermediate_size: 14336
