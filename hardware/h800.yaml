description: H800, an H100 with slower NVLink, 8 a node, 400 Gb/s a GPU
extends: families/hopper.yaml

scale_up:
  bandwidth: {value: 200 GB/s, kind: datasheet, source: "arXiv 2505.09343"}
  efficiency: {value: 0.8, kind: measured, source: "160 GB/s; arXiv 2505.09343"}
  all_to_all_efficiency: {value: 0.78, kind: measured, source: "153 to 158 GB/s (deepseek-ai/DeepEP v1.2.1)"}
  deepep_speedup: {value: 1, kind: measured, source: "the all-to-all efficiency above is DeepEP's own"}
