# From the published config.json of meta-llama/Llama-2-7b-hf.
name: llama-2-7b
num_hidden_layers: 32
hidden_size: 4096
vocab_size: 32000
intermediate_size: 11008
num_attention_heads: 32
num_key_value_heads: 32
hidden_act: silu
rms_norm_eps: 1.0e-5
max_position_embeddings: 4096
rope_theta: 10000
