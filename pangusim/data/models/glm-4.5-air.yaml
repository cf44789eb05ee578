# Shapes from the published config.json of zai-org/GLM-4.5-Air.
name: glm-4.5-air
num_hidden_layers: 46
hidden_size: 4096
vocab_size: 151552
intermediate_size: 10944
num_nextn_predict_layers: 1
num_attention_heads: 96
num_key_value_heads: 8
head_dim: 128
qkv_bias: true
n_routed_experts: 128
num_experts_per_tok: 8
moe_intermediate_size: 1408
n_shared_experts: 1
first_k_dense_replace: 1
