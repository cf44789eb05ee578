"""One training step: the costs of blocks, assigned to pipeline stages and timed along a schedule.

`simulation.Simulation` holds the intermediate arrays and is private to this package. Other packages use:

- `estimate`: the whole `Estimate` of a plan, or its step time alone.
- `timeline` and `tracks`: what each pipeline rank does when, for charts and traces.
- `costs`, `stage_assignment`, `timer` and `memory`: the arithmetic, which the planner applies to many plans at once.

Docstrings give an array's shape by the names of its axes:

- `block`: a distinct kind of layer, or the embedding, the head or the MTP projection.
- `variant`: whether a layer is recomputed and whether it is swapped, as in `costs.POLICY_VARIANTS`.
- `pass_kind`: the forward, the input gradient, the weight gradient, or all three under EP overlap.
- `rank`: a pipeline rank. `chunk`: one of a rank's model chunks. `chunk_id`: rank x chunks + chunk.
- `action`: one entry in a rank's schedule. `action_type`: the actions that differ only in their micro-batch.
- `term`: one of the block times that a step's time depends on, in the order of `costs.stack_terms`.
- `candidate`: a point in the schedule at which a rank's memory may peak. `category`: a use of memory.
"""

COST_MODEL_VERSION = 2
"""Raise it when a change to the code moves estimates, so that stored searches are not mixed with new ones."""
