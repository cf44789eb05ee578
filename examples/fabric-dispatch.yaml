# The expert all-to-all of DeepSeek-V3 over eight Atlas A2 nodes, on two leaves.
#   pangusim fabric examples/fabric-dispatch.yaml --set cluster.network.oversubscription=4
#   pangusim fabric examples/fabric-dispatch.yaml --set cluster.hardware=cloudmatrix384
model: deepseek-v3
cluster:
  hardware: ascend-910b2
  devices: 1024
training:
  seq_len: 4096
  global_batch: 4096
plan:
  tp: 4
  pp: 8
  ep: 64
  dispatcher: alltoall
  recompute: full
routing:
  skew: 0.5
