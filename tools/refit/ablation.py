"""Published speed-ups of single features, as scenarios: Pangu Ultra MoE's ablation, and compiling on A3."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pangusim.accuracy.observations import Observation, on_profile, step_time_s
from pangusim.spec.hardware import Hardware
from pangusim.spec.loading import load_scenario
from pangusim.spec.measurements import MeasuredRun
from pangusim.spec.scenario import Scenario

PAIRS = Path(__file__).with_name("pairs.jsonl")
"""Jobs that were measured before and after one change. Those in FITTED_PAIRS are fitted, and all are tested."""
FITTED_PAIRS = {"compile-deepseek-v3-a3": ("torchtitan-npu", 0.02), "compile-deepseek-v4-a3": ("torchtitan-npu", 0.05)}
"""The origin and the noise of each. They alone say what a compiler saves."""


@dataclass(frozen=True)
class AblationStep:
    """One optimisation: the scenarios without and with it, and its published speed-up."""

    name: str
    origin: str
    before: Scenario
    after: Scenario
    published_gain: float
    noise: float
    """Large for the first step, whose baseline is not published."""

    def gain(self, profile: Hardware) -> float:
        """The predicted speed-up on this profile."""
        return step_time_s(self.before, profile) / step_time_s(self.after, profile)

    def observation(self) -> Observation:
        """The published speed-up as something to fit."""
        profile = self.after.cluster.hardware
        return on_profile(self.name, profile, self.published_gain, self.gain, self.noise, self.origin)


def ablation_steps(runs: Sequence[MeasuredRun]) -> list[AblationStep]:
    """The ablation's steps in order, built from Pangu's run among the shipped `runs`."""
    ablation = json.loads(Path(__file__).with_name("ablation.json").read_text(encoding="utf-8"))
    run = next(run for run in runs if run.id == ablation["run"])
    changes, steps = ablation["baseline"], []
    for step in ablation["steps"]:
        before = load_scenario(run.scenario, changes)
        changes = {key: value for key, value in changes.items() if key not in step["restores"]}
        after = load_scenario(run.scenario, changes)
        steps.append(AblationStep(step["name"], run.origin, before, after, step["gain"], step["noise"]))
    return steps


def read_pairs() -> dict[str, dict[str, Any]]:
    """The rows of PAIRS by id. Each has a `scenario`, a `change` to it, and what was `measured`."""
    return {pair["id"]: pair for pair in map(json.loads, PAIRS.read_text(encoding="utf-8").splitlines())}


def pair_steps() -> list[AblationStep]:
    """The pairs that the constants are fitted to."""
    pairs, steps = read_pairs(), []
    for name, (origin, noise) in FITTED_PAIRS.items():
        before, gain = load_scenario(pairs[name]["scenario"]), 1 / pairs[name]["measured"]["time_ratio"]
        steps.append(AblationStep(name, origin, before, load_scenario(before, pairs[name]["change"]), gain, noise))
    return steps
