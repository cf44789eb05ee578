# Shapes from the published config.json of moonshotai/Kimi-K2-Instruct.
name: kimi-k2
num_hidden_layers: 61
hidden_size: 7168
vocab_size: 163840
intermediate_size: 18432
num_attention_heads: 64
num_key_value_heads: 64
q_lora_rank: 1536
kv_lora_rank: 512
qk_nope_head_dim: 128
qk_rope_head_dim: 64
v_head_dim: 128
n_routed_experts: 384
num_experts_per_tok: 8
moe_intermediate_size: 2048
n_shared_experts: 1
first_k_dense_replace: 1
