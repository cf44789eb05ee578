"""`simulate_fabric`: one exchange, flow by flow, from a case or a scenario."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pangusim.fabric.case import case_in, load_case, read_case_document
from pangusim.fabric.dispatch import simulate_dispatch
from pangusim.fabric.result import FabricSimulation
from pangusim.io.documents import Document
from pangusim.spec.loading import ScenarioSource, apply_changes, as_scenario, load_scenario


def simulate_fabric(source: ScenarioSource, changes: Mapping[str, Any] | None = None) -> FabricSimulation:
    """Simulate one exchange on a leaf-spine fabric, flow by flow.

    `source` is a case or a scenario, as a file's path or a mapping, or a loaded `Scenario`. A case gives a fabric and
    a demand matrix. For a scenario, the exchange is one micro-batch's expert dispatch under the scenario's plan.
    `changes` sets dotted keys of either before it is checked.
    """
    document = None
    if isinstance(source, Mapping):
        document = case_in(Document(source))
    elif isinstance(source, str | Path):
        document = read_case_document(Path(source))
    if document is None:
        return simulate_dispatch(load_scenario(source, changes) if changes else as_scenario(source))
    case = load_case(apply_changes(document, changes or {}))
    note = f"{case.hosts} hosts, with {case.load_balancing} load balancing and the {case.scheduler} scheduler."
    return FabricSimulation(case.simulate(), note, warnings=tuple(case.warnings()))
