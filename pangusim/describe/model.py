"""A model's layers, parameters and FLOPs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pangusim.cost.counts import NOT_IN_MEGATRON, CacheCounts, ModelCounts, count_cache, count_model
from pangusim.io.units import format_amount
from pangusim.result import Result
from pangusim.spec.attention_types import ATTENTION_TYPES
from pangusim.spec.fields import Size, Spec
from pangusim.spec.model import Layer, Model
from pangusim.spec.model_sources import load_model

if TYPE_CHECKING:
    import pandas as pd

_FEED_FORWARD_TITLES = {"dense": "dense MLP", "moe": "MoE"}


class _Arguments(Spec):
    seq_len: Size


def _title(layer: Layer) -> str:
    titles = []
    if layer.mixer in ATTENTION_TYPES:
        titles.append(ATTENTION_TYPES[layer.mixer].title)
    if layer.feed_forward in _FEED_FORWARD_TITLES:
        titles.append(_FEED_FORWARD_TITLES[layer.feed_forward])
    return " + ".join(titles)


@dataclass(frozen=True, repr=False)
class ModelDescription(Result):
    """What was understood of a model, with its parameters and its FLOPs at one sequence length."""

    name: str
    """The model's own name, or else the path that it was read from."""
    model: Model
    seq_len: int
    counts: ModelCounts
    cache: CacheCounts

    @property
    def warnings(self) -> tuple[str, ...]:
        """What is approximated in this model."""
        return self.model.caveats

    @property
    def layers(self) -> list[tuple[int, str]]:
        """How many layers there are of each kind, as in `(58, "full attention + MoE")`."""
        return [(count, _title(layer)) for layer, count in Counter(self.model.layers).items()]

    @property
    def parameters(self) -> dict[str, int]:
        """The counts of parameters, under their JSON keys."""
        input_embedding = 0 if self.model.tie_word_embeddings else self.counts.embedding_params
        return {
            "total_params": self.counts.total_params,
            "routed_expert_params": self.counts.routed_params,
            "active_params": self.counts.active_params,
            "active_params_without_input_embedding": self.counts.active_params - input_embedding,
            "mtp_params": self.counts.mtp_params,
        }

    @property
    def flops_by_part(self) -> dict[str, int]:
        """One token's forward and backward FLOPs in each part of the model, largest first."""
        forward = self.counts.forward_flops
        # The backward pass takes twice the FLOPs of the forward pass.
        parts = {part: round(3 * flops) for part, flops in forward.items() if part not in NOT_IN_MEGATRON}
        return dict(sorted(parts.items(), key=lambda item: -item[1]))

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim model --json` prints."""
        return {
            **self.parameters,
            "seq_len": self.seq_len,
            "flops_per_token": self.counts.flops_per_token,
            "flops_per_token_full_attention": self.counts.flops_per_token_full_attention,
            "flops_per_token_by_part": self.flops_by_part,
            "kv_bytes_per_token": self.cache.kv_bytes_per_token,
            "state_bytes_per_sequence": self.cache.state_bytes,
            "model": self.model.model_dump(mode="json", exclude_defaults=True),
            "warnings": list(self.warnings),
        }

    def to_frame(self) -> pd.DataFrame:
        """One row for each part of the model, with its FLOPs for one token and their share of the total."""
        import pandas as pd

        rows = [(part, flops, flops / self.counts.flops_per_token) for part, flops in self.flops_by_part.items()]
        return pd.DataFrame(rows, columns=["part", "flops_per_token", "share"])

    def summary(self) -> str:
        """The parameters and FLOPs, in one line."""
        total, active = format_amount(self.counts.total_params), format_amount(self.counts.active_params)
        return (
            f"{self.name} has {total} parameters, of which {active} are active, and takes "
            f"{self.counts.flops_per_token / 1e9:,.4g} GFLOPs a token at sequence length {self.seq_len}"
        )


def describe_model(config: str | Path | Mapping[str, Any] | Model, seq_len: int | str = 4096) -> ModelDescription:
    """Read a model, and count its parameters and its FLOPs at the sequence length `seq_len`, such as 8192 or "8k".

    `config` is a preset's name, a Hugging Face config.json or its folder, a model file, or a mapping of either kind
    of keys. Raises InputError if it cannot be read.
    """
    length = _Arguments(seq_len=seq_len).seq_len
    model = load_model(config)
    name = model.name or (str(config) if isinstance(config, str | Path) else "The model")
    return ModelDescription(name, model, length, count_model(model, length), count_cache(model, length))
