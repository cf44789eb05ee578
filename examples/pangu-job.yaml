# The Pangu Ultra MoE job with no plan, for `plan`, `whatif` and `capacity` to search one.
model: pangu-ultra-moe-718b
cluster:
  hardware: ascend-910b4-64g
  devices: 6144
training:
  seq_len: 4096
  global_batch: 6144
software:
  host: tuned
