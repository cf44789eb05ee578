"""A search space: a base scenario, the keys that vary over it, and the limits on the result."""

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, Self, TypeVar

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from pangusim.errors import InputError, Problem, suggest
from pangusim.io.documents import Document, KeyPath, read_document
from pangusim.io.files import is_file, shipped
from pangusim.io.units import may_be_list, parse_number, parse_size
from pangusim.spec.fields import (
    MAX_DEVICES,
    MAX_DIMENSION,
    Amount,
    Count,
    NonNegative,
    Share,
    Size,
    Spec,
    choices,
    validate,
)
from pangusim.spec.loading import apply_changes, resolve_scenario
from pangusim.spec.model import MAX_EXPERTS, MAX_LAYERS, Model
from pangusim.spec.model_sources import load_model
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Job, Scenario

FORMAT = 1
MAX_VALUES = 1024
MAX_LANDMARKS = 16
JOB_SECTIONS = {"devices": "cluster", "global_batch": "training"}
"""Where the varied keys that are not the model's sit in a scenario."""

Objective = Literal["throughput", "mfu", "loss"]
OBJECTIVE_COLUMNS: dict[Objective, str] = {"throughput": "tokens_per_s", "mfu": "mfu", "loss": "loss_gap"}
"""The column of trials.csv that holds each objective."""
Law = Literal["zhao", "ludziejewski"]
Coefficient = Annotated[float, BeforeValidator(parse_number), Field(ge=-1e9, le=1e9)]
Exponent = Annotated[float, BeforeValidator(parse_number), Field(ge=-2, le=2)]
T = TypeVar("T")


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
    n_routed_experts: Annotated[tuple[int, ...], _values(most=MAX_EXPERTS)] = ()
    moe_intermediate_size: Values = ()
    num_experts_per_tok: Values = ()
    n_shared_experts: Annotated[tuple[int, ...], _values(least=0)] = ()
    devices: Annotated[tuple[int, ...], _values(most=MAX_DEVICES)] = ()
    global_batch: Values = ()


class Bounds(Spec, Generic[T]):
    """The least and the greatest value that a quantity may have. Either can be left out."""

    min: T | None = None
    max: T | None = None

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        low, high = vars(self).values()
        if low is not None and high is not None and low > high:
            raise _invalid("min is above max", "swap them")
        return self


class Limits(Spec):
    """Bounds on an architecture's sizes and proportions. One that breaks a limit is never planned."""

    total_params: Bounds[Amount] | None = None
    """All parameters, with the embeddings and without MTP."""
    active_params: Bounds[Amount] | None = None
    """The parameters that one token uses, with the embeddings and without MTP."""
    active_share: Bounds[Share] | None = None
    """Active parameters divided by total parameters."""
    hidden_per_layer: Bounds[NonNegative] | None = None
    """The hidden size divided by the number of layers."""
    granularity: Bounds[NonNegative] | None = None
    """Twice the hidden size, divided by the expert width."""
    attention_share: Bounds[Share] | None = None
    """Attention's share of a token's FLOPs, including its projections."""


class Zhao(Spec):
    """The coefficients that Zhao et al. 2025 fitted (arXiv 2509.23678), as two secondary sources quote them."""

    e: Coefficient = 0.1577
    f: Coefficient = 7.2446
    m: Coefficient = 5.1395
    n: Coefficient = -3.2363
    k: Coefficient = 0.0013
    h: Coefficient = 0.0450
    a: Coefficient = 38.0510
    alpha: Exponent = 0.2383
    b: Coefficient = 27129.0488
    beta: Exponent = 0.4694
    c: Coefficient = 31.0958
    eps: Coefficient = 1.8182


class Ludziejewski(Spec):
    """The coefficients that Ludziejewski et al. 2025 fitted (arXiv 2502.05172)."""

    a: Coefficient = 35.91
    alpha: Exponent = -0.1889
    delta: Exponent = -0.2285
    gamma: Exponent = 0.0098
    b: Coefficient = 35.98
    beta: Exponent = -0.1775
    omega: Exponent = 0.5529
    zeta: Exponent = -0.0259
    e_start: Annotated[Coefficient, Field(ge=1, le=16)] = 2.0732
    e_max: Annotated[Coefficient, Field(ge=17, le=1e4)] = 290.4521
    c: Coefficient = 1.3637


class Loss(Spec):
    """How the loss of an architecture is predicted and compared with the reference's."""

    tokens: Annotated[Amount, Field(ge=1e6, le=1e18)] = 15e12
    """The length of training at which losses are compared."""
    laws: Annotated[tuple[Law, ...], choices(Law)] = ()
    """The scaling laws to use. The default is both, or Ludziejewski's alone if the base or the reference is dense."""
    tolerance: Share = 0.0
    """The largest loss gap to the reference that the recommendation may have."""
    zhao: Zhao = Zhao()
    ludziejewski: Ludziejewski = Ludziejewski()


def _with_a_speed(objectives: tuple[Objective, ...]) -> tuple[Objective, ...]:
    if not set(objectives) - {"loss"}:
        raise _invalid("must include throughput or mfu", "use a list such as [throughput, loss]")
    return objectives


def _readable(version: int) -> int:
    if version != FORMAT:
        raise _invalid(f"this version of pangusim reads format {FORMAT}", "upgrade it, or write format: 1")
    return version


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [] if value is None else [value]


class _SearchSections(Spec):
    format: Annotated[Count, AfterValidator(_readable)] = FORMAT
    vary: Vary = Field(examples=["{num_hidden_layers: {min: 56, max: 64}}"])
    limits: Limits = Limits()
    objectives: Annotated[tuple[Objective, ...], choices(Objective), AfterValidator(_with_a_speed)] = (
        "throughput",
        "loss",
    )
    loss: Loss = Loss()
    reference: Any = None
    landmarks: Annotated[tuple[Any, ...], BeforeValidator(_listed), Field(max_length=MAX_LANDMARKS)] = ()
    trials: Size = 300


class _SpaceFile(_SearchSections, Job):
    model: Any = Field(examples=["deepseek-v3"])


@dataclass(frozen=True)
class SearchSpace:
    """A validated search space, with its models and hardware profile loaded. `load_space` makes one."""

    name: str
    base: Scenario
    """The scenario in which each architecture replaces the varied keys."""
    axes: Mapping[str, tuple[int, ...]]
    """The varied keys, each with its values in rising order."""
    limits: Limits
    objectives: tuple[Objective, ...]
    loss: Loss
    reference: Model
    """The model that losses are compared with."""
    landmarks: tuple[Model, ...]
    """Named models to plan beside the result. The reference is the first."""
    trials: int
    """How many architectures to score, unless the caller says otherwise."""
    given: Mapping[str, Any]
    """The search's own sections as the file and the changes gave them, without the defaults."""
    changes: Mapping[str, Any]
    """The dotted keys that the caller changed."""
    is_shipped: bool


def space_names() -> list[str]:
    """The names of the search spaces that ship with pangusim."""
    return sorted(path.stem for path in shipped("search_spaces").glob("*.yaml"))


def _find(source: str | Path) -> Path:
    if is_file(Path(source)):
        return Path(source)
    if (name := str(source).strip().lower()) in space_names():
        return shipped("search_spaces") / f"{name}.yaml"
    raise _invalid(f"{str(source)[:200]!r} is not a file or a shipped space", suggest(name, space_names()))


def _with_base_values(document: Document) -> Document:
    """Give each varied key its first value in the base scenario, so that a file need not repeat the key there."""
    try:
        vary = validate(Vary, document.data.get("vary"))
    except InputError:
        return document  # The problem is reported later, with all the others.
    data = dict(document.data)
    for key, values in vary:
        section = JOB_SECTIONS.get(key, "model")
        if values and isinstance(given := data.get(section), Mapping) and "model_type" not in given:
            data[section] = {key: values[0], **given}
    return dataclasses.replace(document, data=data)


def _why_it_cannot_vary(key: str, model: Model) -> tuple[str, str] | None:
    """A message and a remedy, if varying `key` makes no sense for this base model."""
    if key in ("q_lora_rank", "kv_lora_rank") and not model.is_mla:
        return "needs a base model with MLA", "remove it, or use model: deepseek-v3"
    if key == "num_key_value_heads" and model.is_mla:
        return "has no effect under MLA", "vary kv_lora_rank instead"
    if ("expert" in key or "moe" in key) and not model.is_moe:
        return "needs a base model with experts", "remove it, or use model: deepseek-v3"
    if key == "intermediate_size" and all(layer.feed_forward != "dense" for layer in model.layers):
        return "has no effect without dense layers", "vary moe_intermediate_size instead"
    if key == "num_hidden_layers" and (model.layer_types or model.feed_forward_types):
        return "cannot vary, because the base model lists the type of each layer", "remove it"
    return None


def _conflicts(space: SearchSpace, document: Document) -> Iterator[Problem]:
    model = space.base.model
    if not space.axes:
        yield document.problem(("vary",), "is empty", "add a key, such as num_hidden_layers: [56, 61]")
    for key in space.axes:
        if message_and_remedy := _why_it_cannot_vary(key, model):
            yield document.problem(("vary", key), *message_and_remedy)
        if (fixed := f"{JOB_SECTIONS.get(key, 'model')}.{key}") in space.changes:
            yield Problem("cannot be changed, because the space varies it", f"set vary.{key} instead", fixed)
    if space.limits.granularity and not model.is_moe:
        yield document.problem(("limits", "granularity"), "needs a base model with experts", "remove it")
    if "zhao" in space.loss.laws and not (model.is_moe and space.reference.is_moe):
        yield document.problem(("loss", "laws"), "zhao does not hold for dense models", "use [ludziejewski]")


def _named(model: Model, name: str) -> Model:
    return model if model.name else model.model_copy(update={"name": name})


def _resolve(document: Document, changes: Mapping[str, Any]) -> SearchSpace:
    problems: list[Problem] = []

    def attempt(read: Callable[..., T], *arguments: Any) -> T | None:
        try:
            return read(*arguments)
        except InputError as error:
            problems.extend(error.problems)
            return None

    file = attempt(validate, _SpaceFile, document.data, document)
    job = {key: value for key, value in document.data.items() if key == "model" or key in Job.model_fields}
    base = attempt(resolve_scenario, dataclasses.replace(document, data=job), given_key_problems)
    if file is None or base is None:
        raise InputError(*dict.fromkeys(problems))

    sources: dict[KeyPath, Any] = {("reference",): file.reference or base.model}
    sources |= {("landmarks", index): source for index, source in enumerate(file.landmarks)}
    models = [attempt(load_model, source, document, at) for at, source in sources.items()]
    if problems:
        raise InputError(*problems)
    named = [
        _named(model, f"landmark {index}" if index else "the reference")
        for index, model in enumerate(dict.fromkeys(filter(None, models)))
    ]
    laws = ("zhao", "ludziejewski") if base.model.is_moe and named[0].is_moe else ("ludziejewski",)
    return SearchSpace(
        name=Path(document.name).stem or "space",
        base=base,
        axes={key: values for key, values in file.vary if values},
        limits=file.limits,
        objectives=file.objectives,
        loss=file.loss.model_copy(update={"laws": file.loss.laws or laws}),
        reference=named[0],
        landmarks=tuple(named),
        trials=file.trials,
        given=file.model_dump(include=set(_SearchSections.model_fields), exclude_unset=True),
        changes=changes,
        is_shipped=document.folder == shipped("search_spaces"),
    )


def load_space(source: str | Path | Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> SearchSpace:
    """Read a shipped space by name, a file or a mapping, and set the dotted keys in `changes`."""
    changes = dict(changes or {})
    if isinstance(reference := changes.get("reference"), str) and is_file(Path(reference)):
        changes["reference"] = str(Path(reference).resolve())
    document = Document(source) if isinstance(source, Mapping) else read_document(_find(source))
    document = _with_base_values(apply_changes(document, changes))
    space = _resolve(document, changes)
    if problems := list(_conflicts(space, document)):
        raise InputError(*problems)
    return space
