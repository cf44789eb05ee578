"""The levers: single changes that might speed a job up, which `what_if` ranks when it is not told what to vary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pangusim.planner.frameworks import is_auto, own_framework
from pangusim.spec.frameworks import ANY_FRAMEWORK
from pangusim.spec.loading import Changes
from pangusim.spec.scenario import Scenario

QUEUE_PAIR_FACTOR = 4
_NUMERICS_CAVEAT = "It changes the arithmetic, so check the loss curve."
_RESOURCES = {
    "compute": "compute",
    "memory_capacity": "memory capacity",
    "memory_bandwidth": "memory bandwidth",
    "scale_up_bandwidth": "scale-up bandwidth",
    "scale_out_bandwidth": "scale-out bandwidth",
    "host_bandwidth": "host bandwidth",
}
_HOST_MODES = {"tuned": "Tuned kernel launches", "graph": "Whole-step graph capture"}


@dataclass(frozen=True)
class Lever:
    """One change to the hardware, the software, the network or the routing that might speed a job up."""

    kind: Literal["hardware", "software", "network", "routing"]
    name: str
    """A short title for tables, such as "Packet spraying"."""
    changes: Changes
    """The dotted scenario keys that the lever sets, with their values."""
    caveat: str = ""
    """A sentence on what to check before acting on the gain, if there is anything."""


def _hardware(scenario: Scenario) -> Iterator[Lever]:
    for key, factor in scenario.cluster.scale:
        yield Lever("hardware", f"Twice the {_RESOURCES[key]}", {f"cluster.scale.{key}": 2 * factor})


def _software(scenario: Scenario) -> Iterator[Lever]:
    software = scenario.software
    for host in {"eager": ("tuned", "graph"), "tuned": ("graph",), "graph": ()}[software.host]:
        yield Lever("software", _HOST_MODES[host], {"software.host": host})
    switches = {"flash_attention": "Flash attention", "reuse_fp32_param": "FP32 parameter reuse"}
    if scenario.model.is_moe:
        switches |= {"grouped_gemm": "Grouped GEMM", "fused_permute": "Fused permute"}
    for key, name in switches.items():
        on = not getattr(software, key)
        yield Lever("software", f"{name} {'on' if on else 'off'}", {f"software.{key}": on})
    for key, name in (("grad_bytes", "gradients"), ("moment_bytes", "optimizer moments")):
        if getattr(software, key) == 4:
            yield Lever("software", f"16-bit {name}", {f"software.{key}": 2}, _NUMERICS_CAVEAT)
    for precision in scenario.hardware.chip.precisions:
        if precision.endswith("fp8") and not scenario.training.eight_bit:
            yield Lever(
                "software", f"{precision.upper()} training", {"training.precision": precision}, _NUMERICS_CAVEAT
            )
    if software.framework != ANY_FRAMEWORK:
        framework = own_framework(scenario) if is_auto(scenario) else scenario.framework
        caveat = f"{framework.title} may refuse the plan."
        yield Lever("software", "No framework rules", {"software.framework": ANY_FRAMEWORK}, caveat)


def _network(scenario: Scenario) -> Iterator[Lever]:
    fabric = scenario.hardware.scale_out
    if scenario.cluster.devices <= scenario.hardware.scale_up.domain_devices:
        return
    if fabric.oversubscription > 1:
        yield Lever("network", "A non-blocking fabric", {"cluster.network.oversubscription": 1})
    if fabric.load_balancing == "ecmp":
        yield Lever("network", "Packet spraying", {"cluster.network.load_balancing": "spray"})
        qps = QUEUE_PAIR_FACTOR * fabric.qps
        yield Lever("network", f"{qps} queue pairs per connection", {"cluster.network.qps": qps})
    if fabric.scheduler == "round_robin" and scenario.model.is_moe:
        yield Lever("network", "Rate-paced all-to-all", {"cluster.network.scheduler": "rate_paced"})


def _routing(scenario: Scenario) -> Iterator[Lever]:
    routing = scenario.routing
    if scenario.model.is_moe and (routing.loads or routing.skew != "none"):
        changes: Changes = {"routing.skew": "none"} | ({"routing.loads": None} if routing.loads else {})
        yield Lever("routing", "Forced balance", changes, "This is an upper bound: no real router is this even.")


def levers(scenario: Scenario) -> list[Lever]:
    """Return the levers that apply to the scenario's model and hardware, without those that it already uses."""
    return [lever for group in (_hardware, _software, _network, _routing) for lever in group(scenario)]
