"""The memory of one rank: weights, cache and reserve, and the batch that they leave room for."""

from dataclasses import dataclass

import numpy as np

from pangusim.arrays import Floats
from pangusim.cost.blocks import operators
from pangusim.cost.ops import Gemm
from pangusim.serving.deployments import Deployments, Pass, activation_bytes, model_passes, weight_format

CHUNK_TOKENS = 16384  # assumed: a longer prompt is prefilled in pieces, as the serving engines do
LIVE_ACTIVATIONS = 2  # assumed: the widest GEMM's input and output, and as much again for its neighbours


@dataclass(frozen=True)
class Memory:
    """What a rank holds under each deployment. Every array has the shape [deployment]."""

    weight_bytes: Floats
    runtime_bytes: Floats
    """The runtime and the buffers of its communication groups."""
    cache_bytes: Floats
    """The KV cache and the recurrent state of one sequence."""
    activation_bytes: Floats
    """The temporary tensors of one sequence."""

    def total_bytes(self, sequences: Floats) -> Floats:
        """The memory in use with this many sequences in an attention group."""
        return self.weight_bytes + self.runtime_bytes + sequences * (self.cache_bytes + self.activation_bytes)

    def most_sequences(self, limit_bytes: float) -> Floats:
        """The sequences of an attention group that fit in `limit_bytes`."""
        free_bytes = limit_bytes - self.weight_bytes - self.runtime_bytes
        return np.maximum(np.floor(free_bytes / (self.cache_bytes + self.activation_bytes)), 0)


def memory_of(deployments: Deployments) -> Memory:
    """The memory of the deployments, whatever their batch. Drafts add the MTP layers, or one such layer."""
    scenario, shard = deployments.scenario, deployments.shard(1)
    model, stack = scenario.model, scenario.hardware.stack
    passes = model_passes(shard)
    if deployments.drafts.any():
        drafters = np.minimum(deployments.drafts, max(model.num_nextn_predict_layers, 1))
        passes = [Pass(block, on, runs + drafters * (block == model.layers[-1])) for block, on, runs in passes]
        passes.append(Pass("mtp", shard, drafters))
    weights, cache, widest = (np.zeros_like(deployments.tp) for _ in range(3))
    for block, on, copies in passes:
        ops = operators(block, on)
        weights += copies * sum(op.params * weight_format(op, scenario.serving).value_bytes for op in ops)
        cache += copies * sum(op.cache_bytes + op.state_bytes for op in ops)
        for op in ops:
            if isinstance(op.work, Gemm):
                widest = np.maximum(widest, activation_bytes(op.work))
    communicators = np.add(deployments.tp > 1, deployments.ep > deployments.tp, dtype=float)
    in_flight = min(CHUNK_TOKENS / shard.workload.query_len, 1)
    runtime = stack.runtime_bytes + communicators * stack.communicator_bytes
    return Memory(weights, runtime, cache, LIVE_ACTIVATIONS * in_flight * widest)
