"""The kinds of attention that a layer can have. A new one is a function that lists its operators, and an entry here."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class AttentionType:
    """One value of `model.layer_types`. Linear attention and Mamba count as attention here."""

    title: str
    """The name shown in output."""
    operators: str
    """The function, as `module:name`, that takes a `Shard` and returns the operators.

    It is named and not imported, because scenarios are validated before the cost model is loaded.
    """
    required_keys: Mapping[str, int] = field(default_factory=dict)
    """The model keys that it needs, each with a usual value to suggest."""
    optional_keys: tuple[str, ...] = ()
    """Further model keys that only this type reads."""
    cp_splits: str | None = None
    """The model key whose heads context parallelism shares out, in a type that cannot split the sequence."""
    caveat: str = ""
    """What the cost model approximates. Every estimate of a model with such layers repeats it."""


_BLOCKS = "pangusim.cost.blocks.attention"
_INDEXER = {"index_n_heads": 64, "index_head_dim": 128, "index_topk": 2048}
_LATENT = {"q_lora_rank": 1536, "kv_lora_rank": 512}
_GROUPED_OUTPUT = {"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 8, "sliding_window": 128}
_STATE = {"linear_num_value_heads": 32, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
_KEYED_STATE = _STATE | {"linear_num_key_heads": 16, "linear_key_head_dim": 128}
_SPARSE_CAVEAT = "sparse attention (DSA) is approximated: its speed rests on a few Ascend runs, and is assumed on GPUs"
_V4_CAVEAT = (
    "DeepSeek-V4 is approximated: hash routing is timed as learnt routing, and the speed of its attention rests on a "
    "few Ascend runs and is assumed on GPUs"
)

ATTENTION_TYPES = {
    "full": AttentionType("full attention", f"{_BLOCKS}.softmax:full"),
    "sliding": AttentionType(
        "sliding-window attention",
        f"{_BLOCKS}.softmax:sliding",
        {"sliding_window": 4096},
        optional_keys=("swa_num_key_value_heads", "swa_num_attention_heads"),
    ),
    "chunked": AttentionType("chunked attention", f"{_BLOCKS}.softmax:chunked", {"attention_chunk_size": 8192}),
    "sparse": AttentionType(
        "sparse attention with an indexer", f"{_BLOCKS}.sparse:sparse", _LATENT | _INDEXER, caveat=_SPARSE_CAVEAT
    ),
    "sparse_reuse": AttentionType(
        "sparse attention on an earlier layer's keys",
        f"{_BLOCKS}.sparse:sparse_reuse",
        _LATENT | _INDEXER,
        caveat=_SPARSE_CAVEAT,
    ),
    "gated_delta": AttentionType(
        "gated delta net", f"{_BLOCKS}.delta:gated_delta", _KEYED_STATE, cp_splits="linear_num_value_heads"
    ),
    "kimi_delta": AttentionType(
        "Kimi delta attention",
        f"{_BLOCKS}.delta:kimi_delta",
        _STATE,
        cp_splits="linear_num_value_heads",
        caveat="Kimi delta attention is approximated: its core is timed as a gated delta net's",
    ),
    "lightning": AttentionType(
        "lightning attention", f"{_BLOCKS}.lightning:lightning", cp_splits="num_attention_heads"
    ),
    "mamba": AttentionType(
        "Mamba-2",
        f"{_BLOCKS}.mamba:mamba",
        _KEYED_STATE,
        cp_splits="linear_num_value_heads",
        caveat="Mamba-2 layers are approximated: the scan is timed as a chunked linear attention",
    ),
    "uncompressed": AttentionType(
        "shared-KV window attention", f"{_BLOCKS}.compressed:uncompressed", _GROUPED_OUTPUT, caveat=_V4_CAVEAT
    ),
    "compressed_sparse": AttentionType(
        "compressed sparse attention",
        f"{_BLOCKS}.compressed:compressed_sparse",
        _GROUPED_OUTPUT | _INDEXER,
        caveat=_V4_CAVEAT,
    ),
    "heavily_compressed": AttentionType(
        "heavily compressed attention", f"{_BLOCKS}.compressed:heavily_compressed", _GROUPED_OUTPUT, caveat=_V4_CAVEAT
    ),
}
