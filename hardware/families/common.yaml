# Constants that every chip shares.
format: 1

chip:
  int8_speedup: {value: 2, kind: datasheet, source: "INT8 matmul peak over the BF16 peak"}
  fp4_speedup: {value: 1, kind: datasheet, source: "no FP4 matmuls"}
  fp8_speedup: {value: 2, kind: datasheet, source: "8-bit matmul peak over the BF16 peak, on every chip that has one"}
  tile_rows: {value: 128, kind: assumed, source: "the usual GEMM output tile"}
  tile_columns: {value: 256, kind: assumed, source: "the usual GEMM output tile"}

kernels:
  permute_efficiency: {value: 0.5, kind: measured, source: "MooreThreads/SimuMax 4dcaae51, on B200"}
  unfused_permute_factor: {value: 3.5, kind: assumed, source: "a gather, a multiplication and a scatter with their copies, in place of one pass"}

scale_out:
  oversubscription: {value: 1, kind: assumed, source: "non-blocking; no published figure was found"}
  scheduler: {value: round_robin, kind: datasheet, source: "what collective libraries do today (arXiv 2607.26340)"}
  buffer_bytes: {value: 1 MB, kind: assumed, source: "a few bandwidth-delay products a port"}

stack:
  straggler_spread: {value: 0.0128, kind: fitted, source: "published training runs"}
  typical_skew: {value: 0.0599, kind: fitted, source: "published runs with forced and with real routing"}
  fragmentation: {value: 0.12, kind: assumed, source: "of activations and buffers; reserved memory is 3 to 9% over all allocated in 43 B200 runs that are mostly weights and state (MooreThreads/SimuMax 4dcaae51)"}
  rank_jitter: {value: 0.01, kind: assumed, source: "about the spread of the nodes that straggler_spread fits"}
