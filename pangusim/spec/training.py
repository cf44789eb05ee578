"""The `training` section of a scenario."""

from typing import Annotated

from pydantic import Field

from pangusim.spec.fields import OneOf, Size, Spec, choice
from pangusim.spec.hardware import Precision
from pangusim.spec.optimizers import OPTIMIZERS


class Training(Spec):
    """The work of one training step."""

    seq_len: Size = Field(examples=[4096])
    """The tokens in one sequence."""
    global_batch: Size = Field(examples=[1024])
    """The sequences in one step, over all data-parallel replicas."""
    document_len: Size | None = None
    """The mean length of the documents that are packed into a sequence, if attention stays inside each. Left out,
    a sequence is one document."""
    precision: Annotated[Precision, choice(Precision)] = "bf16"
    """The number format of the linear layers' matmuls. The chip must have it."""
    optimizer: Annotated[str, OneOf(OPTIMIZERS.keys)] = "adam"
    """The optimizer, which decides the state kept for each parameter and the cost of the update."""

    @property
    def tokens_per_step(self) -> int:
        """The tokens in the global batch."""
        return self.seq_len * self.global_batch

    @property
    def eight_bit(self) -> bool:
        """Whether the linear layers' matmuls are in an 8-bit format."""
        return self.precision in ("fp8", "mxfp8")
