# Shapes from the published config.json of meta-llama/Llama-3.1-8B.
name: llama-3.1-8b
num_hidden_layers: 32
hidden_size: 4096
vocab_size: 128256
intermediate_size: 14336
num_attention_heads: 32
num_key_value_heads: 8
