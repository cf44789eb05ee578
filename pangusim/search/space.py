"""A search space: a base scenario, the keys that vary over it, and the limits on the result."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import Field

from pangusim.errors import InputError, Problem, suggest
from pangusim.io.documents import Document, KeyPath, read_document
from pangusim.io.files import is_file, shipped
from pangusim.search.designs import (
    ATTENTION,
    JOB_SECTIONS,
    LAYERS,
    UNSEEN_KEYS,
    Design,
    Values,
    preferred_designs,
    preferred_values,
)
from pangusim.search.law_fit import LawFits, fit_laws
from pangusim.search.limits import SERVING_LIMIT, Limits, default_limits
from pangusim.search.loss import LAWS, Loss
from pangusim.search.sections import Objective, SearchSections, Vary
from pangusim.search.sizes import sizes_of
from pangusim.serving.scenario import serving_problems
from pangusim.spec.fields import validate
from pangusim.spec.loading import apply_changes, resolve_scenario
from pangusim.spec.model import Model
from pangusim.spec.model_sources import load_model
from pangusim.spec.rules import given_key_problems
from pangusim.spec.scenario import Job, Scenario
from pangusim.step.goodput import Reliability

T = TypeVar("T")


class _SpaceFile(SearchSections, Job):
    model: Any = Field(examples=["deepseek-v3"])


@dataclass(frozen=True)
class SearchSpace:
    """A validated search space, with its models and hardware profile loaded. `load_space` makes one."""

    name: str
    base: Scenario
    """The scenario in which each architecture replaces the varied keys."""
    axes: Mapping[str, tuple[Any, ...]]
    """The varied keys, each with its values in rising order. Those of `attention` are the names of the designs."""
    designs: Mapping[str, Design]
    """The attention designs, from the one that the recommendation keeps. Without any, there is one with no name."""
    unseen: Mapping[str, tuple[int, ...]]
    """The varied numeric keys that no law sees, each with its values from the one that the recommendation keeps."""
    limits: Limits
    """The limits that apply, with the defaults."""
    default_limits: tuple[str, ...]
    """The names of the limits that the space does not set itself."""
    objectives: tuple[Objective, ...]
    loss: Loss
    law_fits: LawFits | None
    """How well the laws fit `loss.runs`, if the space has them. `loss` then has the fitted coefficients."""
    deadline_s: float | None
    reliability: Reliability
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

    def tokens(self, useful_tokens_per_s: float | None) -> float:
        """The tokens that a model trains on at this rate after goodput. Without a rate, they are `loss.tokens`."""
        if self.deadline_s is None:
            return self.loss.tokens
        reached = self.loss.tokens if useful_tokens_per_s is None else max(useful_tokens_per_s * self.deadline_s, 1)
        return min(reached, self.loss.max_tokens or reached)

    def departure(self, values: Values) -> int:
        """How far the unseen keys are from the values that a recommendation keeps. It is 0 if they have those."""
        return sum(order.index(values[key]) for key, order in self.unseen.items())


def space_names() -> list[str]:
    """The names of the search spaces that ship with pangusim."""
    return sorted(path.stem for path in shipped("search_spaces").glob("*.yaml"))


def _find(source: str | Path) -> Path:
    if is_file(Path(source)):
        return Path(source)
    if (name := str(source).strip().lower()) in space_names():
        return shipped("search_spaces") / f"{name}.yaml"
    raise InputError(Problem(f"{str(source)[:200]!r} is not a file or a shipped space", suggest(name, space_names())))


def _with_base_values(document: Document) -> tuple[Document, set[str]]:
    """Give each varied key its first value in the base scenario, so that a file need not repeat the key there.

    Also returns the model keys that were filled in so.
    """
    try:
        vary = validate(Vary, document.data.get("vary"))
    except InputError:
        return document, set()  # The problem is reported later, with all the others.
    data, filled = dict(document.data), set()
    for key, values in vary:
        section = JOB_SECTIONS.get(key, "model")
        given = data.get(section)
        if values and key != ATTENTION and isinstance(given, Mapping) and not given.keys() & {"model_type", key}:
            data[section] = {key: values[0], **given}
            filled.add(key)
    return dataclasses.replace(document, data=data), filled - JOB_SECTIONS.keys()


def _why_it_cannot_vary(key: str, model: Model, design: Design) -> tuple[str, str] | None:
    """A message and a remedy, if varying `key` makes no sense for this base model."""
    if key in design.changes:
        return "is set by the design too", "remove one of them"
    if key in ("q_lora_rank", "kv_lora_rank") and not model.is_mla:
        return "needs a base model with MLA", "remove it, or use model: deepseek-v3"
    if key == "num_key_value_heads" and model.is_mla:
        return "has no effect under MLA", "vary kv_lora_rank instead"
    if ("expert" in key or "moe" in key) and not model.is_moe:
        return "needs a base model with experts", "remove it, or use model: deepseek-v3"
    if key == "intermediate_size" and all(layer.feed_forward != "dense" for layer in model.layers):
        return "has no effect without dense layers", "vary moe_intermediate_size instead"
    if key == "sliding_window" and not model.sliding_window:
        return "needs a base model with a sliding window", "remove it, or give the model one"
    if key == LAYERS and (model.feed_forward_types or (model.layer_types and "layer_types" not in design.changes)):
        return "cannot vary, because the base model lists the type of each layer", "remove it"
    return None


def _vary_conflicts(space: SearchSpace, document: Document) -> Iterator[Problem]:
    if not space.axes:
        yield document.problem(("vary",), "is empty", "add a key, such as num_hidden_layers: [56, 61]")
    for name, design in space.designs.items():
        for key in space.axes:
            if found := _why_it_cannot_vary(key, design.model({}), design):
                message, remedy = found
                yield document.problem(("vary", key), f"{message} (in the design {name})" if name else message, remedy)
    for key in space.axes:
        if (fixed := f"{JOB_SECTIONS.get(key, 'model')}.{key}") in space.changes:
            yield Problem("cannot be changed, because the space varies it", f"set vary.{key} instead", fixed)


def _serving_conflicts(space: SearchSpace, document: Document) -> Iterator[Problem]:
    if (serving := space.base.serving) is None:
        remedy = "add one, such as serving: {input_len: 4096, output_len: 1024}"
        if "serving" in space.objectives:
            yield document.problem(("objectives",), "serving needs a serving section", remedy)
        if space.limits.serving_device_s:
            yield document.problem(("limits", SERVING_LIMIT), "needs a serving section", remedy)
        return
    if serving.phase:
        yield document.problem(("serving", "phase"), "a search costs whole requests, with both phases", "remove it")
    # Whether tp and ep suit the model and the devices is found out for each architecture.
    any_layout = space.base.model_copy(update={"serving": serving.model_copy(update={"tp": None, "ep": None})})
    yield from map(document.locate, serving_problems(any_layout))


def _conflicts(space: SearchSpace, document: Document) -> Iterator[Problem]:
    model = space.base.model
    yield from _vary_conflicts(space, document)
    yield from _serving_conflicts(space, document)
    if (bounds := space.limits.granularity) and (bounds.min or bounds.max) and not model.is_moe:
        yield document.problem(("limits", "granularity"), "needs a base model with experts", "remove it")
    for name in space.loss.laws:
        if not (LAWS[name].holds_for_dense or (model.is_moe and space.reference.is_moe)):
            yield document.problem(("loss", "laws"), f"{name} does not hold for dense models", "use [ludziejewski]")
    if not (set(space.objectives) - {"loss"} or space.deadline_s):
        message = "must include throughput or mfu or serving, unless there is a deadline"
        yield document.problem(("objectives",), message, "use a list such as [throughput, loss]")
    if space.loss.max_tokens and not space.deadline_s:
        yield document.problem(("loss", "max_tokens"), "needs a deadline", "add one, or set loss.tokens instead")
    if space.base.training.phases:
        remedy = "remove them, or choose one with training.phase=NAME"
        yield document.problem(("training", "phases"), "a search plans one phase", remedy)


def _named(model: Model, name: str) -> Model:
    return model if model.name else model.model_copy(update={"name": name})


def _designs(file: _SpaceFile, known: Sequence[Model], document: Document) -> dict[str, Design]:
    """The designs in the order in which a recommendation keeps them. `known` has the reference and the base."""
    designs = {name: Design.of(known[-1], keys) for name, keys in (file.vary.attention or {"": {}}).items()}
    models = {
        name: validate(Model, design.model_keys({}), document, ("vary", ATTENTION, name))
        for name, design in designs.items()
    }
    return {name: designs[name] for name in preferred_designs(models, known)}


def _loss(file: _SpaceFile, known: Sequence[Model], document: Document) -> tuple[Loss, LawFits | None]:
    """The `loss` section with its default laws, and with the coefficients that fit its runs."""
    have_experts = all(model.is_moe for model in known)
    laws = file.loss.laws or tuple(name for name, law in LAWS.items() if have_experts or law.holds_for_dense)
    loss = file.loss.model_copy(update={"laws": laws})
    if loss.runs is None:
        return loss, None
    fits = fit_laws(document.folder / loss.runs, loss)
    return loss.model_copy(update=fits.coefficients | {"runs": str(fits.path)}), fits


def _resolve(document: Document, changes: Mapping[str, Any], filled: set[str]) -> SearchSpace:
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
    reference = named[0]
    known = [reference, base.model]
    designs = _designs(file, known, document)
    loss, law_fits = _loss(file, known, document)
    axes = {key: tuple(values) for key, values in file.vary if values}
    # A base whose keys were filled in is a corner of the grid, and not a model that anyone chose.
    bases = [] if filled else [base.model, *(design.model({}) for design in designs.values())]
    admitted = [sizes_of(model, base.training.seq_len) for model in (reference, *bases)]
    defaults = default_limits(file.limits, admitted, base.model.is_moe)
    return SearchSpace(
        name=Path(document.name).stem or "space",
        base=base,
        axes=axes,
        designs=designs,
        unseen={
            key: preferred_values(key, axes[key], [reference] if key in filled else known)
            for key in UNSEEN_KEYS
            if key in axes
        },
        limits=validate(Limits, file.limits.model_dump() | defaults),
        default_limits=tuple(defaults),
        objectives=(*file.objectives, "loss") if file.deadline and "loss" not in file.objectives else file.objectives,
        loss=loss,
        law_fits=law_fits,
        deadline_s=file.deadline,
        reliability=file.reliability,
        reference=reference,
        landmarks=tuple(named),
        trials=file.trials,
        given=file.model_dump(include=set(SearchSections.model_fields), exclude_unset=True),
        changes=changes,
        is_shipped=document.folder == shipped("search_spaces"),
    )


def load_space(source: str | Path | Mapping[str, Any], changes: Mapping[str, Any] | None = None) -> SearchSpace:
    """Read a shipped space by name, a file or a mapping, and set the dotted keys in `changes`."""
    changes = dict(changes or {})
    for key in ("reference", "loss.runs"):
        if isinstance(path := changes.get(key), str | Path) and is_file(Path(path)):
            changes[key] = str(Path(path).resolve())
    document = Document(source) if isinstance(source, Mapping) else read_document(_find(source))
    document, filled = _with_base_values(apply_changes(document, changes))
    space = _resolve(document, changes, filled)
    if problems := list(_conflicts(space, document)):
        raise InputError(*problems)
    return space
