"""The optimizers that a model can be trained with. A new one is one entry in OPTIMIZERS."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Optimizer:
    """What an optimizer keeps for each parameter, and what its step moves through memory."""

    title: str
    """The name shown in output."""
    moments: int
    """The tensors of `software.moment_bytes` that it keeps for each parameter, and reads and writes every step."""
    update_bytes: int
    """The other bytes that its step reads and writes for each parameter."""


OPTIMIZERS = {
    # 4 bytes for the gradient norm, 8 for clipping, 12 to read the gradient and to read and write the
    # master weight, and 6 for the cast back to BF16.
    "adam": Optimizer("Adam", moments=2, update_bytes=30),
}
