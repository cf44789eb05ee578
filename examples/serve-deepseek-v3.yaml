# DeepSeek-V3 on 64 Atlas A3 cards. The batch, tp, ep, drafts and overlap of each phase are searched.
model: deepseek-v3
cluster: {hardware: cloudmatrix384, devices: 128, price: 1.5}
serving:
  input_len: 4096
  output_len: 1024
  weights: int8
  tpot_ms: 50
  ttft_ms: 3000
