"""From a file or a mapping, with `--set` changes, to a validated scenario."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, Field

from pangusim.errors import InputError, Problem
from pangusim.io.documents import Document, parse_document, read_document, strict
from pangusim.io.files import is_file
from pangusim.spec.fields import field_at, validate
from pangusim.spec.model_sources import load_model, needs_own_keys
from pangusim.spec.profiles import load_profile, profile_names
from pangusim.spec.rules import given_key_problems, plan_problems
from pangusim.spec.scenario import Job, Scenario

T = TypeVar("T")
Changes = dict[str, Any]
"""Dotted scenario keys and their new values."""
ScenarioSource = str | Path | Mapping[str, Any] | Scenario
"""What the public functions take as a scenario: one that is loaded, the path of its file, or its mapping."""
_PATH_KEYS = ("model", "cluster.hardware", "routing.loads")
_ALTERNATIVES = {"routing.loads": "skew", "routing.skew": "loads"}
"""Setting one of these takes the place of the other."""


class _ScenarioFile(Job):
    model: Any = Field(examples=["deepseek-v3"])


def parse_value(text: str, option: str) -> Any:
    """A value from the command line, read as in a file."""
    return strict(parse_document(text, option))


def parse_settings(settings: Iterable[str]) -> dict[str, Any]:
    """`key=value` arguments as changes for `load_scenario`."""
    changes = {}
    for setting in settings:
        key, equals, text = setting.partition("=")
        if not equals or not key.strip():
            raise InputError(f"--set {setting}: expected key=value, such as --set plan.tp=8")
        changes[key.strip()] = parse_value(text, f"--set {key}")
    return changes


def apply_changes(document: Document, changes: Mapping[str, Any], spec: type[BaseModel] = Job) -> Document:
    """Set dotted keys. None removes a key, and a path is taken from the working folder.

    A None for a key that neither the document nor `spec` has stays in, to be reported as unknown.
    """
    data, lines = dict(document.data), dict(document.lines)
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
                raise InputError(f"{key}: {section} holds one value, not keys; set {section} itself")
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


def _loads_problems(document: Document) -> list[str]:
    routing = document.data.get("routing")
    if not isinstance(routing, Mapping) or not isinstance(loads := routing.get("loads"), str):
        return []
    where, problems = document.where(("routing", "loads")), []
    if "skew" in routing:
        problems.append(f"{where}takes the place of routing.skew; keep one of them")
    if not is_file(document.folder / loads):
        problems.append(f"{where}{document.folder / loads} is not a file; check the path")
    return problems


def resolve_scenario(document: Document, check: Callable[[Scenario], list[Problem]]) -> Scenario:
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
    where = document.where(("cluster", "hardware"))
    profile = attempt(lambda: load_profile(name, document.folder, where)) if isinstance(name, str) else None
    if problems or job is None or model is None or profile is None:
        raise InputError(*problems)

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


def load_scenario(source: ScenarioSource, changes: Mapping[str, Any] | None = None) -> Scenario:
    """Read a YAML or JSON file, or a mapping, and set the dotted keys in `changes`.

    Raises InputError with every problem found.
    """
    if isinstance(source, Scenario):
        source = source.to_dict()
    if not isinstance(source, str | Path | Mapping):
        raise InputError(f"a scenario is a file's path or a mapping, not {type(source).__name__}")
    document = Document(source) if isinstance(source, Mapping) else read_document(source)
    return resolve_scenario(apply_changes(document, changes or {}), given_key_problems)


def as_scenario(source: ScenarioSource) -> Scenario:
    """A `Scenario` as it is, and anything else through `load_scenario`."""
    return source if isinstance(source, Scenario) else load_scenario(source)


def load_with_default_plan(path: Path, changes: Mapping[str, Any]) -> Scenario:
    """Also checks the plan with the keys left out at their defaults, while lines are still known."""
    return resolve_scenario(apply_changes(read_document(path), changes), plan_problems)


def load_for_planning(path: Path, changes: Mapping[str, Any], replan: Sequence[str]) -> Scenario:
    """With the `replan` keys freed before the plan is checked, since they may be what breaks it."""
    document = apply_changes(read_document(path), changes)
    return resolve_scenario(document, lambda whole: given_key_problems(whole.freed(replan))).freed(replan)
