description: Atlas A2 with the 64 GB Ascend 910B4 (sold as 280T), 8 a node, RoCE
extends: families/ascend.yaml

chip:
  matmul_flops: {value: 245.76 TFLOP/s, kind: datasheet, source: "20 cores x 1500 MHz x 8192 FLOP (hicann/runtime 681ef761, platform_config)"}
  vector_flops: {value: 8 TFLOP/s, kind: datasheet, source: "FP32, Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  cores: {value: 20, kind: datasheet, source: "hicann/runtime 681ef761, platform_config"}
