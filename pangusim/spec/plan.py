"""A parallel plan: how one training step is spread over the cluster."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pangusim.io.units import parse_size
from pangusim.pipeline.schedules import DEFAULT_SCHEDULE, SCHEDULES
from pangusim.spec.fields import MAX_DIMENSION, Count, OneOf, Size, Spec, choice, choices, pick_several
from pangusim.spec.layout import check_syntax
from pangusim.spec.memory_targets import RECOMPUTE_TARGETS, SWAP_TARGETS

Dispatcher = Literal["alltoall", "allgather", "hierarchical", "deepep"]
Placement = Literal["static", "dynamic"]
Overlap = Literal["tp", "cp", "dp", "pp", "ep"]


def _parse_recompute(value: object) -> object:
    picked = pick_several(value, (*RECOMPUTE_TARGETS, "full", "none"))
    if "full" in picked or "none" in picked:
        if len(picked) > 1:
            raise ValueError("full and none stand alone; use one of them, or a list of modules")
        return picked[0]
    return picked or "none"


def _parse_layer_count(value: object) -> object:
    if value is None or str(value).strip().lower() == "all":
        return "all"
    counts = [parse_size(item) for item in (value if isinstance(value, list | tuple) else [value])]
    if not counts or min(counts) < 0 or max(counts) > MAX_DIMENSION:
        raise ValueError("must be all, a number of layers such as 2, or one for each pipeline rank")
    return tuple(counts) if isinstance(value, list | tuple) else counts[0]


LayerCount = Annotated[Literal["all"] | int | tuple[int, ...], BeforeValidator(_parse_layer_count)]
"""How many of a chunk's first layers: one number, or one for each pipeline rank."""
LAYER_COUNT_KEYS = ("recompute_layers", "swap_layers")


class Plan(Spec):
    """Keys in `model_fields_set` were given. The others take their defaults, or are searched."""

    tp: Size = 1
    pp: Annotated[Size, Field(le=1024)] = 1
    vpp: Annotated[Size, Field(le=256)] = 1
    cp: Size = 1
    ulysses: Size = 1
    ep: Size = 1
    etp: Size = 1
    micro_batch: Size = 1
    schedule: Annotated[str, OneOf(SCHEDULES.keys)] = DEFAULT_SCHEDULE
    layout: Annotated[str | None, BeforeValidator(check_syntax)] = None
    sequence_parallel: bool = True
    zero: Annotated[Count, Field(le=3)] = 1
    dispatcher: Annotated[Dispatcher, choice(Dispatcher)] = "alltoall"
    recompute: Annotated[Literal["none", "full"] | tuple[str, ...], BeforeValidator(_parse_recompute)] = "none"
    recompute_layers: LayerCount = "all"
    swap: Annotated[tuple[str, ...], BeforeValidator(lambda value: pick_several(value, tuple(SWAP_TARGETS)))] = ()
    swap_layers: LayerCount = "all"
    """For activations. The optimizer's state is swapped whole."""
    overlap: Annotated[tuple[Overlap, ...], choices(Overlap)] = ()
    placement: Annotated[Placement, choice(Placement)] = "static"

    @property
    def recomputed(self) -> tuple[str, ...]:
        """`recompute` as a tuple: empty, ("full",) or the modules."""
        if isinstance(self.recompute, str):
            return () if self.recompute == "none" else ("full",)
        return self.recompute

    @property
    def stages(self) -> int:
        return SCHEDULES[self.schedule].stages(self.pp, self.vpp)

    def given(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_unset=True, exclude_none=True)

    def summary(self) -> str:
        """One line that tells this plan from its neighbours."""
        sizes = ("tp", "pp", "vpp", "cp", "ulysses", "ep", "etp")
        parts = [f"{key} {size}" for key in sizes if (size := getattr(self, key)) > 1]
        parts.append(f"micro-batch {self.micro_batch}")
        parts += [self.schedule] * (self.pp > 1) + [self.dispatcher] * (self.ep > 1)
        parts += ["EP overlap"] * ("ep" in self.overlap) + [f"ZeRO {self.zero}"] * (self.zero != 1)
        parts += [f"recompute {'+'.join(self.recomputed)}"] * bool(self.recomputed)
        parts += [f"swap {'+'.join(self.swap)}"] * bool(self.swap)
        parts += ["dynamic placement"] * (self.placement == "dynamic")
        return ", ".join(parts)
