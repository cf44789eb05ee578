"""The single changes that `whatif` ranks when it is not told what to vary."""

from collections.abc import Iterator
from dataclasses import dataclass

from pangusim.spec.loading import Changes
from pangusim.spec.scenario import Scenario

MORE_QPS = 4
_NUMERICS = "It changes the arithmetic, so check the loss curve."
_RESOURCES = {
    "compute": "compute",
    "memory_capacity": "memory capacity",
    "memory_bandwidth": "memory bandwidth",
    "scale_up_bandwidth": "scale-up bandwidth",
    "scale_out_bandwidth": "scale-out bandwidth",
    "host_bandwidth": "host bandwidth",
}
_HOSTS = {"tuned": "Tuned kernel launches", "graph": "Whole-step graph capture"}


@dataclass(frozen=True)
class Lever:
    kind: str
    """hardware, software, network or routing."""
    name: str
    changes: Changes
    caveat: str = ""


def _hardware(scenario: Scenario) -> Iterator[Lever]:
    for key, factor in scenario.cluster.scale:
        yield Lever("hardware", f"Twice the {_RESOURCES[key]}", {f"cluster.scale.{key}": 2 * factor})


def _software(scenario: Scenario) -> Iterator[Lever]:
    software = scenario.software
    for host in {"eager": ("tuned", "graph"), "tuned": ("graph",), "graph": ()}[software.host]:
        yield Lever("software", _HOSTS[host], {"software.host": host})
    switches = {"flash_attention": "Flash attention", "reuse_fp32_param": "FP32 parameter reuse"}
    if scenario.model.is_moe:
        switches |= {"grouped_gemm": "Grouped GEMM", "fused_permute": "Fused permute"}
    for key, name in switches.items():
        on = not getattr(software, key)
        yield Lever("software", f"{name} {'on' if on else 'off'}", {f"software.{key}": on})
    for key, name in (("grad_bytes", "gradients"), ("moment_bytes", "optimizer moments")):
        if getattr(software, key) == 4:
            yield Lever("software", f"16-bit {name}", {f"software.{key}": 2}, _NUMERICS)
    for precision in scenario.hardware.chip.precisions:
        if precision.endswith("fp8") and not scenario.training.eight_bit:
            yield Lever("software", f"{precision.upper()} training", {"training.precision": precision}, _NUMERICS)
    if software.framework != "any":
        caveat = f"{software.framework} may refuse the plan."
        yield Lever("software", "No framework rules", {"software.framework": "any"}, caveat)


def _network(scenario: Scenario) -> Iterator[Lever]:
    fabric = scenario.hardware.scale_out
    if scenario.cluster.devices <= scenario.hardware.scale_up.domain_devices:
        return
    if fabric.oversubscription > 1:
        yield Lever("network", "A non-blocking fabric", {"cluster.network.oversubscription": 1})
    if fabric.load_balancing == "ecmp":
        yield Lever("network", "Packet spraying", {"cluster.network.load_balancing": "spray"})
        qps = MORE_QPS * fabric.qps
        yield Lever("network", f"{qps} queue pairs a connection", {"cluster.network.qps": qps})
    if fabric.scheduler == "round_robin" and scenario.model.is_moe:
        yield Lever("network", "Rate-paced all-to-all", {"cluster.network.scheduler": "rate_paced"})


def _routing(scenario: Scenario) -> Iterator[Lever]:
    routing = scenario.routing
    if scenario.model.is_moe and (routing.loads or routing.skew != "none"):
        changes: Changes = {"routing.skew": "none"} | ({"routing.loads": None} if routing.loads else {})
        yield Lever("routing", "Forced balance", changes, "It is a ceiling: no real router is this even.")


def levers(scenario: Scenario) -> list[Lever]:
    """Those that apply to this model and hardware."""
    return [lever for group in (_hardware, _software, _network, _routing) for lever in group(scenario)]
