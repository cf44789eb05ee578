"""The weight matrices that an optimizer such as Muon orthogonalises, and the time that this takes."""

from functools import lru_cache
from typing import NamedTuple

from pangusim.cost.blocks import Block
from pangusim.cost.counts import whole_operators
from pangusim.cost.kernels import matmul_time_s
from pangusim.cost.ops import Gemm, Op
from pangusim.spec.hardware import Hardware
from pangusim.spec.model import Model


class Matrices(NamedTuple):
    """The whole weight matrices of one operator: one, or one for each expert."""

    copies: int
    short_side: int
    long_side: int
    routed: bool

    @property
    def params(self) -> int:
        """The parameters of all the copies together."""
        return self.copies * self.short_side * self.long_side


def is_hidden_matrix(block: Block, op: Op) -> bool:
    """Whether an operator's weights are a matrix outside the embedding and the head, which Muon leaves to Adam."""
    return isinstance(op.work, Gemm) and op.work.has_weights and block != "head"


@lru_cache(maxsize=64)
def hidden_matrices(model: Model) -> dict[Block, list[Matrices]]:
    """The hidden matrices of each block, at their size before any sharding."""
    found: dict[Block, list[Matrices]] = {}
    for block, ops in whole_operators(model, 1, None).items():  # no weight depends on the sequence's length
        matrices = found[block] = []
        for op in ops:
            if isinstance(op.work, Gemm) and is_hidden_matrix(block, op) and op.params:
                short_side, long_side = sorted((int(op.work.inputs), int(op.work.outputs)))
                matrices.append(Matrices(int(op.work.groups), short_side, long_side, op.routed))
    return found


def newton_schulz_step_s(hardware: Hardware, matrices: Matrices) -> float:
    """The time of one quintic Newton-Schulz step on one matrix X: A = X Xᵀ, B = b A + c A A, and a X + B X."""
    short, long = matrices.short_side, matrices.long_side
    products = ((short, short, long), (short, short, short), (short, long, short))
    return float(sum(matmul_time_s(hardware, *sizes) for sizes in products))
