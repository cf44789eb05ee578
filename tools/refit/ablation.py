"""Pangu Ultra MoE's published ablation, as scenarios."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pangusim.accuracy.observations import Observation, on_profile, step_time_s
from pangusim.spec.hardware import Hardware
from pangusim.spec.loading import load_scenario
from pangusim.spec.measurements import MeasuredRun
from pangusim.spec.scenario import Scenario


@dataclass(frozen=True)
class AblationStep:
    """One optimisation of the ablation: the scenarios without and with it, and its published speed-up."""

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
