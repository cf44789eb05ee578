description: DGX H100, 8 a node, 400 Gb/s a GPU
extends: families/hopper.yaml
