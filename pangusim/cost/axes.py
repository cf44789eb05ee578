"""The named axes of the cost model's arrays."""

FWD, DGRAD, WGRAD = PASSES = range(3)
"""The `pass` axis: the forward, the gradient of the input, and the gradient of the weights."""

FWD_BWD_OVERLAP = len(PASSES)
PASS_KINDS = range(len(PASSES) + 1)
"""The `pass_kind` axis: the three passes, each run alone, and then all three run together under EP overlap."""

DENSE_PARAMS, ROUTED_PARAMS = PARAM_KINDS = range(2)
"""The `param_kind` axis: parameters outside the routed experts, and inside them. Different groups replicate each."""
