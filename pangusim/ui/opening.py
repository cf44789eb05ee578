"""What the page can start from: the example, a published run, uploaded files, or a path on the command line."""

import json
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import pangusim
from pangusim.errors import InputError, Problem
from pangusim.io.documents import read_document
from pangusim.io.files import is_file, read_text, shipped
from pangusim.search.folder import MANIFEST
from pangusim.spec.model_sources import CONFIG_FILE, load_model
from pangusim.spec.profiles import load_profile, profile_names
from pangusim.spec.scenario import Scenario
from pangusim.ui.call import Answer, Call, Request
from pangusim.ui.fields import HARDWARE, LOADS, MODEL, TOKENS
from pangusim.ui.files import Files
from pangusim.ui.values import Values, edited, model_values, values_of, without_plan

EXAMPLE_RUN = "pangu-ultra-moe-6k"
EXAMPLE_EXTRAS = {TOKENS: "13T", "cluster.price": "1"}
"""What the example adds to its published run, so that it shows days and a cost."""
ROUND_TOKENS = "1T"
"""The tokens to train that the page starts with, for a scenario that does not give them."""
_DOCUMENT_SUFFIXES = (".yaml", ".yml", ".json")
_LOADS_SUFFIXES = (".csv", ".tsv", ".npy", ".npz")
_KINDS = {
    "launch": {"parallel_config", "runner_config"},
    "scenario": {"cluster", "training", "plan"},
    "model": {"model_type", "architectures", "num_hidden_layers"},
    "profile": {"extends", "chip"},
    "loads": set(),
}
"""The top-level keys that tell each kind of file. Of several files, that of the earliest kind is the one to open."""


@cache
def published_runs() -> dict[str, dict[str, Any]]:
    """The shipped measured runs by their ids, as they are stored."""
    return {run["id"]: run for run in map(json.loads, read_text(shipped("runs.jsonl")).splitlines())}


def published(call: Call) -> Answer:
    """The fields of a published run, with what was measured."""
    if (run := published_runs().get(call.option("id"))) is None:
        raise InputError(Problem("there is no such published run", "choose one from the list"))
    scenario = pangusim.load_scenario(run["scenario"])
    name = run.get("model_name") or run["id"]
    values = values_of(scenario, call.files) | {"model.name": name}
    with suppress(InputError):  # the preset of that name stands in only if it changes no figure
        preset = pangusim.load_scenario(run["scenario"] | {"model": name})
        if pangusim.estimate(preset).summary() == pangusim.estimate(scenario).summary():
            values = values_of(preset, call.files)
    measured = f"{run['id']} was measured at {run['measured']['step_time_s']:.4g} s a step ({run['source']})."
    return {"values": values, "notes": [f"{measured} {run.get('note', '')}"]}


def _kind(path: Path) -> str:
    suffix = path.suffix.lower()
    if suffix in _LOADS_SUFFIXES:
        return "loads"
    try:
        keys = read_document(path).data.keys() if suffix not in (".sh", ".log") else set()
    except InputError:
        if suffix in _DOCUMENT_SUFFIXES:
            raise
        return "launch"
    fallback = "scenario" if suffix in _DOCUMENT_SUFFIXES else "launch"
    return next((kind for kind, telling in _KINDS.items() if telling & keys), fallback)


def _imported(path: Path, call: Call) -> tuple[Scenario, list[str]]:
    if (hardware := call.option("hardware")) and hardware not in profile_names():
        raise InputError(Problem("is not a shipped profile", "choose one from the list", "hardware"))
    imported = pangusim.import_scenario(path, hardware=hardware, devices=call.option("devices"))
    measured = [f"The log measured {imported.measured.summary()}."] if imported.measured else []
    return imported.scenario, [*measured, *imported.warnings]


def _opened(path: Path, kind: str, call: Call) -> tuple[Values, list[str]]:
    """The fields after opening a file. A model, a profile or loads take their place in the present scenario."""
    present, files = call.request.values, call.files
    if kind == "scenario":
        return values_of(pangusim.load_scenario(path), files), []
    if kind == "launch":
        scenario, notes = _imported(path, call)
        return values_of(scenario, files), notes
    if kind == "model":
        model = load_model(str(path)).model_dump(mode="json", exclude_defaults=True)
        others = {key: text for key, text in present.items() if not key.startswith("model.")}
        return edited(others | {MODEL: path.name}, {MODEL: ""} | model_values(model), call.request.locked), []
    if kind == "profile":
        load_profile(str(path))
        return present | {HARDWARE: files.name(str(path))}, []
    return present | {LOADS: files.name(str(path)), "routing.skew": ""}, []


def upload(call: Call) -> Answer:
    """Open the files of one upload. A scenario can name the others by their file names."""
    paths = sorted((call.files.uploads / call.option("folder")).iterdir())
    kinds = {path: "loads" if call.option("key") == LOADS else _kind(path) for path in paths}
    path = min(paths, key=lambda path: list(_KINDS).index(kinds[path]))
    try:
        values, notes = _opened(path, kinds[path], call)
    except InputError as error:
        problems = [problem.to_dict() for problem in error.problems]
        if any(problem.key in (MODEL, HARDWARE, LOADS) for problem in error.problems) and kinds[path] == "scenario":
            problems.append(Problem("If it names other files, open them together with it.").to_dict())
        return {"problems": problems, "asks_for_cluster": kinds[path] == "launch"}
    return {"values": values, "notes": [f"Opened {path.name}.", *notes]}


def _inherited(profile: str) -> tuple[Path, ...]:
    return tuple({constant.file for constant in load_profile(profile).constants.values()})


def _with_own_files(scenario: Scenario, files: Files) -> tuple[Files, Values]:
    """Let the page go on using the profile and the loads of a scenario from the command line, and give its fields."""
    hardware, loads = scenario.cluster.hardware, scenario.routing.loads
    paths = [Path(path) for path in (loads, hardware) if path and path not in profile_names()]
    files = replace(files, named={path.name: path for path in paths}, inherited=_inherited(hardware))
    return files, values_of(scenario, files)


def _from_search(folder: Path, files: Files, example: Values) -> tuple[Files, Values, list[str]]:
    files, best = replace(files, search=folder), pangusim.open_search(folder).to_dict()["recommended"]
    if not (best and best["scenario"]):
        return files, example, ["The search has no recommendation, so the form has the example."]
    try:
        files, values = _with_own_files(pangusim.load_scenario(best["scenario"]), files)
    except InputError as error:  # its trials can still be explored
        return files, example, ["The search's recommendation cannot be loaded.", *error.problems]
    return files, values | ({TOKENS: f"{best['tokens']:.6g}"} if best.get("tokens") else {}), []


def _from_path(path: Path, files: Files, example: Values) -> tuple[Files, Values, list[str]]:
    if is_file(path / MANIFEST) or (path.is_dir() and not is_file(path / CONFIG_FILE)):
        return _from_search(path, files, example)
    kind = "model" if path.is_dir() else _kind(path)
    if kind == "scenario":
        return *_with_own_files(pangusim.load_scenario(path), files), []
    if kind in ("profile", "loads"):
        path = path.resolve()
        files = replace(files, named={path.name: path}, inherited=_inherited(str(path)) if kind == "profile" else ())
    present = without_plan(example, ()) if kind == "model" else example
    return files, *_opened(path, kind, Call(Request(values=present), files))


def start(source: Path | None, uploads: Path) -> tuple[Files, Answer]:
    """The files that the page may use and the fields that it opens with, given the path on the command line."""
    files = Files(uploads)
    example = published(Call(Request(options={"id": EXAMPLE_RUN}), files))["values"] | EXAMPLE_EXTRAS
    files, values, notes = _from_path(source, files, example) if source else (files, example, [])
    return files, {"values": {TOKENS: ROUND_TOKENS} | values, "notes": notes}
