"""What a command's flags recompute and swap, and in which layers."""

from typing import NamedTuple

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flags import Flags
from pangusim.spec.layout import parse_layout
from pangusim.spec.memory_targets import FULL_RECOMPUTE, RECOMPUTE_TARGETS

MEGATRON_MODULES = ("core_attn", "mla_up_proj", "layernorm", "mlp", "moe", "moe_act", "shared_experts")
"""The recomputation targets that --recompute-modules takes, under the same names."""
MINDSPEED_SWAPS = {
    "attention": "swap-attention",
    "attention_output": "mla-swap-core-attn-out",
    "probs": "moe-unperm2-mem-optim-swap",
    "optimizer": "swap-optimizer",
}
OFFLOAD_MODULES = {
    "attention": ("attn_norm", "qkv_linear", "core_attn", "attn_proj", "mlp_norm"),
    "expert_input": ("expert_fc1",),
}
"""For each swap target, the values of --offload-modules that make it up."""

_COUNTED_FLAGS = {"recompute-activation-function": ("moe_act", "mlp_act"), "recompute-norm": ("layernorm",)}
"""MindSpeed's switches that have a count of layers of their own, with the targets that each recomputes."""


class Recomputation(NamedTuple):
    """What the first `layers` layers recompute, and what the rest do. If `layers` is None, there is no rest."""

    first: list[str]
    layers: int | None = None
    rest: tuple[str, ...] = ()


class _MemoryReader:
    """Reads the flags that trade time for memory. The draft must have the model and the layout."""

    def __init__(self, flags: Flags, draft: Draft) -> None:
        self.flags = flags
        self.draft = draft

    def in_model(self, *targets: str) -> list[str]:
        model = self.draft.model()
        return [name for name in targets if not (part := RECOMPUTE_TARGETS[name].needs) or part.is_in(model)]

    def in_every_layer(self) -> list[str]:
        """The targets of the flags that have no count of layers."""
        flags, found = self.flags, list[str]()
        named = flags.words("recompute-modules") or ["core_attn"]
        if flags.on("recompute-activations") or flags.text("recompute-granularity").lower() == "selective":
            found = [name for name in named if name in MEGATRON_MODULES]
            self.draft.not_understood += [f"--recompute-modules {name}" for name in named if name not in found]
        level = flags.choice("moe-zero-memory", {"disable": "", "level0": "0", "level1": "1"}, "disable")
        if level == "1":
            self.draft.note("--moe-zero-memory level1 is taken as level0, which frees less memory")
        implied = {
            "permute": level,
            "moe_act": level,
            "moe": flags.on("moe-layer-recompute"),
            "mla_up_proj": flags.on("recompute-mla-up-proj", "mla-zero-memory"),
        }
        return found + [target for target, on in implied.items() if on]

    def counted(self) -> dict[str, int | None]:
        """The targets of the flags that may have a count of layers, each with that count."""
        counts = {flag: self.flags.count(f"{flag}-num-layers") for flag in _COUNTED_FLAGS}
        return {
            target: counts[flag]
            for flag, targets in _COUNTED_FLAGS.items()
            if self.flags.on(flag) and counts[flag] != 0
            for target in self.in_model(*targets)
        }

    def method(self) -> str:
        return self.flags.text("recompute-method").lower()

    def checkpointed(self) -> Recomputation:
        """What --recompute-num-layers counts: whole layers or, while attention is swapped, feed-forward blocks."""
        flags, count, method = self.flags, self.flags.count("recompute-num-layers"), self.method()
        full = flags.text("recompute-granularity").lower() == "full"
        if flags.on("swap-attention"):
            blocks = self.in_model("mlp", "moe") if count or method == "uniform" else []
            return Recomputation(blocks, None if method == "uniform" else self.below_a_chunk(count))
        if not full or (method == "block" and count == 0):
            return Recomputation([])
        return Recomputation([FULL_RECOMPUTE], count if method == "block" else None)

    def below_a_chunk(self, count: int | None) -> int | None:
        """The count, or None if it takes in every layer of every chunk."""
        most = max(stage.count("t") for stage in parse_layout(self.draft.get("plan.layout")))
        return count if count and (count < most or self.counts_in_ranks()) else None

    def counts_in_ranks(self) -> bool:
        per_rank = self.flags.on("enable-recompute-layers-per-pp-rank")
        return per_rank and len(parse_layout(self.draft.get("plan.layout"))) > self.draft.size("plan.pp")

    def recomputation(self) -> Recomputation:
        everywhere, counted, (blocks, layers, _) = self.in_every_layer(), self.counted(), self.checkpointed()
        if blocks:  # The counted flags start where the checkpointed layers end.
            first = blocks if FULL_RECOMPUTE in blocks else [*blocks, *everywhere, *(() if layers else counted)]
            if layers and any(counted.values()):
                self.draft.note(f"{' and '.join(counted)} are recomputed in all layers after the first {layers}")
            return Recomputation(first, layers, (*everywhere, *counted) if layers else ())
        counts = {count for target, count in counted.items() if count and target not in everywhere}
        if len(counts) > 1:
            self.draft.note("modules are recomputed in different numbers of layers; the largest is taken for all")
        rest = (*everywhere, *(target for target, count in counted.items() if count is None))
        return Recomputation([*everywhere, *counted], max(counts, default=None), rest if counts else ())

    def swap(self) -> list[str]:
        flags, named = self.flags, self.flags.words("offload-modules")
        found = [target for target, flag in MINDSPEED_SWAPS.items() if flags.on(flag)]
        if flags.on("fine-grained-activation-offloading"):
            for target, modules in OFFLOAD_MODULES.items():
                left_on_device = [module for module in modules if module not in named]
                if len(left_on_device) < len(modules):
                    found.append(target)
                if 0 < len(left_on_device) < len(modules):
                    self.draft.note(
                        f"the estimate also swaps {', '.join(left_on_device)}, so the run needs more memory"
                    )
            known = [module for modules in OFFLOAD_MODULES.values() for module in modules]
            self.draft.not_understood += [f"--offload-modules {name}" for name in named if name not in known]
        if flags.on("optimizer-cpu-offload", "virtual-optimizer"):
            found.append("optimizer")
        return found

    def swap_layers(self) -> int | None:
        limited = self.flags.on("swap-attention") and self.method() == "block"
        return self.checkpointed().layers if limited else None


def read_memory_flags(flags: Flags, draft: Draft) -> None:
    """Set the plan's keys for recomputation and swapping."""
    reader = _MemoryReader(flags, draft)
    draft.put("plan.recompute", lambda: reader.recomputation().first)
    if "plan.recompute" not in draft.changes:  # The user's own choice stands for every layer.
        draft.put("plan.recompute_layers", lambda: reader.recomputation().layers or "all")
        draft.put("plan.recompute_rest", lambda: list(reader.recomputation().rest) or None)
    draft.put("plan.swap", reader.swap)
    draft.put("plan.swap_layers", reader.swap_layers)
    draft.put("plan.layers_counted_in", lambda: "rank" if reader.counts_in_ranks() else None)
