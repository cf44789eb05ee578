# Shapes from the model class in github.com/vllm-project/vllm-ascend (paper: arXiv 2505.21411).
name: pangu-pro-moe-72b
num_hidden_layers: 48
hidden_size: 5120
vocab_size: 153376
num_attention_heads: 40
num_key_value_heads: 8
qkv_bias: true
attention_out_bias: true
n_routed_experts: 64
num_experts_per_tok: 8
moe_intermediate_size: 1344
shared_expert_intermediate_size: 5376
router_bias: true
n_group: 8
grouped_routing: true
