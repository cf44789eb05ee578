"""`pangusim model`: what was understood of a model, with its parameters and FLOPs."""

from typing import Annotated

import typer

from pangusim.cli.common import AsJson, print_json, print_table, say, warn
from pangusim.describe.model import ModelDescription, describe_model
from pangusim.io.units import format_amount

_PARAMETER_LABELS = {
    "total_params": "total, without MTP",
    "routed_expert_params": "  in routed experts",
    "active_params": "active for a token",
    "active_params_without_input_embedding": "  without the input embedding",
    "mtp_params": "MTP, in addition",
}


def _print_shape(result: ModelDescription) -> None:
    print_table(["layers", "made of (MLA)" if result.model.is_mla else "made of"], result.layers, text_columns=(1,))
    print()
    keys = result.to_dict()["model"]
    plain = {key: value for key, value in keys.items() if key != "name" and not isinstance(value, list)}
    print_table(["key", "value"], [(key, str(value).lower()) for key, value in plain.items()])


def _print_counts(result: ModelDescription) -> None:
    rows = [(_PARAMETER_LABELS[key], f"{n:,}", format_amount(n)) for key, n in result.parameters.items() if n]
    print_table(["parameters", "count", ""], rows)
    print()
    total = result.counts.flops_per_token
    parts = result.flops_by_part | {"total": total}
    rows = [(part.replace("_", " "), f"{flops:,}", f"{flops / total:.1%}") for part, flops in parts.items()]
    print_table([f"FLOPs a token at sequence {result.seq_len}", "forward + backward", "share"], rows)
    print()
    say(
        "FLOPs are counted as Megatron does: with causal attention and MTP, and without the router or recomputation.",
        f"Without the causal mask, a token takes {result.counts.flops_per_token_full_attention:,} FLOPs.",
    )
    cache = result.cache
    state = f", and a sequence has {cache.state_bytes:,} bytes of recurrent state" if cache.state_bytes else ""
    say(f"When it is served, a token takes {cache.kv_bytes_per_token:,} bytes of KV cache in BF16{state}.")


def command(
    config: Annotated[str, typer.Argument(help="A preset, a Hugging Face config.json or its folder, or a model file.")],
    seq_len: Annotated[str, typer.Option(metavar="N", help="The sequence length at which to count FLOPs.")] = "4096",
    as_json: AsJson = False,
) -> None:
    """Show what was understood of a model, with its parameters and FLOPs."""
    result = describe_model(config, seq_len)
    warn(result.warnings)
    if as_json:
        print_json(result.to_dict())
        return
    say(result.name)
    print()
    _print_shape(result)
    print()
    _print_counts(result)
