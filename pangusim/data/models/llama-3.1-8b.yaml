# From the published config.json of meta-llama/Llama-3.1-8B.
name: llama-3.1-8b
num_hidden_layers: 32
hidden_size: 4096
vocab_size: 128256
intermediate_size: 14336
num_attention_heads: 32
num_key_value_heads: 8
hidden_act: silu
rms_norm_eps: 1.0e-5
max_position_embeddings: 131072
rope_theta: 500000
rope_scaling:
  rope_type: llama3
  factor: 8
  original_max_position_embeddings: 8192
  low_freq_factor: 1
  high_freq_factor: 4
