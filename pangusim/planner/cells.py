"""The first cut: every valid (sharding, pp, optimizer state), with a bound that needs no schedule."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangusim.cost.blocks import block_counts
from pangusim.cost.policies import PAIR, Options, PolicyCosts, beside_s, policy_costs
from pangusim.cost.pricing import Floats, price_blocks
from pangusim.cost.shard import SHARDING_KEYS, shard_for
from pangusim.cost.state import Replicas, StateCosts, send_time_s
from pangusim.planner.space import Space
from pangusim.spec.rules import PlanView, Rule
from pangusim.step.clock import straggler_factor
from pangusim.step.costs import Costs, combine, stack_blocks, with_zero_traffic_s
from pangusim.step.simulation import burst_share

Index = NDArray[np.intp]
OUT_OF_MEMORY = "out of device memory"


def passing(
    rules: Iterable[Rule], view: PlanView, plans_each: Any, rejected: Counter[str]
) -> NDArray[np.bool_]:
    """Which of the view's entries break no rule. An entry stands for `plans_each` plans, which has their shape."""
    alive = np.ones(plans_each.shape, dtype=bool)
    for rule in rules:
        broken = rule.broken(view)
        if broken is not False and np.any(broken):
            rejected[rule.reason] += int(plans_each[alive & broken].sum())
            alive &= np.logical_not(broken)
    return alive


def decided_by(rule: Rule, *keys: str) -> bool:
    return set(rule.reads.split()) <= {*SHARDING_KEYS, *keys}


class Cells:
    """Columns. `row` indexes the priced shardings."""

    def __init__(self, space: Space, rejected: Counter[str]) -> None:
        self.space, self.scenario = space, space.scenario
        self.policies_each = len(space.recomputes) * len(space.swaps)
        pps = np.array(space.pps)
        shapes_each = np.array([len(space.shapes(pp)) for pp in space.pps])
        rows = len(space.shardings["tp"])
        plans_each = np.broadcast_to(shapes_each * self.policies_each * len(space.states), (rows, len(pps)))
        self.considered = int(plans_each.sum())
        view = PlanView(
            self.scenario, pp=pps, **{key: column[:, None] for key, column in space.shardings.items()}
        )
        valid = passing((rule for rule in space.rules if decided_by(rule, "pp")), view, plans_each, rejected)
        self.bound_s: Floats = np.zeros(0)
        if valid.any():
            used = valid.any(axis=1)
            self.shardings = {key: column[used] for key, column in space.shardings.items()}
            row, pp = np.nonzero(valid[used])
            self._price(row, pps[pp], shapes_each[pp], rejected)

    def _price(self, row: Index, pp: Index, shapes_each: Index, rejected: Counter[str]) -> None:
        scenario, space = self.scenario, self.space
        self.shard = shard = shard_for(scenario, self.shardings)
        self.blocks = price_blocks(scenario, shard, space.operator_overlap)
        self.burst_share = burst_share(shard)
        # Parameters and their groups follow from few keys, so price each combination of those once.
        keys = (shard.tp, shard.cp > 1, shard.ep, shard.etp, shard.placement == "dynamic")
        code = np.ravel_multi_index(
            [np.unique(key, return_inverse=True)[1] for key in keys], [64, 2, 512, 64, 2]
        )
        _, first, kind = np.unique(code[row] * (pp.max() + 1) + pp, return_index=True, return_inverse=True)
        replicas = Replicas(scenario, shard, self.blocks, row[first], pp[first])
        states = [replicas.costs(*state) for state in space.states]
        self._states = {
            f.name: np.hstack([getattr(state, f.name) for state in states]) for f in fields(StateCosts)
        }

        counts = block_counts(scenario.model)
        passes = np.array(list(counts.values()), dtype=float)
        held = np.where([block == "head" for block in counts], 1, passes)
        self.fastest = self.policies(slice(None), space.recomputes[:1], space.swaps[:1])
        work_s = (passes @ self.fastest.time_s[PAIR, :, -1, 0])[row]
        micro_batches = scenario.training.global_batch * (shard.tp * shard.cp / shard.micro_batch)[row] * pp
        micro_batches = np.rint(micro_batches / scenario.cluster.devices).astype(int)
        traffic_s = np.array(
            [passes @ (state.forward_traffic_s + state.backward_traffic_s) for state in states]
        )
        once_s = np.array([held @ (state.update_s + state.placement_s) for state in states])
        # The average rank cannot beat its own work, and traffic that overlaps still costs its contention.
        contention = scenario.hardware.stack.contention
        busy_s = micro_batches * beside_s(work_s, traffic_s[:, kind], contention)
        bound_s = (busy_s + once_s[:, kind]) / pp * straggler_factor(scenario)

        static_bytes = np.array([held @ state.static_bytes for state in states])[:, kind] / pp
        too_big = static_bytes > replicas.limit_bytes[kind]
        rejected[OUT_OF_MEMORY] += int((too_big * shapes_each).sum()) * self.policies_each
        self.state, cell = np.nonzero(~too_big)
        self.bound_s, self.once_s = bound_s[~too_big], (once_s[:, kind] / pp)[~too_big]
        self.row, self.pp, self.micro_batches = row[cell], pp[cell], micro_batches[cell]
        self.limit_bytes = replicas.limit_bytes[kind[cell]]
        self._state_column = self.state * len(first) + kind[cell]
        self.send_s = send_time_s(scenario, pp, shard.hidden_bytes[row])[cell]

    def policies(self, rows: Any, recomputes: Sequence[Options], swaps: Sequence[Options]) -> PolicyCosts:
        """Where only some layers are recomputed, one more policy at the end serves the others."""
        if self.space.given.get("recompute_layers", "all") != "all":
            recomputes = [*recomputes, ()]
        return stack_blocks(
            [policy_costs(block.take(rows), self.scenario, recomputes, swaps) for block in self.blocks]
        )

    def fastest_times_s(self, cells: Index) -> Floats:
        """[way, block, cell] below those of any policy."""
        time_s, columns = self.fastest.time_s[:, :, -1, 0, self.row[cells]], self._state_column[cells]
        forward_s, backward_s = (
            self._states[f"{way}_traffic_s"][:, columns] for way in ("forward", "backward")
        )
        return with_zero_traffic_s(time_s, forward_s, backward_s, self.scenario.hardware.stack.contention)

    def costs(
        self, cells: Index, policies: PolicyCosts, pick: tuple[Any, Any, Any], overlap: Options
    ) -> Costs:
        """`pick` is each cell's (recompute, swap, sharding) index into `policies`."""
        state = StateCosts(
            **{name: column[:, self._state_column[cells]] for name, column in self._states.items()}
        )

        def under(recompute: Any) -> Costs:
            return combine(
                policies,
                (recompute, *pick[1:]),
                state,
                burst_share=self.burst_share[self.row[cells]],
                send_s=self.send_s[cells],
                limit_bytes=self.limit_bytes[cells],
                dp_overlap="dp" in overlap,
                contention=self.scenario.hardware.stack.contention,
            )

        partly = self.space.given.get("recompute_layers", "all") != "all"
        return under(pick[0]).joined(under(-1)) if partly else under(pick[0])
