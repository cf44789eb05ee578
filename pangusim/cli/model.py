"""`pangusim model`: what was understood of a model, with its parameters and FLOPs."""

from collections import Counter
from typing import Annotated, Any

import typer

from pangusim.cli.common import AsJson, print_json, print_table, warn
from pangusim.cost.counts import NOT_IN_MEGATRON, ModelCounts, count_model
from pangusim.io.documents import Document
from pangusim.io.units import format_amount
from pangusim.spec.attention_types import ATTENTION_TYPES
from pangusim.spec.fields import Size, Spec, validate
from pangusim.spec.model import Model
from pangusim.spec.model_sources import load_model

_FEED_FORWARDS = {"dense": "dense MLP", "moe": "MoE"}


class _Length(Spec):
    seq_len: Size


def _parameters(model: Model, counts: ModelCounts) -> dict[str, int]:
    input_table = 0 if model.tie_word_embeddings else counts.embedding_params
    return {
        "total_params": counts.total_params,
        "routed_expert_params": counts.routed_params,
        "active_params": counts.active_params,
        "active_params_without_input_embedding": counts.active_params - input_table,
        "mtp_params": counts.mtp_params,
    }


_PARAMETER_LABELS = {
    "total_params": "total, without MTP",
    "routed_expert_params": "  in routed experts",
    "active_params": "active for a token",
    "active_params_without_input_embedding": "  without the input embedding",
    "mtp_params": "MTP, in addition",
}


def _flops_by_part(counts: ModelCounts) -> dict[str, int]:
    """Forward and backward, largest first. They add up to `flops_per_token`."""
    parts = {part: round(3 * f) for part, f in counts.forward_flops.items() if part not in NOT_IN_MEGATRON}
    return dict(sorted(parts.items(), key=lambda item: -item[1]))


def _print_shape(model: Model, keys: dict[str, Any]) -> None:
    rows = [
        (
            count,
            " + ".join(
                filter(
                    None,
                    [
                        ATTENTION_TYPES[mixer].title if mixer in ATTENTION_TYPES else None,
                        _FEED_FORWARDS.get(feed_forward),
                    ],
                )
            ),
        )
        for (mixer, feed_forward), count in Counter(model.layers).items()
    ]
    print_table(["layers", "made of (MLA)" if model.is_mla else "made of"], rows, text_columns=(1,))
    print()
    plain = {key: value for key, value in keys.items() if key != "name" and not isinstance(value, list)}
    print_table(["key", "value"], [(key, str(value).lower()) for key, value in plain.items()])


def _print_counts(parameters: dict[str, int], counts: ModelCounts, seq_len: int) -> None:
    print()
    rows = [(_PARAMETER_LABELS[key], f"{n:,}", format_amount(n)) for key, n in parameters.items() if n]
    print_table(["parameters", "count", ""], rows)
    print()
    total = counts.flops_per_token
    parts = _flops_by_part(counts) | {"total": total}
    rows = [(part.replace("_", " "), f"{flops:,}", f"{flops / total:.1%}") for part, flops in parts.items()]
    print_table([f"FLOPs a token at sequence {seq_len}", "forward + backward", "share"], rows)
    print("\nAs Megatron counts: causal attention, with MTP, without the router or recomputation.")
    print(f"Without the causal mask: {counts.flops_per_token_full_attention:,}.")


def command(
    config: Annotated[str, typer.Argument(help="A preset, a Hugging Face config.json or its folder, or a model file.")],
    seq_len: Annotated[str, typer.Option(metavar="N", help="The sequence length, for FLOPs.")] = "4096",
    as_json: AsJson = False,
) -> None:
    """Show what was understood of a model, with its parameters and FLOPs."""
    length = validate(_Length, {"seq_len": seq_len}, Document(None, "--seq-len")).seq_len
    model = load_model(config)
    counts = count_model(model, length)
    keys, parameters = model.model_dump(mode="json", exclude_defaults=True), _parameters(model, counts)
    warn(model.caveats)
    if as_json:
        flops = {
            "seq_len": length,
            "flops_per_token": counts.flops_per_token,
            "flops_per_token_full_attention": counts.flops_per_token_full_attention,
            "flops_per_token_by_part": _flops_by_part(counts),
        }
        print_json(parameters | flops | {"model": keys, "warnings": list(model.caveats)})
        return
    print(f"{model.name or config}\n")
    _print_shape(model, keys)
    _print_counts(parameters, counts, length)
