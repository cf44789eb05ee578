"""From a file or a mapping, with changes to some of its keys, to a validated scenario."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from pangusim.errors import InputError, Problem
from pangusim.io.access import is_readable, note_input
from pangusim.io.documents import Document, parse_document, read_document, strict
from pangusim.io.files import is_file
from pangusim.spec.fields import field_at, validate
from pangusim.spec.model_sources import load_model, needs_own_keys
from pangusim.spec.profiles import load_profile, profile_names
from pangusim.spec.rules import given_key_problems, plan_problems
from pangusim.spec.scenario import Job, Scenario
from pangusim.spec.training import PHASE_KEY, Training

T = TypeVar("T")
Changes = dict[str, Any]
"""Dotted scenario keys and their new values."""
ScenarioSource = str | Path | Mapping[str, Any] | Scenario
"""What the public functions take as a scenario: one that is loaded, the path of its file, or its mapping."""
_PATH_KEYS = ("model", "cluster.hardware", "routing.loads")
_ALTERNATIVES = {"routing.loads": "skew", "routing.skew": "loads"}
"""Setting one of these takes the place of the other."""


class _ScenarioFile(Job):
    """A scenario as it is written, before its model and its hardware profile are read."""

    model: Any = Field(examples=["deepseek-v3"])
    """A preset, a Hugging Face config.json or its folder, a model file, or a mapping of model keys."""


def parse_value(text: str, origin: str) -> Any:
    """One value written as text, read as it would be in a file. Messages give `origin` as its place."""
    return strict(parse_document(text, origin))


def apply_changes(document: Document, changes: Mapping[str, Any], spec: type[BaseModel] = Job) -> Document:
    """Set dotted keys. None removes a key, and a path is taken from the working folder.

    A None for a key that neither the document nor `spec` has stays in, to be reported as unknown.
    `training.phase` names the phase whose keys take the place of the `training` section.
    """
    data, lines = dict(document.data), dict(document.lines)
    changes = dict(changes)
    if (phase := changes.pop(PHASE_KEY, None)) is not None:  # first, so that the other changes apply to the phase
        data["training"] = validate(Training, data.get("training"), document, ("training",)).in_phase(phase)
    for key, value in changes.items():
        *sections, name = path = tuple(key.split("."))
        if key in _PATH_KEYS and isinstance(value, str) and _is_local_path(value):
            value = str(Path(value).resolve())
        if sections == ["model"] and needs_own_keys(named := data.get("model"), name):
            data["model"] = load_model(named, document, ("model",)).model_dump(exclude_defaults=True)
        level = data
        for section in sections:
            inner = level.get(section) or {}
            if not isinstance(inner, Mapping):
                raise InputError(Problem(f"{section} holds one value, not keys", f"set {section} itself", key))
            level[section] = dict(inner)
            level = level[section]
        if value is None and (name in level or field_at(spec, path)):
            level.pop(name, None)
        else:
            level[name] = value
            if (other := _ALTERNATIVES.get(key)) and changes.get(f"routing.{other}") is None:
                level.pop(other, None)
        lines[path] = 0  # the file's line no longer says this
    return dataclasses.replace(document, data=data, lines=lines)


def _is_local_path(value: str) -> bool:
    return value not in profile_names() and (is_file(Path(value)) or is_file(Path(value) / "config.json"))


def _loads_problems(document: Document) -> list[Problem]:
    routing = document.data.get("routing")
    if not isinstance(routing, Mapping) or not isinstance(loads := routing.get("loads"), str):
        return []
    at, problems = ("routing", "loads"), []
    if "skew" in routing:
        problems.append(document.problem(at, "takes the place of routing.skew", "keep one of them"))
    if not is_readable(document.folder / loads):
        problems.append(document.problem(at, "local files are not read here", "use routing.skew"))
    elif not is_file(document.folder / loads):
        problems.append(document.problem(at, f"{document.folder / loads} is not a file", "check the path"))
    else:
        note_input(document.folder / loads)  # it is read later, if at all, and perhaps by a worker
    return problems


def resolve_scenario(document: Document, check: Callable[[Scenario], list[Problem]]) -> Scenario:
    """The scenario in `document`, with its model and profile read in. Raises InputError with every problem in its
    keys, or else with those that `check` finds in the whole."""
    problems = [*document.problems, *_loads_problems(document)]

    def attempt(read: Callable[[], T]) -> T | None:
        try:
            return read()
        except InputError as error:
            problems.extend(error.problems)
            return None

    data = document.data
    job = attempt(lambda: validate(_ScenarioFile, data, document))
    model = attempt(lambda: load_model(data["model"], document, ("model",))) if "model" in data else None
    name = data["cluster"].get("hardware") if isinstance(data.get("cluster"), Mapping) else None
    profile = attempt(lambda: load_profile(name, document, ("cluster", "hardware"))) if isinstance(name, str) else None
    if problems or job is None or model is None or profile is None:
        raise InputError(*dict.fromkeys(problems))

    shipped = str(name).strip().lower() in profile_names()
    cluster = job.cluster.model_copy(update={"hardware": profile.path.stem if shipped else str(profile.path)})
    routing = job.routing
    if routing.loads is not None:
        routing = routing.model_copy(update={"loads": str((document.folder / routing.loads).resolve())})
    scenario = Scenario(
        **dict(job) | {"model": model, "cluster": cluster, "routing": routing},
        hardware=cluster.adjust(profile.hardware),
    )
    if broken := check(scenario):
        raise InputError(*map(document.locate, broken))
    return scenario


def _document_of(source: ScenarioSource) -> Document:
    if isinstance(source, Scenario):
        source = source.to_dict()
    if not isinstance(source, str | Path | Mapping):
        raise InputError(Problem(f"a scenario cannot be a {type(source).__name__}", "give a file's path or a mapping"))
    return Document(source) if isinstance(source, Mapping) else read_document(source)


def load_scenario(source: ScenarioSource, changes: Mapping[str, Any] | None = None) -> Scenario:
    """Read a YAML or JSON file, or a mapping, and set the dotted keys in `changes`.

    Raises InputError with every problem found.
    """
    return resolve_scenario(apply_changes(_document_of(source), changes or {}), given_key_problems)


def as_scenario(source: ScenarioSource, replan: str | Iterable[str] = ()) -> Scenario:
    """A `Scenario` as it is, and anything else loaded, without the plan keys in `replan`, as in `Scenario.freed`."""
    if isinstance(source, Scenario):
        return source.freed(replan) if replan else source
    return load_for_planning(source, {}, replan) if replan else load_scenario(source)


def load_with_default_plan(path: Path, changes: Mapping[str, Any]) -> Scenario:
    """Like `load_scenario`, but the plan is checked with defaults for the keys that it leaves out. Checking here, and
    not later in `estimate`, lets each problem name its line in the file."""
    return resolve_scenario(apply_changes(read_document(path), changes), plan_problems)


def load_for_planning(source: ScenarioSource, changes: Mapping[str, Any], replan: str | Iterable[str]) -> Scenario:
    """Like `load_scenario`, but without the plan keys in `replan`, which the planner will search. They are removed
    before the plan is checked, since they may be what breaks it."""
    document = apply_changes(_document_of(source), changes)
    keys = replan if isinstance(replan, str) else list(replan)
    return resolve_scenario(document, lambda whole: given_key_problems(whole.freed(keys))).freed(keys)
