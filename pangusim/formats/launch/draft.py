"""A scenario while it is being read out of another program's file."""

from collections.abc import Callable, Mapping
from typing import Any

from pangusim.errors import InputError
from pangusim.io.documents import Document
from pangusim.io.units import parse_size
from pangusim.spec.fields import MAX_DIMENSION, validate
from pangusim.spec.loading import load_scenario
from pangusim.spec.model import Model
from pangusim.spec.model_sources import load_model
from pangusim.spec.options import unusable_options
from pangusim.spec.rules import plan_problems
from pangusim.spec.scenario import Scenario

USUAL_HARDWARE = {"megatron": "h100", "mindspeed": "ascend-910b2"}
_OPTION_KEYS = ("plan.recompute", "plan.swap", "plan.overlap")
_SECTIONS = ("model", "cluster", "training", "plan", "routing", "software")


class Unknown(Exception):
    """The file does not settle a value. Without a cause, it only waits for another unknown value."""


class Draft:
    """Dotted keys with their values. The user's `changes` win, also where other keys follow from them."""

    def __init__(self, name: str, changes: Mapping[str, Any]) -> None:
        self.name = name
        self.changes = dict(changes)
        self.values: dict[str, Any] = {}
        self.notes: list[str] = []
        self.not_understood: list[str] = []
        self._unknown: dict[str, str] = {}
        self._whole_model = "model" in changes
        if self._whole_model:
            given = load_model(self.changes.pop("model"), Document(None, "--set"), ("model",))
            self.values = {f"model.{k}": v for k, v in given.model_dump(exclude_defaults=True).items()}

    def put(self, key: str, read: Callable[[], Any]) -> None:
        """Set the key to what `read` returns, unless that is None or it raises Unknown."""
        replaced = self._whole_model and key.startswith("model.")
        try:
            value = read()
        except Unknown as error:
            if self.changes.get(key) is None and not replaced:
                self._unknown[key] = str(error)
            return
        if value is not None and not replaced:
            self.values[key] = value

    def get(self, key: str) -> Any:
        if key in self._unknown:
            raise Unknown
        return self.changes.get(key, self.values.get(key))

    def size(self, key: str, default: int | None = None, most: int = MAX_DIMENSION) -> int:
        """A key that was put earlier, as a whole number."""
        value = self.get(key)
        if default is not None and not value:
            return default
        try:
            if 1 <= (size := parse_size(value)) <= most:
                return size
        except ValueError:
            pass
        raise InputError(f"{self.name}: {key}: {str(value)[:40]} cannot be used; use from 1 to {most:,}")

    def model(self) -> Model:
        if any(key.startswith("model.") for key in self._unknown):
            raise Unknown
        keys = (self.values | self.changes).items()
        data = {k.removeprefix("model."): v for k, v in keys if k.startswith("model.") and v is not None}
        return validate(Model, data, Document(data, self.name), ("model",))

    def data_parallel(self) -> int:
        split = self.size("plan.tp") * self.size("plan.cp") * self.size("plan.pp")
        return max(self.size("cluster.devices") // split, 1)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def assume_hardware(self, framework: str) -> None:
        if not self.get("cluster.hardware"):
            self.values["cluster.hardware"] = name = USUAL_HARDWARE[framework]
            self.note(f"the file does not name its hardware: {name} is assumed; give --hardware")

    def finish(self) -> Scenario:
        """The scenario, or an InputError that names every unknown value and the option that gives it."""
        if self._unknown:
            raise InputError(*(self._ask(key, cause) for key, cause in self._unknown.items() if cause))
        try:
            bare = self._load({k: v for k, v in self.values.items() if k not in _OPTION_KEYS}, _OPTION_KEYS)
            scenario = self._load(self.values | self._usable_options(bare), ())
            if problems := plan_problems(scenario):
                raise InputError(*problems)
        except InputError as error:
            raise InputError(*map(self._locate, error.problems)) from None
        return scenario

    def _ask(self, key: str, cause: str) -> str:
        option = "--devices N" if key == "cluster.devices" else f"--set {key}=VALUE"
        place = "" if cause.startswith(f"{self.name}:") else f"{self.name}: "
        return f"{place}{cause}; give {option}"

    def _locate(self, problem: str) -> str:
        placeholder = problem.startswith("cluster.devices") and "cluster.devices" not in self.changes
        hint = "; the file's node count may be a placeholder: give --devices N" * placeholder
        assumed = "cluster.hardware" not in self.changes and f"{self.values['cluster.hardware']} " in problem
        return f"{self.name}: {problem}{hint}" + "; or give --hardware" * assumed

    def _load(self, values: Mapping[str, Any], held_back: tuple[str, ...]) -> Scenario:
        changes = {key: value for key, value in self.changes.items() if key not in held_back}
        return load_scenario({section: {} for section in _SECTIONS}, {**values, **changes})

    def _usable_options(self, scenario: Scenario) -> dict[str, Any]:
        """Frameworks pass over an option that the model gives no use, where a scenario refuses it."""
        lacking, usable = unusable_options(scenario), {}
        for key in _OPTION_KEYS:
            if isinstance(options := self.values.get(key), list):
                usable[key] = [option for option in options if option not in lacking]
                for option in sorted(set(options) & set(lacking)):
                    self.note(f"{key}: {option} is left out, as the model has no {lacking[option]}")
        return usable
