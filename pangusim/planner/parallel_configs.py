"""Every valid parallel config of a space, with its costs and a lower bound that needs no schedule."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from pangusim.arrays import Bools, Floats, Indices
from pangusim.cost.axes import FWD_BWD_OVERLAP
from pangusim.cost.blocks import block_copies, block_counts
from pangusim.cost.columns import group_numbers
from pangusim.cost.memory_policies import Options, PolicyCosts, beside_s, policy_costs
from pangusim.cost.model_states import ModelStates, StateCosts, send_time_s
from pangusim.cost.pricing import price_blocks
from pangusim.cost.shard import SHARDING_KEYS, shard_for
from pangusim.planner.rule_checks import keys_read, passes_rules
from pangusim.planner.space import BlockTraits, PlanSpace
from pangusim.spec.plan import overlaps_inside_layer
from pangusim.spec.rules import PlanView
from pangusim.step.costs import (
    Costs,
    PolicyPick,
    assemble_costs,
    join_variants,
    stack_blocks,
    stack_terms,
    transient_load_share,
    with_zero_copies_s,
    with_zero_traffic_s,
)
from pangusim.step.timer import straggler_factor

OUT_OF_MEMORY = "out of device memory"
MESH_KEYS = frozenset({*SHARDING_KEYS, "pp"})
FASTEST, SMALLEST = 0, -1
"""The ends of a `PlanSpace`'s recomputes, swaps and optimizer swaps: the one that takes least time, or least memory."""


class ParallelConfigs:
    """The parallel configs that break no rule, priced together.

    A config is a mesh with a ZeRO stage, and is known by its number: mesh x ZeRO stages + index of the ZeRO stage.
    Meshes are sorted by their number of micro-batches and then by pp. The plans of meshes that break a rule, and of
    configs whose model states alone do not fit, are counted in `rejected`.
    """

    def __init__(self, space: PlanSpace, rejected: Counter[str]) -> None:
        self.space, self._scenario = space, space.scenario
        self._contention = space.scenario.hardware.stack.contention
        self._zero_count = len(space.zeros)
        self.policies_per_config = len(space.recomputes) * len(space.swaps) * len(space.optimizer_swaps)
        self.work_bound_s: Floats = np.zeros(0)
        """[config] The work bound. It is infinite for a config whose model states alone do not fit."""

        pps = np.array(space.pps)
        plans_per_config = np.array([len(space.pipelines(pp)) for pp in space.pps]) * self.policies_per_config  # [pp]
        plans_per_mesh = np.broadcast_to(plans_per_config * self._zero_count, (len(space.shardings["tp"]), len(pps)))
        self.considered = int(plans_per_mesh.sum())
        """How many plans the space has, valid or not."""

        view = PlanView(space.scenario, pp=pps, **{key: column[:, None] for key, column in space.shardings.items()})
        rules = (rule for rule in space.rules if keys_read(rule) <= MESH_KEYS)
        valid = passes_rules(rules, view, plans_per_mesh, rejected)  # [sharding, pp]
        if not valid.any():
            return
        used = valid.any(axis=1)
        self.shardings = {key: column[used] for key, column in space.shardings.items()}
        """[sharding] The values of each sharding key, for the shardings that are valid with some pp."""
        sharding, pp_index = np.nonzero(valid[used])
        micro_batches = view.micro_batches[valid]
        order = np.lexsort((pp_index, micro_batches))
        self._mesh_sharding: Indices = sharding[order]
        self._mesh_pp: Indices = pps[pp_index[order]]
        self._mesh_micro_batches: Indices = micro_batches[order]

        self._price_blocks()
        self._price_model_states()
        too_large = self._states_too_large()
        rejected[OUT_OF_MEMORY] += int(too_large.sum(axis=0) @ plans_per_config[pp_index[order]])
        self.work_bound_s = np.where(too_large, np.inf, self._work_bound_s()).T.ravel()

    def sharding_of(self, configs: int | Indices) -> Indices:
        """[config] The index of each config's sharding in `shardings`."""
        return np.asarray(self._mesh_sharding[configs // self._zero_count])

    def zero_of(self, configs: int | Indices) -> Indices:
        """[config] The ZeRO stage of each config."""
        return np.asarray(np.take(self.space.zeros, configs % self._zero_count))

    def by_pp_and_micro_batches(self) -> Iterator[tuple[int, int, Indices]]:
        """Yield each pp and number of micro-batches that occur together, with the configs that have them."""
        if not len(self.work_bound_s):
            return
        starts = np.flatnonzero(np.diff(self._mesh_pp) | np.diff(self._mesh_micro_batches)) + 1
        for start, stop in pairwise([0, *starts.tolist(), len(self._mesh_pp)]):
            configs = np.arange(start * self._zero_count, stop * self._zero_count)
            yield int(self._mesh_pp[start]), int(self._mesh_micro_batches[start]), configs

    def fastest_terms_s(self, configs: Indices, moe_overlap: bool) -> Floats:
        """[term, config] The terms under the fastest memory policy. No other policy makes any term smaller."""
        meshes, zero_index = np.divmod(configs, self._zero_count)
        states = self._fastest_states_s.take(zero_index * len(self._limit_bytes) + self._mesh_state_group[meshes], -1)
        update_s, gather_s, reduce_s, forward_traffic_s, backward_traffic_s, unpack_s, pack_s = states
        time_s = self._fastest_time_s[moe_overlap].take(self._mesh_sharding[meshes], axis=-1)
        time_s = with_zero_copies_s(time_s, unpack_s, pack_s)
        time_s = with_zero_traffic_s(time_s, forward_traffic_s, backward_traffic_s, self._contention)
        return stack_terms(time_s, update_s, gather_s, reduce_s, self._send_s[meshes])

    def price_policies(
        self, recomputes: Sequence[Options], swaps: Sequence[Options], shardings: Indices | None = None
    ) -> PolicyCosts:
        """Price every combination of these recomputes and swaps for some shardings, or by default for all."""
        blocks = self._blocks if shardings is None else [block.take(shardings) for block in self._blocks]
        moe_overlap = overlaps_inside_layer(self.space.given.get("overlap", ["moe"]))
        costs = stack_blocks(
            [
                policy_costs(block, self._scenario, recomputes, swaps, moe_overlap=moe_overlap, zeros=self.space.zeros)
                for block in blocks
            ]
        )
        ep = self.shardings["ep"] if shardings is None else self.shardings["ep"][shardings]
        return replace(costs, moe_saving_s=costs.moe_saving_s * (ep > 1))  # as `Plan.effective_overlap` has it

    def least_memory_costs(self, configs: Indices, traits: BlockTraits) -> Costs:
        """The costs of these configs under one made-up policy that needs no more memory than any real one.

        The plan axis is optimizer swap x config.
        """
        swaps = len(self.space.optimizer_swaps)
        optimizer_swap, configs = np.arange(swaps).repeat(len(configs)), np.tile(configs, swaps)
        picks = [(SMALLEST, SMALLEST, self.sharding_of(configs))]
        return self.costs(configs, optimizer_swap, self._least_memory, picks, traits)

    @cached_property
    def _least_memory(self) -> PolicyCosts:
        """It saves as little as the heaviest recomputation and swap do, but needs no room to restore anything."""
        heaviest = (*self.space.recomputes[SMALLEST], *self._scenario.plan.recompute_rest)
        least = self.price_policies([heaviest], [self.space.swaps[SMALLEST]])
        nothing = np.zeros_like(least.restored_bytes)
        return replace(least, working_bytes=self._fastest.working_bytes, restored_bytes=nothing)

    def costs(
        self,
        configs: Indices,
        optimizer_swap: int | Indices,
        policies: PolicyCosts,
        picks: Sequence[PolicyPick],
        traits: BlockTraits,
    ) -> Costs:
        """The full costs of some plans, each given by its config, its optimizer-swap index and a pick from `policies`.

        `picks` has one entry or, if the policy covers only some layers, one for each policy variant.
        """
        state, meshes = self._state_costs(configs, optimizer_swap), configs // self._zero_count
        variants = [
            assemble_costs(
                policies,
                pick,
                state,
                transient_load_share=self._transient_load_share[self._mesh_sharding[meshes]],
                send_s=self._send_s[meshes],
                limit_bytes=self._limit_bytes[self._mesh_state_group[meshes]],
                contention=self._contention,
                **traits._asdict(),
            )
            for pick in picks
        ]
        return self.space.with_margin(join_variants(variants) if len(variants) > 1 else variants[0])

    def _price_blocks(self) -> None:
        """Price each block's operators for every sharding."""
        self._shard = shard_for(self._scenario, self.shardings)
        self._blocks = price_blocks(self._scenario, self._shard, self.space.operator_overlap)
        self._transient_load_share = transient_load_share(self._shard)
        recompute, swap = self.space.fastest_policy
        self._fastest = self.price_policies([recompute], [swap])
        time_s = self._fastest.time_s[..., FASTEST, FASTEST, :]
        self._fastest_time_s = {False: time_s, True: time_s - self._fastest.moe_saving_s[..., FASTEST, FASTEST, :]}
        """[pass kind, block, sharding] without MoE overlap and with it."""

    def _price_model_states(self) -> None:
        """Price the weights, gradients and optimizer states for every optimizer swap and ZeRO stage.

        These depend on few keys, so the meshes that agree in those form a state group, which is priced once.
        """
        shard = self._shard
        moved_experts = np.where(shard.placement == "dynamic", 1 + shard.load.moved_share, 0)
        sharding_group = group_numbers(shard.tp, shard.cp > 1, shard.ep, shard.etp, moved_experts)
        self._mesh_state_group = group_numbers(self._mesh_pp, sharding_group[self._mesh_sharding])
        example_mesh = np.empty(self._mesh_state_group.max() + 1, dtype=int)  # [state group]
        example_mesh[self._mesh_state_group] = np.arange(len(self._mesh_pp))
        states = ModelStates(
            self._scenario, shard, self._blocks, self._mesh_sharding[example_mesh], self._mesh_pp[example_mesh]
        )
        self._limit_bytes = states.limit_bytes
        """[state group]"""
        self._model_states = states
        self._states: dict[tuple[int, int], StateCosts] = {}
        """The costs under each optimizer-swap index and ZeRO index that has been needed, as [block, state group]."""
        self._stacked: dict[int, Floats] = {}
        fastest = [self._states_under(FASTEST, index) for index in range(self._zero_count)]
        self._fastest_states_s = np.concatenate(
            [
                [
                    s.update_s + s.placement_s + s.tied_s,
                    s.gather_s,
                    s.reduce_s,
                    s.forward_traffic_s,
                    s.backward_traffic_s,
                    s.unpack_s,
                    s.pack_s,
                ]
                for s in fastest
            ],
            axis=-1,
        )
        """[time, block, ZeRO stage x state group] Only what `fastest_terms_s` reads, which it does for many configs."""

    def _states_under(self, optimizer_swap: int, zero_index: int) -> StateCosts:
        if (key := (optimizer_swap, zero_index)) not in self._states:
            zero, swapped = self.space.zeros[zero_index], self.space.optimizer_swaps[optimizer_swap]
            self._states[key] = self._model_states.costs(zero, swapped, mirrored=self.space.has_bidirectional_schedule)
        return self._states[key]

    def _state_costs(self, configs: Indices, optimizer_swap: int | Indices) -> StateCosts:
        """The model states' costs for some configs. Each field is [block, config]."""
        meshes, zero_index = np.divmod(configs, self._zero_count)
        group_count, setting = len(self._limit_bytes), optimizer_swap * self._zero_count + zero_index
        distinct, position = np.unique(setting * group_count + self._mesh_state_group[meshes], return_inverse=True)
        settings, groups = np.divmod(distinct, group_count)
        parts = [
            self._stacked_states(each).take(groups[settings == each], -1) for each in dict.fromkeys(settings.tolist())
        ]
        return StateCosts(*np.concatenate(parts, axis=-1).take(position, axis=-1))

    def _stacked_states(self, setting: int) -> Floats:
        """[field of StateCosts, block, state group] for one optimizer swap x ZeRO stage, which is quick to index."""
        if setting not in self._stacked:
            self._stacked[setting] = np.array(
                list(vars(self._states_under(*divmod(setting, self._zero_count))).values())
            )
        return self._stacked[setting]

    def _by_config(self, figure: Callable[[StateCosts], Floats]) -> Floats:
        """[ZeRO stage, mesh] A `figure` [state group] of the model states, under the fastest optimizer swap."""
        by_group = [figure(self._states_under(FASTEST, index)) for index in range(self._zero_count)]
        return np.asarray(np.take(by_group, self._mesh_state_group, axis=-1))

    def _work_bound_s(self) -> Floats:
        """[ZeRO stage, mesh] The whole model's work for one step, shared evenly among the pipeline's ranks.

        The busiest rank does at least that much. The bound assumes the fastest policy and all possible overlap, under
        which ZeRO's traffic still costs its contention.
        """
        runs = np.array(list(block_counts(self._scenario.model).values()), dtype=float)  # [block]
        compute_s = (runs @ self._fastest_time_s[True][FWD_BWD_OVERLAP])[self._mesh_sharding]
        compute_s = compute_s + self._by_config(lambda state: runs @ (2 * state.unpack_s + state.pack_s))
        traffic_s = self._by_config(lambda state: runs @ (state.forward_traffic_s + state.backward_traffic_s))
        update_s = self._by_config(lambda state: self._block_copies @ (state.update_s + state.placement_s))
        total_s = self._mesh_micro_batches * beside_s(compute_s, traffic_s, self._contention) + update_s
        return np.asarray(total_s * (straggler_factor(self._scenario) / self._mesh_pp))

    def _states_too_large(self) -> Bools:
        """[ZeRO stage, mesh] Whether the average rank's model states exceed its memory, under every swap."""
        may_swap = len(self.space.optimizer_swaps) > 1
        limit_bytes = self._by_config(lambda state: self._limit_bytes + state.unfragmented_bytes.sum(axis=0))
        all_ranks_bytes = self._by_config(
            lambda state: (
                self._block_copies @ (state.weight_bytes + state.gradient_bytes if may_swap else state.static_bytes)
            )
        )
        return np.asarray(all_ranks_bytes > limit_bytes * self.space.memory_share * self._mesh_pp)

    @cached_property
    def _block_copies(self) -> Floats:
        """[block] How many copies of each block's parameters the model has."""
        return np.array(list(block_copies(self._scenario.model).values()), dtype=float)

    @cached_property
    def _send_s(self) -> Floats:
        """[mesh] The time of one send between stages. Each combination of pp and message size is priced once."""
        sizes_bytes, size_index = np.unique(self._shard.boundary_bytes, return_inverse=True)
        pps = np.array(self.space.pps)
        send_s = send_time_s(self._scenario, *np.meshgrid(pps, sizes_bytes, indexing="ij"))  # [pp, size]
        return np.asarray(send_s[pps.searchsorted(self._mesh_pp), size_index[self._mesh_sharding]])
