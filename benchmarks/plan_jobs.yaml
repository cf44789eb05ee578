# The jobs on which speed.py compares plan quality and time. Each is a scenario without a plan.
DeepSeek-V3, 2,048 H800:
  model: deepseek-v3
  cluster: {hardware: h800, devices: 2048}
  training: {seq_len: 4096, global_batch: 15360, precision: fp8}
  software: {framework: any}
Pangu Ultra MoE, 6,144 910B4:
  model: pangu-ultra-moe-718b
  cluster: {hardware: ascend-910b4-64g, devices: 6144}
  training: {seq_len: 4096, global_batch: 6144}
  software: {framework: any, host: tuned}
The same under MindSpeed:
  model: pangu-ultra-moe-718b
  cluster: {hardware: ascend-910b4-64g, devices: 6144}
  training: {seq_len: 4096, global_batch: 6144}
  software: {framework: mindspeed, host: tuned}
DeepSeek-V3, 256 910B2, MindSpeed:
  model: deepseek-v3
  cluster: {hardware: ascend-910b2, devices: 256}
  training: {seq_len: 4096, global_batch: 1024}
  software: {framework: mindspeed}
Qwen3-30B-A3B, 16 910B2, MindSpeed:
  model: qwen3-30b-a3b
  cluster: {hardware: ascend-910b2, devices: 16}
  training: {seq_len: 8192, global_batch: 128}
  software: {framework: mindspeed}
Qwen3-235B-A22B, 256 H100, Megatron:
  model: qwen3-235b-a22b
  cluster: {hardware: h100, devices: 256}
  training: {seq_len: 4096, global_batch: 2048}
  software: {framework: megatron}
Qwen3-Next, 64 H200:
  model: qwen3-next-80b-a3b
  cluster: {hardware: h200, devices: 64}
  training: {seq_len: 16384, global_batch: 256}
  software: {framework: any}
Mixtral 8x22B, 64 A100, Megatron:
  model: mixtral-8x22b
  cluster: {hardware: a100-80g, devices: 64}
  training: {seq_len: 8192, global_batch: 256}
  software: {framework: megatron}
Kimi K2, 512 B200:
  model: kimi-k2
  cluster: {hardware: b200, devices: 512}
  training: {seq_len: 4096, global_batch: 4096}
  software: {framework: any}
Llama 3.1 70B, 32 910B2, MindSpeed:
  model: llama-3.1-70b
  cluster: {hardware: ascend-910b2, devices: 32}
  training: {seq_len: 8192, global_batch: 128}
  software: {framework: mindspeed}
Llama 3.1 70B at 128K, 256 H100:
  model: llama-3.1-70b
  cluster: {hardware: h100, devices: 256}
  training: {seq_len: 131072, global_batch: 64}
  software: {framework: any}
DeepSeek-V3, 512 H800, thousands of micro-batches:
  model: deepseek-v3
  cluster: {hardware: h800, devices: 512}
  training: {seq_len: 4096, global_batch: 122880, precision: fp8}
  software: {framework: any}
DeepSeek-V3 at 32K, 384 910B2, MindSpeed, tight memory:
  model: deepseek-v3
  cluster: {hardware: ascend-910b2, devices: 384}
  training: {seq_len: 32768, global_batch: 1536}
  software: {framework: mindspeed}
