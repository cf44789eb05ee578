"""The cost model: blocks list their operators, and kernels and collectives price them.

Sizes and times are NumPy columns with one row for each sharding, so one estimate is a batch of one.
"""
