# Qwen3-235B through 4K, 32K and 128K on Atlas A2. The tokens, batches and price are examples.
model: qwen3-235b-a22b
cluster: {hardware: ascend-910b2, devices: 2048, price: 1}
training:
  seq_len: 4096
  global_batch: 8192
  optimizer: muon
  phases:
    - {name: 4k, tokens: 10T, document_len: 2048}
    - {name: 32k, tokens: 500B, seq_len: 32768, global_batch: 1024, document_len: 8192}
    - {name: 128k, tokens: 100B, seq_len: 131072, global_batch: 256, document_len: 32768}
