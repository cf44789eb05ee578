# Shapes from the published config.json of deepseek-ai/DeepSeek-V2-Lite.
name: deepseek-v2-lite
num_hidden_layers: 27
hidden_size: 2048
vocab_size: 102400
intermediate_size: 10944
num_attention_heads: 16
num_key_value_heads: 16
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
n_routed_experts: 64
num_experts_per_tok: 6
moe_intermediate_size: 1408
n_shared_experts: 2
first_k_dense_replace: 1
