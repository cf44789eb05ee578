"""The first cut: every valid (sharding, pp, ZeRO stage), with a bound that needs no schedule."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import fields, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pangusim.arrays import Floats, Indices
from pangusim.cost.axes import FWD_BWD_OVERLAP
from pangusim.cost.blocks import block_copies, block_counts
from pangusim.cost.memory_policies import Options, PolicyCosts, beside_s, policy_costs
from pangusim.cost.model_states import ModelStates, StateCosts, send_time_s
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, shard_for
from pangusim.planner.space import PlanSpace
from pangusim.spec.rules import PlanView, Rule
from pangusim.step.costs import Costs, combine, join_variants, stack_blocks, stack_terms, with_zero_traffic_s
from pangusim.step.simulation import transient_load_share
from pangusim.step.timer import straggler_factor

OUT_OF_MEMORY = "out of device memory"


def passing(rules: Iterable[Rule], view: PlanView, plans_each: Any, rejected: Counter[str]) -> NDArray[np.bool_]:
    """Which of the view's entries break no rule. `plans_each` has their shape, and counts their plans."""
    alive = np.ones(plans_each.shape, dtype=bool)
    for rule in rules:
        broken = rule.broken(view)
        if broken is not False and np.any(broken):
            rejected[rule.reason] += int(plans_each[alive & broken].sum())
            alive &= np.logical_not(broken)
    return alive


def decided_by(rule: Rule, *keys: str) -> bool:
    return set(rule.reads.split()) <= {*SHARDING_KEYS, *keys}


def classes(*columns: Any) -> Indices:
    """A number from 0 for each entry, shared by those that agree in every column."""
    order = np.lexsort(columns)
    changes = np.any([np.diff(column[order], prepend=column[order[0]]) for column in columns], axis=0)
    numbers = np.empty_like(order)
    numbers[order] = changes.cumsum()
    return numbers


class ParallelConfigs:
    """A cell is numbered split x ZeRO stages + stage. A split is a `row` of the priced shardings with a pp.

    The rest of a plan is its shape and its policy: what it recomputes and swaps.
    """

    def __init__(self, space: PlanSpace, rejected: Counter[str]) -> None:
        self.space, self.scenario = space, space.scenario
        self.contention = self.scenario.hardware.stack.contention
        self.policies_each = len(space.recomputes) * len(space.swaps) * len(space.optimizer_swaps)
        pps = np.array(space.pps)
        plans_each = np.array([len(space.pipelines(pp)) * self.policies_each for pp in space.pps])
        counts = np.broadcast_to(plans_each * len(space.zeros), (len(space.shardings["tp"]), len(pps)))
        self.considered = int(counts.sum())
        view = PlanView(self.scenario, pp=pps, **{key: column[:, None] for key, column in space.shardings.items()})
        valid = passing((rule for rule in space.rules if decided_by(rule, "pp")), view, counts, rejected)
        self.bound_s: Floats = np.zeros(0)
        """[cell] infinite if its parameters alone do not fit."""
        if valid.any():
            used = valid.any(axis=1)
            self.shardings = {key: column[used] for key, column in space.shardings.items()}
            row, which_pp = np.nonzero(valid[used])
            micro_batches = view.micro_batches[valid]
            order = np.argsort(micro_batches * len(pps) + which_pp, kind="stable")
            self.row, self.pp, self.micro_batches = row[order], pps[which_pp[order]], micro_batches[order]
            self._price()
            too_big = self._bound()
            rejected[OUT_OF_MEMORY] += int(too_big.sum(axis=0) @ plans_each[which_pp[order]])

    def _price(self) -> None:
        scenario, space, row, pp = self.scenario, self.space, self.row, self.pp
        self.shard = shard = shard_for(scenario, self.shardings)
        self.blocks = price_blocks(scenario, shard, space.operator_overlap)
        self.transient_load_share = transient_load_share(shard)
        self.fastest = self._priced(slice(None), *space.fastest_policy)
        # Parameters and their groups follow from few keys, so price each combination of those once.
        moved = np.where(shard.placement == "dynamic", 1 + shard.load.moved_share, 0)
        code = classes(shard.tp, shard.cp > 1, shard.ep, shard.etp, moved)[row] * (pp.max() + 1) + pp
        example = np.full(code.max() + 1, -1)
        example[code] = np.arange(len(code))
        self._kind, example = (np.cumsum(example >= 0) - 1)[code], example[example >= 0]
        replicas = ModelStates(scenario, shard, self.blocks, row[example], pp[example])
        self._limit_bytes = replicas.limit_bytes
        states = [replicas.costs(zero, swapped) for swapped in space.optimizer_swaps for zero in space.zeros]
        self._states = np.array([[getattr(state, f.name) for state in states] for f in fields(StateCosts)])
        self._states = self._states.swapaxes(1, 2).reshape(len(self._states), len(self.blocks), -1)
        """[field, block, optimizer swap x ZeRO stage x kind]"""

    def _bound(self) -> NDArray[np.bool_]:
        """Sets `bound_s`, and gives [ZeRO stage, split] where the average rank's parameters do not fit."""
        counts = block_counts(self.scenario.model)
        passes = np.array(list(counts.values()), dtype=float)
        held = np.array(list(block_copies(self.scenario.model).values()), dtype=float)
        state = StateCosts(*self._states)

        def by_config(values: Floats, optimizer_swap: int = 0) -> Floats:
            by_state = values.reshape(-1, len(self.space.zeros), len(self._limit_bytes))
            return np.asarray(by_state[optimizer_swap].take(self._kind, axis=1))

        # The average rank cannot beat its own work, and traffic that overlaps still costs its contention.
        work_s = (passes @ self.fastest.time_s[FWD_BWD_OVERLAP, :, 0, 0])[self.row]
        traffic_s = by_config(passes @ (state.forward_traffic_s + state.backward_traffic_s))
        once_s = by_config(held @ (state.update_s + state.placement_s))
        bound_s = self.micro_batches * beside_s(work_s, traffic_s, self.contention) + once_s
        bound_s *= straggler_factor(self.scenario) / self.pp
        limit_bytes = self._limit_bytes[self._kind] + by_config(state.unfragmented_bytes.sum(axis=0), -1)
        too_big = by_config(held @ state.static_bytes, -1) > limit_bytes * self.pp
        self.bound_s = np.where(too_big, np.inf, bound_s).T.ravel()
        return np.asarray(too_big)

    def split_of(self, configs: Any) -> Any:
        return configs // len(self.space.zeros)

    def row_of(self, configs: Any) -> Any:
        return self.row[self.split_of(configs)]

    def zero_of(self, configs: Any) -> Any:
        return np.take(self.space.zeros, configs % len(self.space.zeros))

    def groups(self) -> Iterator[tuple[int, int, Indices]]:
        """(pp, micro-batches, cells)"""
        if len(self.bound_s):
            starts = np.flatnonzero(np.diff(self.pp) | np.diff(self.micro_batches)) + 1
            for start, stop in pairwise([0, *starts.tolist(), len(self.pp)]):
                configs = np.arange(start * len(self.space.zeros), stop * len(self.space.zeros))
                yield int(self.pp[start]), int(self.micro_batches[start]), configs

    @cached_property
    def _send_s(self) -> Floats:
        """[split] It depends on nothing but the pp and the size."""
        sizes, size = np.unique(self.shard.boundary_bytes, return_inverse=True)
        pps = np.array(self.space.pps)
        send_s = send_time_s(self.scenario, *np.meshgrid(pps, sizes, indexing="ij"))
        return np.asarray(send_s[pps.searchsorted(self.pp), size[self.row]])

    def _priced(self, rows: Any, recomputes: Sequence[Options], swaps: Sequence[Options]) -> PolicyCosts:
        return stack_blocks([policy_costs(block.take(rows), self.scenario, recomputes, swaps) for block in self.blocks])

    def policies(self, rows: Indices) -> PolicyCosts:
        """Where a policy covers only some layers, an empty one at the end serves the others."""
        plain = [()] * self.space.per_layer_policy
        return self._priced(rows, [*self.space.recomputes, *plain], [*self.space.swaps, *plain])

    @cached_property
    def smallest(self) -> PolicyCosts:
        """For every row, memory below that of any policy."""
        least = self._priced(slice(None), self.space.recomputes[-1:], self.space.swaps[-1:])
        return replace(least, working_bytes=self.fastest.working_bytes, restored_bytes=0 * least.restored_bytes)

    def _state(self, configs: Indices, optimizer_swap: Any) -> StateCosts:
        splits, zero = np.divmod(configs, len(self.space.zeros))
        state = optimizer_swap * len(self.space.zeros) + zero
        return StateCosts(*self._states.take(state * len(self._limit_bytes) + self._kind[splits], axis=-1))

    def fastest_terms_s(self, configs: Indices) -> Floats:
        """[term, cell] below those of any policy."""
        state, splits = self._state(configs, 0), self.split_of(configs)
        time_s = self.fastest.time_s[:, :, 0, 0].take(self.row[splits], axis=-1)
        time_s = with_zero_traffic_s(time_s, state.forward_traffic_s, state.backward_traffic_s, self.contention)
        update_s = state.update_s + state.placement_s
        return stack_terms(time_s, update_s, state.gather_s, state.reduce_s, self._send_s[splits])

    def costs(
        self,
        configs: Indices,
        optimizer_swap: Any,
        policies: PolicyCosts,
        picks: Sequence[tuple[Any, Any, Any]],
        overlap: Options,
    ) -> Costs:
        """`picks` has, for each variant, each cell's (recompute, swap, sharding) index into `policies`."""
        state, splits = self._state(configs, optimizer_swap), self.split_of(configs)
        variants = [
            combine(
                policies,
                pick,
                state,
                transient_load_share=self.transient_load_share[self.row[splits]],
                send_s=self._send_s[splits],
                limit_bytes=self._limit_bytes[self._kind[splits]],
                dp_overlap="dp" in overlap,
                contention=self.contention,
            )
            for pick in picks
        ]
        return join_variants(variants) if len(variants) > 1 else variants[0]
