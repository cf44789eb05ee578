# Pangu Ultra MoE as its paper trained it (arXiv 2505.04519).
# The chip bin, sequence length and batch are derived: see reports/pangu-ultra-moe.md.
model: pangu-ultra-moe-718b
cluster:
  hardware: ascend-910b4-64g
  devices: 6144
training:
  seq_len: 4096
  global_batch: 6144
  precision: bf16
plan:
  tp: 8
  pp: 16
  vpp: 2
  schedule: 1f1b
  ep: 32
  micro_batch: 2
  layout: "Ett|(tt|)*29tm|L"
  dispatcher: hierarchical
  recompute: [mla_kv, permute, moe_act]
  recompute_layers: all
  swap: [probs]
  overlap: [tp, dp, pp, ep]
software:
  host: tuned
