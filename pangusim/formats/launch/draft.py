"""A scenario while it is being read out of another program's file."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from pangusim.errors import InputError, Problem
from pangusim.io.documents import Document
from pangusim.io.units import parse_size
from pangusim.spec.fields import MAX_DIMENSION, validate
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.loading import load_scenario
from pangusim.spec.model import Model
from pangusim.spec.model_sources import load_model
from pangusim.spec.options import unusable_options
from pangusim.spec.rules import plan_problems
from pangusim.spec.scenario import Scenario

_KEYS_THAT_HARDWARE_LIMITS = ("training.precision", "plan.dispatcher")
_OPTION_KEYS = ("plan.recompute", "plan.recompute_rest", "plan.swap", "plan.overlap")
_SECTIONS = ("model", "cluster", "training", "plan", "routing", "software")


class Unknown(Exception):
    """The file does not determine a value.

    `cause` says why, and is empty if the value only depends on another unknown one. `place` is `file:line`, if known.
    """

    def __init__(self, cause: str = "", place: str = "") -> None:
        super().__init__(cause)
        self.cause = cause
        self.place = place


class Draft:
    """The dotted scenario keys that have been read so far, and the ones that the file does not determine.

    The user's `changes` win over the file, also where other keys are derived from them. `notes` collects what was
    assumed or approximated, and `not_understood` the flags that were not read.
    """

    def __init__(self, name: str, changes: Mapping[str, Any]) -> None:
        self.name = name
        self.changes = dict(changes)
        self.values: dict[str, Any] = {}
        self.notes: list[str] = []
        self.not_understood: list[str] = []
        self._unknown: dict[str, Unknown] = {}
        self.has_whole_model = False
        """Whether a preset or a config gives the model, so that flags do not."""
        if "model" in changes:
            self.use_model(self.changes.pop("model"))

    def use_model(self, source: object) -> None:
        """Take the whole model from a preset, a file or a mapping."""
        given = load_model(source, Document(None), ("model",))
        self.values |= {f"model.{key}": value for key, value in given.model_dump(exclude_defaults=True).items()}
        self.has_whole_model = True

    def put(self, key: str, read: Callable[[], Any], *, over_named_model: bool = False) -> None:
        """Set the key to what `read` returns. None leaves it out, and `Unknown` is kept for `finish` to report.

        A model that is given whole keeps its own keys, unless `over_named_model`.
        """
        replaced = self.has_whole_model and key.startswith("model.") and not over_named_model
        try:
            value = read()
        except Unknown as error:
            if self.changes.get(key) is None and not replaced:
                self._unknown[key] = error
            return
        if value is not None and not replaced:
            self.values[key] = value

    def get(self, key: str) -> Any:
        """The key's value, or None if it has none. Raises `Unknown` if the file does not determine it."""
        if key in self._unknown:
            raise Unknown
        return self.changes.get(key, self.values.get(key))

    def size(self, key: str, default: int | None = None, most: int = MAX_DIMENSION) -> int:
        """An earlier key's value as a whole number up to `most`, or `default` if it is missing or zero."""
        value = self.get(key)
        if default is not None and not value:
            return default
        try:
            if 1 <= (size := parse_size(value)) <= most:
                return size
        except ValueError:
            pass
        raise InputError(Problem(f"{str(value)[:40]} cannot be used", f"use from 1 to {most:,}", key, self.name))

    def model(self) -> Model:
        """The model that the keys read so far describe."""
        if any(key.startswith("model.") for key in self._unknown):
            raise Unknown
        keys = (self.values | self.changes).items()
        data = {k.removeprefix("model."): v for k, v in keys if k.startswith("model.") and v is not None}
        return validate(Model, data, Document(data, self.name), ("model",))

    def has_experts(self) -> bool:
        """Whether the model has routed experts, as far as is known."""
        key = "model.n_routed_experts"
        return key in self._unknown or bool(self.get(key))

    def data_parallel(self) -> int:
        """The data-parallel size that the device count and the parallel sizes imply."""
        split = self.size("plan.tp") * self.size("plan.cp") * self.size("plan.pp")
        return max(self.size("cluster.devices") // split, 1)

    def note(self, text: str) -> None:
        """Record, once, something that was assumed or approximated."""
        if text not in self.notes:
            self.notes.append(text)

    def caveat(self, text: str) -> None:
        """Record an approximation so large that the model keeps it, and every estimate repeats it."""
        self.note(text)
        self.values["model.caveats"] = list(dict.fromkeys([*self.values.get("model.caveats", ()), text]))

    def assume_hardware(self, framework: Framework) -> None:
        """Take the framework's usual hardware, with a note, if none has been named."""
        if not self.get("cluster.hardware"):
            self.values["cluster.hardware"] = name = framework.usual_hardware
            self.note(f"the file does not name its hardware: {name} is assumed; give `hardware`")

    def finish(self, give_devices: str = "`devices=N`") -> Scenario:
        """The validated scenario. Raises `InputError` with a problem for each unknown or invalid value.

        `give_devices` is how the caller's user gives a device count, as a remedy should spell it.
        """
        if self._unknown:
            raise InputError(*self._requests(give_devices))
        try:
            bare = self._load({k: v for k, v in self.values.items() if k not in _OPTION_KEYS}, _OPTION_KEYS)
            scenario = self._load(self.values | self._usable_options(bare), ())
            if problems := plan_problems(scenario):
                raise InputError(*problems)
        except InputError as error:
            raise InputError(*(self._locate(problem, give_devices) for problem in error.problems)) from None
        return scenario

    def _requests(self, give_devices: str) -> Iterator[Problem]:
        """For each unknown value, a problem that says how to give it."""
        for key, unknown in self._unknown.items():
            if unknown.cause:
                argument = give_devices if key == "cluster.devices" else f"`changes={key}=VALUE`"
                yield Problem(unknown.cause, f"give {argument}", key, unknown.place or self.name)

    def _locate(self, problem: Problem, give_devices: str) -> Problem:
        """A problem of the finished scenario, placed in the imported file, with a hint if a guess may be at fault."""
        remedies = [problem.remedy]
        if problem.key == "cluster.devices" and "cluster.devices" not in self.changes:
            remedies.append(f"the file's node count may be a placeholder: give {give_devices}")
        if problem.key in _KEYS_THAT_HARDWARE_LIMITS and "cluster.hardware" not in self.changes:
            remedies.append("or give `hardware`")
        return problem.replaced(remedy="; ".join(filter(None, remedies)), place=problem.place or self.name)

    def _load(self, values: Mapping[str, Any], held_back: tuple[str, ...]) -> Scenario:
        changes = {key: value for key, value in self.changes.items() if key not in held_back}
        return load_scenario({section: {} for section in _SECTIONS}, {**values, **changes})

    def _usable_options(self, scenario: Scenario) -> dict[str, Any]:
        """The options that apply to this model. A framework ignores the others, but a scenario refuses them."""
        lacking, usable = unusable_options(scenario), {}
        for key in _OPTION_KEYS:
            if isinstance(options := self.values.get(key), list):
                usable[key] = [option for option in options if option not in lacking]
                for option in sorted(set(options) & set(lacking)):
                    self.note(f"{key}: {option} is left out, as the model has no {lacking[option]}")
        return usable
