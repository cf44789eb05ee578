"""The optimizers that a model can be trained with. A new one is one entry in OPTIMIZERS."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Optimizer:
    """What an optimizer keeps for each parameter, and what its step moves through memory."""

    title: str
    """The name shown in output."""
    moments: int
    """The tensors of `software.moment_bytes` that it keeps for each parameter, and reads and writes every step."""
    update_bytes: int
    """The other bytes that its step reads and writes for each parameter, with an FP32 master weight."""
    matrix_moments: int | None = None
    """Takes the place of `moments` for the weight matrices outside the embedding and the head."""
    newton_schulz_steps: int = 0
    """The iterations with which it orthogonalises the update of each such matrix, which it must hold whole."""

    def moments_kept(self, params: Any, matrix_params: Any) -> Any:
        """The number of moment values kept for `params` parameters, of which `matrix_params` are in such matrices."""
        for_matrices = self.moments if self.matrix_moments is None else self.matrix_moments
        return self.moments * (params - matrix_params) + for_matrices * matrix_params


OPTIMIZERS = {
    # 4 bytes for the gradient norm, 8 for clipping, 12 to read the gradient and to read and write the
    # master weight, and 6 for the cast back to BF16.
    "adam": Optimizer("Adam", moments=2, update_bytes=30),
    # Five steps are the default of Megatron and MindSpeed. Embeddings, the head and vectors stay with Adam.
    "muon": Optimizer("Muon", moments=2, update_bytes=30, matrix_moments=1, newton_schulz_steps=5),
}
