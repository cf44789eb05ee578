# A 30B model on four Atlas A2 nodes, with no plan.
model: qwen3-30b-a3b
cluster:
  hardware: ascend-910b2
  devices: 32
training:
  seq_len: 4096
  global_batch: 256
