"""The plan search: list a stated space of plans, prune it with lower bounds, and refine the best few.

docs/planner.md explains the method. Read the modules in this order:

- `search`: the public functions. `outcome`: the one best plan or why there is none, for the other commands. `batch`:
  many of those at once. `any_framework` and `checked`: the plans that the best one is compared with.
- `ranking`: runs the two stages below. `frameworks` says whose rules they keep to, and `admission` has the last word
  on the plans that they choose.
- `space`: the values searched for each plan key. `rule_checks`: applies the plan rules to many plans at once.
- `branch_and_bound`: the first stage, which is exact. It takes costs from `parallel_configs` and `policy_table`, bounds
  from `pipeline_bounds` and `bound_weights`, and its exact checks from `policy_filter`.
- `refine`: the second stage, a local search. It takes its moves from `policy_options`, `layer_counts` and
  `layer_moves`.

A plan is put together from these parts, whose names are also those of array axes:

- `sharding`: the keys that set the shapes of a layer's operators: tp, cp, ulysses, ep, etp, micro_batch,
  sequence_parallel, dispatcher and placement.
- `mesh`: a sharding together with a pp. Those two decide dp, and so the number of micro-batches.
- `config`, a parallel config: a mesh together with a ZeRO stage.
- `pipeline`: pp, schedule, vpp and overlap. An `instance` is a pipeline with a number of micro-batches.
- `policy`, a memory policy: what is recomputed, which activations are swapped, and whether the optimizer is.

A plan's `terms` are all the times that its step time depends on: for each kind of block, the passes, the optimizer's
update, the weight gather and the gradient reduction, and last the send between stages (`step.costs.stack_terms`).
Every bound is a weighted sum of terms, so one matrix product bounds thousands of plans.
"""
