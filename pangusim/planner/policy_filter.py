"""From cells on a route to whole plans: which policies the framework accepts, and which fit."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats, Indices
from pangusim.cost.memory_policies import Options, PolicyCosts
from pangusim.planner.parallel_configs import OUT_OF_MEMORY, ParallelConfigs, decided_by, passing
from pangusim.planner.pipeline_bounds import PipelineBounds, PipelineInstance
from pangusim.planner.space import is_pipeline_rule
from pangusim.spec.layout import format_layout
from pangusim.spec.plan import Plan
from pangusim.spec.rules import PlanView
from pangusim.step.costs import Costs
from pangusim.step.memory import ON_DEVICE, ON_HOST, host_limit_bytes, peak_bytes
from pangusim.step.simulation import variant_picks

Flags = NDArray[np.bool_]
OUT_OF_HOST_MEMORY = "out of host memory"


class Candidate(NamedTuple):
    """One plan, by its indices into the space."""

    score: float
    instance: PipelineInstance
    config: int
    recompute: int
    swap: int
    optimizer_swap: int


def option_flags(option_sets: list[Options], axes: tuple[int, ...]) -> dict[str, Any]:
    named = {option for options in option_sets for option in options}
    return {name: np.reshape([name in options for options in option_sets], axes) for name in named}


class PolicyFilter:
    def __init__(self, configs: ParallelConfigs, bounds: PipelineBounds, rejected: Counter[str]) -> None:
        self.configs, self.bounds, self.rejected = configs, bounds, rejected
        self.space = space = configs.space
        self.screened = 0
        self.nearest_miss: Candidate | None = None
        """Of the plans over their device's memory, the least so, scored by how full it is."""
        later = [rule for rule in space.rules if not decided_by(rule, "pp") and not is_pipeline_rule(rule)]
        self._instance_rules = [r for r in later if decided_by(r, "pp", "vpp", "schedule", "overlap", "zero")]
        self._policy_rules = [rule for rule in later if rule not in self._instance_rules]
        self._policy_flags: dict[str, Any] = {
            "recompute": option_flags(space.recomputes, (-1, 1, 1)),
            "swap": option_flags(space.swaps, (-1, 1))
            | {"optimizer": np.reshape(space.optimizer_swaps, (-1, 1, 1, 1))},
        }
        self._priced: dict[str, Floats] = {}
        """The fields of PolicyCosts, for the rows priced so far."""
        self._places: dict[int, int] = {}
        """Where they hold each row."""

    def _view(self, instance: PipelineInstance, configs: Indices) -> PlanView:
        rows = self.configs.row_of(configs)
        shardings = {key: column[rows] for key, column in self.configs.shardings.items()}
        return PlanView(
            self.space.scenario, zero=self.configs.zero_of(configs), **shardings, **instance.pipeline._asdict()
        )

    def allowed_configs(self, instance: PipelineInstance, configs: Indices) -> Flags:
        each = np.full(len(configs), self.configs.policies_each)
        return passing(self._instance_rules, self._view(instance, configs), each, self.rejected)

    def _allowed_plans(self, instance: PipelineInstance, configs: Indices) -> tuple[Indices, ...]:
        """(optimizer swap, recompute, swap, place in `configs`)"""
        space = self.space
        each = np.ones((len(space.optimizer_swaps), len(space.recomputes), len(space.swaps), len(configs)), int)
        if not self._policy_rules:
            return np.nonzero(each)
        view = replace(self._view(instance, configs), **self._policy_flags)
        return np.nonzero(passing(self._policy_rules, view, each, self.rejected))

    def _fullness(self, instance: PipelineInstance, costs: Costs) -> Floats:
        """[plan] of the device."""
        assignment = self.bounds.timer(instance).assignment
        return peak_bytes(assignment, costs, ON_DEVICE) / np.maximum(costs.limit_bytes, 1)

    def _note_miss(self, fullness: Floats, candidate: Callable[[float, int], Candidate]) -> None:
        over = np.where(fullness > 1, fullness, np.inf)
        if over.min() < (self.nearest_miss.score if self.nearest_miss else np.inf):
            self.nearest_miss = candidate(float(over.min()), int(over.argmin()))

    def may_fit(self, instance: PipelineInstance, configs: Indices) -> Flags:
        """False where not even the smallest policy fits."""
        pipeline, space = instance.pipeline, self.space
        # A longer step holds no fewer micro-batches at once, and a short one is cheap to compile.
        whole_groups = instance.micro_batches % pipeline.pp == 0 or pipeline.vpp == 1
        short = PipelineInstance(pipeline, min(instance.micro_batches, 2 * pipeline.pp)) if whole_groups else instance
        last = len(space.recomputes) - 1, len(space.swaps) - 1, len(space.optimizer_swaps) - 1
        picks = [(0, 0, self.configs.row_of(configs))]
        by_state = (self.configs.costs(configs, i, self.configs.smallest, picks, ()) for i in range(last[2] + 1))
        fullness = np.min([self._fullness(short, costs) for costs in by_state], axis=0)
        self._note_miss(fullness, lambda score, i: Candidate(score, instance, int(configs[i]), *last))
        self.rejected[OUT_OF_MEMORY] += int((fullness > 1).sum()) * self.configs.policies_each
        return np.asarray(fullness <= 1)

    def price(self, configs: Indices, upcoming: Callable[[], Indices]) -> None:
        """Price every policy of these cells. A call costs more than a row, so take upcoming cells along."""
        if self._places.keys() >= set(self.configs.row_of(configs).tolist()):
            return
        rows = sorted(set(self.configs.row_of(np.append(configs, upcoming())).tolist()) - self._places.keys())
        self._places |= {row: place for place, row in enumerate(rows, len(self._places))}
        for name, values in vars(self.configs.policies(np.array(rows))).items():
            self._priced[name] = np.concatenate([self._priced.get(name, values[..., :0]), values], axis=-1)

    def _policies_of(self, configs: Indices) -> PolicyCosts:
        """With the cell for its sharding axis."""
        places = np.array([self._places[row] for row in self.configs.row_of(configs).tolist()])
        return PolicyCosts(**{name: values.take(places, axis=-1) for name, values in self._priced.items()})

    def fitting(
        self, instance: PipelineInstance, configs: Indices, threshold_s: float
    ) -> tuple[Indices, Indices, Floats]:
        """The plans of priced cells that fit and may beat the threshold: place in `configs`, policy, terms."""
        optimizer_swap, recompute, swap, place = self._allowed_plans(instance, configs)
        policies = np.array([recompute, swap, optimizer_swap])
        self.screened += len(place)
        picks = variant_picks(recompute, swap, place) if instance.per_layer_policy else [(recompute, swap, place)]
        costs = self.configs.costs(
            configs[place], optimizer_swap, self._policies_of(configs), picks, instance.pipeline.overlap
        )
        terms_s = costs.terms_s
        running = self.bounds.bounds_s(instance, terms_s) < threshold_s
        if (
            running.any() and threshold_s < np.inf and not instance.per_layer_policy
        ):  # else the nearest miss needs peaks
            over = self.bounds.typical_bytes(instance, costs) > costs.limit_bytes
            running = self._without(running, over, OUT_OF_MEMORY)
        if running.any():
            fullness = self._fullness(instance, costs)
            self._note_miss(
                fullness, lambda score, i: Candidate(score, instance, int(configs[place[i]]), *policies[:, i].tolist())
            )
            running = self._without(running, fullness > 1, OUT_OF_MEMORY)
        if running.any():
            host_bytes = peak_bytes(self.bounds.timer(instance).assignment, costs, ON_HOST)
            over = host_bytes > host_limit_bytes(self.space.scenario.hardware)
            running = self._without(running, over, OUT_OF_HOST_MEMORY)
        return place[running], policies[:, running], terms_s[:, running]

    def _without(self, running: Flags, failing: Flags, reason: str) -> Flags:
        self.rejected[reason] += int(np.count_nonzero(running & failing))
        return running & ~failing

    def plan(self, candidate: Candidate) -> Plan:
        space, configs, pipeline = self.space, self.configs, candidate.instance.pipeline
        values = {key: column[configs.row_of(candidate.config)].item() for key, column in configs.shardings.items()}
        values |= pipeline._asdict() | {
            "zero": int(configs.zero_of(candidate.config)),
            "layout": format_layout(space.stages(pipeline) or ()),
            "recompute": space.recomputes[candidate.recompute],
            "swap": space.swaps[candidate.swap] + ("optimizer",) * space.optimizer_swaps[candidate.optimizer_swap],
            "recompute_layers": "all",
            "swap_layers": "all",
        }
        return Plan(**values | space.given)
