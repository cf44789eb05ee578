description: Atlas A3 with the slower 910C bin (sold as 560T a card). A device is one die
extends: cloudmatrix384.yaml
extrapolated: true

chip:
  matmul_flops: {value: 245.76 TFLOP/s, kind: datasheet, source: "Ascend910_9362: 20 cores x 1500 MHz x 8192 FLOP (hicann/runtime 681ef761, platform_config)"}
  vector_flops: {value: 8 TFLOP/s, kind: datasheet, source: "FP32, Ascend/msmodeling 84fec853, tensor_cast/device.py"}
  cores: {value: 20, kind: datasheet, source: "hicann/runtime 681ef761, platform_config"}
