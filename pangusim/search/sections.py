"""The sections that a space file has beside those of a scenario."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from pangusim.errors import InputError, Problem
from pangusim.io.units import may_be_list, parse_size
from pangusim.search.limits import Limits
from pangusim.search.loss import Loss
from pangusim.spec.fields import MAX_DEVICES, MAX_DIMENSION, Count, Size, Spec, choices
from pangusim.spec.model import MAX_EXPERTS, MAX_LAYERS
from pangusim.step.goodput import DAY_S, Duration, Reliability

FORMAT = 1
MAX_VALUES = 1024
MAX_DESIGNS = 16
MAX_LANDMARKS = 16
MAX_DEADLINE_DAYS = 3650

Objective = Literal["throughput", "mfu", "serving", "loss"]
OBJECTIVE_COLUMNS: dict[Objective, str] = {
    "throughput": "tokens_per_s",
    "mfu": "mfu",
    "serving": "serving_device_s",
    "loss": "loss_gap",
}
"""The column of trials.csv that holds each objective."""
MAXIMISED = ("throughput", "mfu")
"""The objectives of which more is better."""


def _invalid(message: str, remedy: str) -> InputError:
    return InputError(Problem(message, remedy))


def _stepped(ends: Mapping[str, Any]) -> range:
    if not {"min", "max"} <= set(ends) <= {"min", "max", "step"}:
        raise _invalid("a range has the keys min, max and step", "write it as {min: 6144, max: 8192, step: 256}")
    low, high, step = (parse_size(ends.get(key, 1)) for key in ("min", "max", "step"))
    if step < 1 or low > high:
        raise _invalid("the range is empty", "use a min no greater than max, and a step of 1 or more")
    if (high - low) % step:
        raise _invalid(f"steps of {step} from {low} miss {high}", f"use max: {high - (high - low) % step}")
    return range(low, min(high + 1, low + step * (MAX_VALUES + 1)), step)


def _values(least: int = 1, most: int = MAX_DIMENSION) -> BeforeValidator:
    def parse(given: object) -> tuple[int, ...]:
        if isinstance(given, Mapping):
            values = list(_stepped(given))
        else:
            items = given if isinstance(given, list | tuple) else [given]
            if text := next(filter(may_be_list, items), None):
                parts = re.findall(r"\d+", str(text))
                remedy = f"write [{', '.join(parts)}] for a list, or {''.join(parts)} for one value"
                raise _invalid(f"{text} could be a list, or one number with a thousands separator", remedy)
            values = [parse_size(item) for item in items]
        if not 1 <= len(values) <= MAX_VALUES:
            raise _invalid(f"needs from 1 to {MAX_VALUES:,} values", "use a list, or a range with a wider step")
        if min(values) < least or max(values) > most:
            raise _invalid("has a value that is out of range", f"use values from {least} to {most:,}")
        return tuple(sorted(set(values)))

    return BeforeValidator(parse)


def _designs(given: object) -> object:
    remedy = "write it like {mla: {}, gqa: {num_key_value_heads: 8, head_dim: 128}}"
    if not isinstance(given, Mapping) or not 1 <= len(given) <= MAX_DESIGNS:
        raise _invalid(f"needs from 1 to {MAX_DESIGNS} named designs", remedy)
    for name, keys in given.items():
        if not str(name).strip() or not isinstance(keys, Mapping | None):
            raise _invalid(f"the design {str(name)[:40]!r} needs a name and a mapping of model keys", remedy)
    return {str(name): keys or {} for name, keys in given.items()}


Values = Annotated[tuple[int, ...], _values()]


class Vary(Spec):
    """The values that each key takes in the search: a range, a list or one value. An empty key does not vary."""

    num_hidden_layers: Annotated[tuple[int, ...], _values(most=MAX_LAYERS)] = ()
    hidden_size: Values = ()
    intermediate_size: Values = ()
    num_attention_heads: Values = ()
    num_key_value_heads: Values = ()
    q_lora_rank: Values = ()
    kv_lora_rank: Values = ()
    sliding_window: Values = ()
    n_routed_experts: Annotated[tuple[int, ...], _values(most=MAX_EXPERTS)] = ()
    moe_intermediate_size: Values = ()
    num_experts_per_tok: Values = ()
    n_shared_experts: Annotated[tuple[int, ...], _values(least=0)] = ()
    devices: Annotated[tuple[int, ...], _values(most=MAX_DEVICES)] = ()
    global_batch: Values = ()
    attention: Annotated[dict[str, dict[str, Any]], BeforeValidator(_designs)] = Field(default_factory=dict)
    """Whole attention designs by name, each with the model keys in which it differs from the base."""


def _readable(version: int) -> int:
    if version != FORMAT:
        raise _invalid(f"this version of pangusim reads format {FORMAT}", "upgrade it, or write format: 1")
    return version


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


def _within_reason(deadline_s: float) -> float:
    if not 60 <= deadline_s <= MAX_DEADLINE_DAYS * DAY_S:
        raise _invalid(f"must be from a minute to {MAX_DEADLINE_DAYS:,} days", "write it like 75d")
    return deadline_s


class SearchSections(Spec):
    """What a space file says beyond its base scenario."""

    format: Annotated[Count, AfterValidator(_readable)] = FORMAT
    """The version of the file's format."""
    vary: Vary = Field(examples=["{num_hidden_layers: {min: 56, max: 64}}"])
    """The keys that vary, with their values."""
    limits: Limits = Limits()
    """Bounds on sizes, proportions and the cost of serving."""
    objectives: Annotated[tuple[Objective, ...], choices(Objective)] = ("throughput", "loss")
    """What the Pareto front trades off."""
    loss: Loss = Loss()
    """How losses are predicted and compared."""
    deadline: Annotated[Duration, AfterValidator(_within_reason)] | None = None
    """The time for training. Each architecture trains on the tokens that it reaches in it."""
    reliability: Reliability = Reliability()
    """How the job fails and saves, which decides its goodput."""
    reference: Any = None
    """The model that losses are compared with. The default is the base model."""
    landmarks: Annotated[tuple[Any, ...], BeforeValidator(_listed), Field(max_length=MAX_LANDMARKS)] = ()
    """More models to plan and show beside the result."""
    trials: Size = 300
    """How many architectures to score."""
