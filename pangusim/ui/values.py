"""Between a scenario and the text of the page's fields."""

import json
from collections.abc import Collection, Iterator, Mapping
from functools import lru_cache
from typing import Any

import pangusim
from pangusim.errors import InputError, Problem, suggest
from pangusim.spec.loading import parse_value
from pangusim.spec.model_sources import load_model, preset_names
from pangusim.spec.plan import Plan
from pangusim.spec.scenario import Scenario
from pangusim.ui.fields import HARDWARE, LAYOUT, LAYOUT_DEPENDS_ON, LOADS, MODEL, TOKENS, fields
from pangusim.ui.files import Files

Values = dict[str, str]
"""The text of each field, by its dotted key. A key that is missing or empty takes its default."""
DEFAULT_TRAFFIC = {"serving.input_len": 4096, "serving.output_len": 1024}
"""The request whose serving cost is shown if the scenario describes none."""
_read_value = lru_cache(maxsize=1024)(parse_value)  # every request repeats most of the one before


def parsed(key: str, text: str, files: Files) -> Any:
    """The value that a field's text stands for. Raises InputError if it has none, or names a file that is not ours."""
    if (field := fields().get(key)) is None:
        raise InputError(Problem("unknown key", suggest(key, fields()) if "." in key else "remove it", key))
    if key in (HARDWARE, LOADS) and (path := files.path(text)):
        return str(path)
    if key in (MODEL, HARDWARE, LOADS) and text not in field.options:
        remedy = "open the file on this page" + (", or choose from the list" if field.options else "")
        raise InputError(Problem(f"{text[:80]!r} is neither shipped nor uploaded", remedy, key))
    if field.kind == "text":
        return text
    try:
        return text if text in field.options and text not in ("true", "false") else _read_value(text, key)
    except InputError as error:
        raise InputError(*(problem.replaced(key=key, place="") for problem in error.problems)) from None


def scenario_of(values: Values, files: Files) -> Scenario:
    """The scenario in the fields. Raises InputError with every problem, each under the key of its field."""
    changes: dict[str, Any] = {}
    problems: list[Problem] = []
    for key, text in sorted(values.items()):  # the preset comes before the keys that change it
        try:
            if key != TOKENS and text.strip():
                changes[key] = parsed(key, text.strip(), files)
        except InputError as error:
            problems += error.problems
    if problems:
        raise InputError(*problems)
    if any(key.startswith("serving.") for key in changes):
        changes = DEFAULT_TRAFFIC | changes
    return pangusim.load_scenario({"cluster": {}, "training": {}}, changes)


def text_of(key: str, value: object) -> str:
    """A value as the text of its field."""
    if isinstance(value, list | tuple) and fields()[key].kind == "several":
        return ", ".join(value) or "none"
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False).removesuffix(".0")


def _flat(data: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, value in data.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{name}.")
        elif value is not None and prefix + name in fields():
            yield prefix + name, text_of(prefix + name, value)


def _with_file_names(values: Values, files: Files) -> Values:
    return values | {key: files.name(values[key]) for key in (HARDWARE, LOADS) if key in values}


def model_values(model: Mapping[str, Any]) -> Values:
    """The fields of a model with these keys. One that is named after a preset has only the keys in which it differs."""
    own = dict(_flat(model, "model."))
    if (name := model.get("name")) not in preset_names():
        return own
    preset = dict(_flat(load_model(name).model_dump(mode="json", exclude_defaults=True), "model."))
    if not preset.keys() <= own.keys():
        return own
    return {MODEL: str(name)} | {key: text for key, text in own.items() if text != preset.get(key)}


def values_of(scenario: Scenario, files: Files) -> Values:
    """The fields that give this scenario."""
    data = scenario.to_dict()
    return model_values(data.pop("model")) | _with_file_names(dict(_flat(data)), files)


def values_in_effect(scenario: Scenario, files: Files) -> Values:
    """The text of every key that has a value, given or not."""
    values = dict(_flat(scenario.model_dump(mode="json", exclude={"hardware"})))
    return {key: str(value) for key, value in DEFAULT_TRAFFIC.items()} | _with_file_names(values, files)


def plan_values(plan: Plan) -> Values:
    """The fields of every key of a complete plan."""
    return dict(_flat(plan.model_dump(mode="json"), "plan."))


def without_plan(values: Values, locked: Collection[str]) -> Values:
    """The fields without the plan keys that are not locked."""
    return {key: text for key, text in values.items() if key in locked or not key.startswith("plan.")}


def edited(values: Values, changes: Values, locked: Collection[str]) -> Values:
    """The fields after an edit, which clears what it outdates. `edit` in state.js does the same as the user types."""
    moved = {key for key, text in changes.items() if text != values.get(key)}
    outdated = {key for key in values if MODEL in moved and key.startswith("model.")}
    if LAYOUT not in locked and not moved.isdisjoint(LAYOUT_DEPENDS_ON):
        outdated.add(LAYOUT)
    return {key: text for key, text in values.items() if key not in outdated} | changes
