"""Whether a folder holds the same search as the one that is about to run.

A setting can differ for two reasons. If the user chose another value, it is another search, and the folder is refused.
If pangusim's own default, preset or constant changed, it is the same search, and its stored results are out of date.
So an identity records each setting's value, and also whether the user gave it.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from pangusim import step
from pangusim.io.files import read_bytes, shipped
from pangusim.search.designs import ATTENTION
from pangusim.search.folder import MAX_RESULTS_BYTES
from pangusim.search.space import SearchSpace
from pangusim.spec.model import Model
from pangusim.spec.model_sources import load_model, preset_names
from pangusim.spec.profiles import load_profile, profile_names
from pangusim.spec.scenario import Scenario

VERSION = "cost-model version"
HARDWARE = "hardware profile"
NOT_THE_JOB: dict[str, Any] = {
    "model": True,
    "hardware": True,
    "plan": True,
    "cluster": {"hardware"},
    "routing": {"loads"},
}
"""The keys of a scenario that an identity records apart from the job, in the form that `model_dump` excludes."""


class Settings(BaseModel):
    """One part of a search's input, by content and not by path."""

    values: dict[str, Any] = {}
    """The value of every dotted key, with the defaults filled in."""
    given: list[str] = []
    """The keys whose value the user chose."""
    shipped: str = ""
    """The name of the preset, profile or space that supplies the other values, if there is one."""


@dataclass
class Differences:
    """How a stored search differs from a wanted one. Both lists are empty if it can simply be resumed."""

    chosen: list[str] = field(default_factory=list)
    """The parts for which the user chose something else, such as "seed (0, not 1)"."""
    outdated: list[str] = field(default_factory=list)
    """The parts that pangusim itself has changed since."""


def _dotted(data: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, Mapping) and (value or prefix != "limits."):  # An empty limit lifts a default.
            flat |= _dotted(value, f"{prefix}{key}.")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def _keys_within(data: Mapping[str, Any], names: Iterable[str]) -> set[str]:
    """The dotted keys of `data` that one of the dotted `names` sets, wholly or in part."""
    pairs = product(_dotted(data), names)
    return {key for key, name in pairs if f"{key}.".startswith(f"{name}.") or name.startswith(f"{key}.")}


def _settings(data: Mapping[str, Any], given: Iterable[str], shipped: str = "") -> dict[str, Any]:
    return Settings(values=_dotted(data), given=sorted(given), shipped=shipped).model_dump(mode="json")


def _model(model: Model) -> dict[str, Any]:
    data = model.model_dump(mode="json", exclude={"name"})
    if model.name in preset_names() and load_model(model.name) == model:
        return _settings(data, [], model.name)
    return _settings(data, _dotted(model.model_dump(exclude={"name"}, exclude_defaults=True)))


def _hardware(scenario: Scenario) -> dict[str, Any]:
    """The profile before `cluster.scale` and `cluster.network`, which belong to the job."""
    profile = load_profile(scenario.cluster.hardware)
    data = profile.hardware.model_dump(mode="json", exclude={"name", "description"})
    if scenario.cluster.hardware in profile_names():
        return _settings(data, [], scenario.cluster.hardware)
    files = {key: constant.file for key, constant in profile.constants.items()}
    inherited = {file for file in files.values() if file.is_relative_to(shipped("hardware"))}
    own = [key for key, file in files.items() if file not in inherited]
    return _settings(data, own, " ".join(sorted({file.stem for file in inherited} & set(profile_names()))))


def _digest(path: str | None) -> str | None:
    return path and hashlib.sha256(read_bytes(Path(path), MAX_RESULTS_BYTES)).hexdigest()[:16]


def identity(space: SearchSpace, sampler: str, seed: int) -> dict[str, Any]:
    """Everything that decides which architectures are proposed and what they score, as JSON data."""
    base = space.base
    job = base.model_dump(mode="json", exclude=NOT_THE_JOB) | {"plan": base.plan.given()}
    given_job = base.model_dump(exclude=NOT_THE_JOB, exclude_unset=True) | {"plan": base.plan.given()}
    designs = json.dumps({name: design.changes for name, design in space.designs.items()}, sort_keys=True)
    searched = {
        "vary": {**space.axes, **({ATTENTION: designs} if ATTENTION in space.axes else {})},
        "limits": space.limits.model_dump(mode="json"),
        "objectives": space.objectives,
        "loss": space.loss.model_dump(mode="json", exclude={"tolerance"}) | {"runs": _digest(space.loss.runs)},
        "deadline": space.deadline_s,
        "reliability": space.reliability.model_dump(mode="json"),
    }
    given_searched = {key: value for key, value in space.given.items() if key in searched}

    def of_the_space(data: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
        if not space.is_shipped:
            return _settings(data, _keys_within(data, _dotted(given)))
        # Of a shipped space, the user chose only the name and the changes.
        return _settings(data, _keys_within(data, space.changes), space.name)

    return {
        VERSION: step.COST_MODEL_VERSION,
        "sampler": sampler,
        "seed": seed,
        "loads file": _digest(base.routing.loads),
        "space": of_the_space(searched, given_searched),
        "job": of_the_space(job, given_job),
        "model": _model(base.model),
        "reference": _model(space.reference),
        HARDWARE: _hardware(base),
    }


def plain_differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Differences:
    """Compare the parts of two identities that are single values, which every format stores alike."""
    found = Differences()
    for part in ("sampler", "seed"):
        if stored.get(part) != wanted[part]:
            found.chosen.append(f"{part} ({stored.get(part)}, not {wanted[part]})")
    if stored.get("loads file") != wanted["loads file"]:
        found.chosen.append("loads file")
    if stored.get(VERSION) != wanted[VERSION]:
        found.outdated.append(f"{VERSION} ({stored.get(VERSION)}, now {wanted[VERSION]})")
    return found


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> Differences:
    """Compare two results of `identity`, of which `stored` may come from an earlier release."""
    found = plain_differences(stored, wanted)
    for part in ("space", "job", "model", "reference", HARDWARE):
        old, new = Settings.model_validate(stored.get(part, {})), Settings.model_validate(wanted[part])
        keys = sorted(key for key in old.values | new.values if old.values.get(key) != new.values.get(key))
        chosen = [key for key in keys if old.shipped != new.shipped or key in old.given or key in new.given]
        if part in ("model", "reference"):  # A key that is new since then comes from a preset or a config file.
            chosen = [key for key in chosen if key in old.values]
        if chosen:
            renamed = old.shipped and new.shipped and old.shipped != new.shipped
            names = f"{old.shipped}, not {new.shipped}" if renamed else chosen[0]
            found.chosen.append(f"{part} ({names})")
        elif keys:
            found.outdated.append(f"{part} ({keys[0]})")
    return found
