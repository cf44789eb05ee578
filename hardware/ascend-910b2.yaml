description: Atlas A2 with Ascend 910B2 (sold as 376T), 8 a node, RoCE
extends: families/ascend.yaml

chip:
  matmul_flops: {value: 353.9 TFLOP/s, kind: datasheet, source: "24 cores x 1800 MHz x 8192 FLOP (hicann/runtime 681ef761, platform_config)"}
  vector_flops: {value: 11 TFLOP/s, kind: datasheet, source: "FP32, Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  cores: {value: 24, kind: datasheet, source: "hicann/runtime 681ef761, platform_config"}
