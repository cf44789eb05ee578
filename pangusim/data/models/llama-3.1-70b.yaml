# Shapes from the published config.json of meta-llama/Llama-3.1-70B.
name: llama-3.1-70b
num_hidden_layers: 80
hidden_size: 8192
vocab_size: 128256
intermediate_size: 28672
num_attention_heads: 64
num_key_value_heads: 8
