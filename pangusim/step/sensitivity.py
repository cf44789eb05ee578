"""What an estimate would be if a fact about the site, which the hardware profile only assumes, were different.

The 80% range covers the error of the cost model. It does not cover a cluster that is wired otherwise than assumed.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from pangusim.spec.hardware import Provenance
from pangusim.spec.profiles import load_profile
from pangusim.spec.scenario import Scenario
from pangusim.step.simulation import Simulation

NOTABLE_CHANGE = 0.05
"""An answer hangs on a constant if another plausible value of it changes the answer by more than this share."""
LEAF_DEVICES = "scale_out.leaf_devices"

_PLAUSIBLE: dict[str, tuple[str, Callable[[Any], list[Any]]]] = {
    LEAF_DEVICES: ("cluster.network.leaf_devices", lambda devices: [max(devices // 2, 1), 2 * devices]),
    "scale_out.oversubscription": ("cluster.network.oversubscription", lambda ratio: [2 * ratio]),
    "scale_out.load_balancing": ("cluster.network.load_balancing", lambda _: ["ecmp", "spray"]),
    "scale_out.bandwidth": ("cluster.scale.scale_out_bandwidth", lambda factor: [factor / 2]),
    "host.bandwidth": ("cluster.scale.host_bandwidth", lambda factor: [factor / 2]),
}
"""For each constant of a profile that differs between sites: the scenario key that sets it, and other values of it."""


@dataclass(frozen=True)
class Alternative:
    """Another plausible value for a constant that the hardware profile assumes."""

    constant: str
    """The constant's dotted key in the profile."""
    key: str
    """The scenario key that sets it."""
    assumed: float | str
    """The value of `key` that the profile stands for."""
    value: float | str

    def step_time_s(self, scenario: Scenario) -> float:
        """Return the step time of the scenario's plan under the other value."""
        is_factor = self.key.startswith("cluster.scale.")
        value = scenario.hardware.constant(self.constant) * float(self.value) if is_factor else self.value
        hardware = scenario.hardware.replaced({self.constant: value})
        return Simulation(scenario.model_copy(update={"hardware": hardware})).timeline.step_time_s

    def sentence(self, effect: str) -> str:
        """Say that the answer hangs on this constant. `effect` is a clause on what the other value gives."""
        assumed, value = (f"{item:g}" if isinstance(item, float) else item for item in (self.assumed, self.value))
        return f"This hangs on {self.key}, assumed to be {assumed}. With {value}, {effect}. Set it to your cluster's."


def alternatives(scenario: Scenario) -> Iterator[Alternative]:
    """Yield the other plausible values of each constant that the profile assumes and the scenario does not set."""
    constants = load_profile(scenario.cluster.hardware).constants
    for constant, (key, others) in _PLAUSIBLE.items():
        _, section, name = key.split(".")
        settings, provenance = getattr(scenario.cluster, section), constants[constant].provenance
        from_the_user = name in settings.model_dump(exclude_unset=True, exclude_none=True) or provenance == Provenance()
        if provenance.kind == "assumed" and not from_the_user:
            assumed = getattr(settings, name) or getattr(scenario.hardware.scale_out, name)
            yield from (Alternative(constant, key, assumed, value) for value in others(assumed) if value != assumed)


def leaf_warnings(scenario: Scenario, step_time_s: float) -> Iterator[str]:
    """Yield a warning if the cost of an oversubscribed fabric hangs on the assumed size of a leaf switch."""
    if scenario.hardware.scale_out.oversubscription == 1:
        return
    for alternative in alternatives(scenario):
        if alternative.constant == LEAF_DEVICES:
            other_s = alternative.step_time_s(scenario)
            if abs(change := other_s / step_time_s - 1) > NOTABLE_CHANGE:
                yield alternative.sentence(f"a step takes {other_s:,.3g} s ({change:+.0%})")
