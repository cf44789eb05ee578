"""A parallel plan: how one training step is spread over the cluster."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pangusim.errors import InputError, Problem
from pangusim.io.units import parse_size
from pangusim.pipeline.schedules import DEFAULT_SCHEDULE, SCHEDULES
from pangusim.spec.fields import MAX_DIMENSION, Count, OneOf, Size, Spec, choice, choices, pick_several
from pangusim.spec.layout import check_syntax
from pangusim.spec.memory_targets import RECOMPUTE_TARGETS, SWAP_TARGETS

Dispatcher = Literal["alltoall", "allgather", "hierarchical", "deepep"]
Placement = Literal["static", "dynamic"]
Overlap = Literal["tp", "cp", "dp", "pp", "ep", "moe"]
CountedIn = Literal["chunk", "rank"]
RecomputeName = Annotated[str, OneOf(RECOMPUTE_TARGETS.keys)]
SwapName = Annotated[str, OneOf(SWAP_TARGETS.keys)]


def _parse_recompute(value: object) -> object:
    picked = pick_several(value, (*RECOMPUTE_TARGETS, "full", "none"))
    if "full" in picked or "none" in picked:
        if len(picked) > 1:
            raise InputError(Problem("full and none stand alone", "use one of them, or a list of modules"))
        return picked[0]
    return picked or "none"


def _parse_modules(value: object) -> object:
    return tuple(name for name in pick_several(value, (*RECOMPUTE_TARGETS, "none")) if name != "none")


def _parse_layer_count(value: object) -> object:
    if value is None or str(value).strip().lower() == "all":
        return "all"
    counts = [parse_size(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if not counts or min(counts) < 0 or max(counts) > MAX_DIMENSION:
        raise InputError(
            Problem("is not a count of layers", "use all, a number such as 2, or one for each pipeline rank")
        )
    return tuple(counts) if isinstance(value, list | tuple) else counts[0]


LayerCount = Annotated[Literal["all"] | int | tuple[int, ...], BeforeValidator(_parse_layer_count)]
"""How many of a chunk's first layers: one number, or one for each pipeline rank."""
LAYER_COUNT_KEYS = ("recompute_layers", "swap_layers")
EXPERT_OVERLAPS = ("ep", "moe")
"""The entries of `plan.overlap` that hide dispatches and combines."""


def overlaps_inside_layer(overlap: Collection[str]) -> bool:
    """Whether this `plan.overlap` has MoE overlap. EP overlap includes it, for the layers that it leaves unpaired."""
    return any(name in overlap for name in EXPERT_OVERLAPS)


class Plan(Spec):
    """How one training step is spread over the cluster. A key that is left out takes its default in an estimate, and
    is searched by the planner."""

    tp: Size = 1
    """Tensor parallelism of attention, dense MLPs and shared experts."""
    pp: Annotated[Size, Field(le=1024)] = 1
    """Pipeline parallelism: the number of pipeline ranks."""
    vpp: Annotated[Size, Field(le=256)] = 1
    """Virtual pipeline size: the chunks of layers on each pipeline rank. Above 1, 1F1B is interleaved."""
    cp: Size = 1
    """Context parallelism: the ranks that each sequence is split over."""
    ulysses: Size = 1
    """The part of cp that exchanges heads by all-to-all (Ulysses). The rest of cp is ring attention."""
    ep: Size = 1
    """Expert parallelism: the ranks that whole routed experts are spread over."""
    etp: Size = 1
    """Tensor parallelism inside each routed expert."""
    micro_batch: Size = 1
    """The sequences in one micro-batch."""
    schedule: Annotated[str, OneOf(SCHEDULES.keys)] = DEFAULT_SCHEDULE
    """The pipeline schedule."""
    layout: Annotated[str | None, BeforeValidator(check_syntax)] = None
    """The layers of each stage, as Megatron's layout string, such as Et*3|(tt|)*14tmL. If it is left out, the layers
    are spread so as to keep the slowest rank light."""
    sequence_parallel: bool = True
    """Split the residual stream, the norms and the router's tokens over the tp ranks."""
    zero: Annotated[Count, Field(le=3)] = 1
    """The ZeRO stage. Replicas shard nothing (0), the optimizer's state (1), gradients too (2) or weights too (3)."""
    dispatcher: Annotated[Dispatcher, choice(Dispatcher)] = "alltoall"
    """How tokens travel to their experts. The hardware profile lists the dispatchers that it has."""
    recompute: Annotated[Literal["none", "full"] | tuple[RecomputeName, ...], BeforeValidator(_parse_recompute)] = (
        "none"
    )
    """What the backward pass computes again in place of saving it: none, full, or a list of modules."""
    recompute_layers: LayerCount = "all"
    """How many of each chunk's first layers are recomputed: all, one number, or one for each pipeline rank."""
    recompute_rest: Annotated[tuple[RecomputeName, ...], BeforeValidator(_parse_modules)] = ()
    """The modules that are recomputed in the layers after the first `recompute_layers`."""
    swap: Annotated[tuple[SwapName, ...], BeforeValidator(lambda value: pick_several(value, tuple(SWAP_TARGETS)))] = ()
    """The activations, or the optimizer's state, that wait in host memory until they are needed."""
    swap_layers: LayerCount = "all"
    """How many of each chunk's first layers swap their activations: all, one number, or one for each pipeline rank.
    The optimizer's state is always swapped whole."""
    layers_counted_in: Annotated[CountedIn, choice(CountedIn)] = "chunk"
    """Whether `recompute_layers` and `swap_layers` count the layers of each chunk, or of a whole pipeline rank. A rank
    takes the first layer of each of its chunks in turn, then the second of each, and so on."""
    overlap: Annotated[tuple[Overlap, ...], choices(Overlap)] = ()
    """The traffic that may hide behind compute. With ep, one micro-batch's forward pass runs beside another's
    backward pass. With moe, which ep includes, a dispatch or combine runs beside other work of the same layer and
    micro-batch."""
    placement: Annotated[Placement, choice(Placement)] = "static"
    """Whether experts stay where they are (static), or move between ranks to even out the load (dynamic)."""

    @property
    def recomputed(self) -> tuple[str, ...]:
        """`recompute` as a tuple: empty, ("full",) or the modules."""
        if isinstance(self.recompute, str):
            return () if self.recompute == "none" else ("full",)
        return self.recompute

    @property
    def effective_overlap(self) -> tuple[str, ...]:
        """`overlap` without ep and moe if there is no expert parallelism, and so no traffic for them to hide."""
        return self.overlap if self.ep > 1 else tuple(name for name in self.overlap if name not in EXPERT_OVERLAPS)

    @property
    def stages(self) -> int:
        """The number of stages in the layout, counting every chunk of every pipeline rank."""
        return SCHEDULES[self.schedule].stages(self.pp, self.vpp)

    def given(self) -> dict[str, Any]:
        """The keys that were given, with their values as a scenario file would hold them."""
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def summary(self) -> str:
        """The plan's sizes and main options, in one line."""
        sizes = ("tp", "pp", "vpp", "cp", "ulysses", "ep", "etp")
        parts = [f"{key} {size}" for key in sizes if (size := getattr(self, key)) > 1]
        parts.append(f"micro-batch {self.micro_batch}")
        if self.pp > 1:
            parts.append(self.schedule)
        if self.ep > 1:
            parts.append(self.dispatcher)
        if "ep" in self.effective_overlap:
            parts.append("EP overlap")
        elif "moe" in self.effective_overlap:
            parts.append("MoE overlap")
        if self.zero != 1:
            parts.append(f"ZeRO {self.zero}")
        if self.recomputed:
            parts.append(f"recompute {'+'.join(self.recomputed)}")
        if self.recompute_rest:
            parts.append(f"recompute {'+'.join(self.recompute_rest)} in the other layers")
        if self.swap:
            parts.append(f"swap {'+'.join(self.swap)}")
        if self.placement == "dynamic":
            parts.append("dynamic placement")
        return ", ".join(parts)
