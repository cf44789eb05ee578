"""The named axes of the cost model's time arrays."""

FWD, DGRAD, WGRAD = PASSES = range(3)
"""The `pass` axis: the forward, the gradient of the input, and the gradient of the weights."""

FWD_BWD_OVERLAP = len(PASSES)
PASS_KINDS = range(len(PASSES) + 1)
"""The `pass_kind` axis: the three passes, each run alone, and then all three run together under EP overlap."""
