"""The output of the Ascend profiler (torch_npu.profiler and msprof), read one rank at a time."""
