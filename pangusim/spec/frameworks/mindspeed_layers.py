"""How MindSpeed-LLM finds out which kind each layer is, and which layouts it can therefore build.

It tells a layer's kind from its position, and works that position out as if all stages were of one size. So an uneven
layout is built by padding every stage to that size with no-op layers. A layout string, under which the positions are
wrong unless the stages are even, is used only where forward-backward overlap forbids those no-op layers.
"""

from collections.abc import Iterator, Sequence
from math import lcm
from typing import NamedTuple

from pangusim.errors import Problem
from pangusim.spec.layout import parse_layout
from pangusim.spec.model import Model
from pangusim.spec.plan import Plan


class Positions(NamedTuple):
    """Where MindSpeed-LLM takes a model's layers to be."""

    of_layers: list[int]
    """The position of each of the model's layers."""
    total: int
    """The value of `--num-layers`, which counts no-op layers too."""
    padded: bool
    """Whether the stages are padded with no-op layers. Otherwise a layout string gives their sizes."""


def leading_dense_layers(model: Model) -> int:
    """The dense layers before the first MoE layer, or 0 if the model has no experts."""
    kinds = [layer.feed_forward for layer in model.layers]
    return kinds.index("moe") if model.is_moe else 0


def _period(marks: Sequence[bool], first: int, offset: int) -> int | None:
    """The n for which, from `first` on, just the layers whose index plus `offset` is a multiple of n are marked."""
    indices = range(first, len(marks))
    marked = [index + offset for index in indices if marks[index]]
    period = marked[1] - marked[0] if len(marked) > 1 else max(marked, default=0) or len(marks) + 1
    options = (1, period)
    return next((n for n in options if all(marks[index] == ((index + offset) % n == 0) for index in indices)), None)


def moe_period(model: Model) -> int | None:
    """The value of `--moe-layer-freq`, or None if no number gives the model's MoE layers."""
    return _period([layer.feed_forward == "moe" for layer in model.layers], leading_dense_layers(model), 0)


def full_attention_period(model: Model) -> int | None:
    """The n for which every nth layer has full attention, or None if the layers have no such pattern."""
    return _period([layer.mixer == "full" for layer in model.layers], 0, 1)


def _counts(plan: Plan) -> list[int]:
    return [stage.count("t") for stage in parse_layout(plan.layout or "")]


def _padded(counts: Sequence[int], width: int) -> Positions:
    of_layers = [stage * width + index for stage, count in enumerate(counts) for index in range(count)]
    return Positions(of_layers, width * len(counts), padded=True)


def first_moe_position(model: Model, positions: Positions) -> int:
    """The value of `--first-k-dense-replace`: the position after the last of the leading dense layers."""
    dense = leading_dense_layers(model)
    return positions.of_layers[dense - 1] + 1 if dense else 0


def _overlaps_interleaved(plan: Plan) -> bool:
    return "ep" in plan.overlap and plan.vpp > 1 and plan.schedule == "1f1b"


def layer_positions(plan: Plan, model: Model) -> Positions:
    """The positions under the way of building `plan.layout` that a script takes."""
    counts, layers = _counts(plan), model.num_hidden_layers
    width = max(counts)
    if not _overlaps_interleaved(plan):
        positions = _padded(counts, width)
        # The dense layers must be fewer than a rank's layers, and one more no-op layer a stage can make them so.
        if plan.pp > 1 and first_moe_position(model, positions) == positions.total // plan.pp:
            return _padded(counts, width + 1)
        return positions
    if set(counts[:-1]) == {width}:  # No-op layers may be in the last chunk alone.
        return _padded(counts, width)
    starts = [
        chunk * (layers // plan.vpp) + rank * (layers // plan.pp // plan.vpp)
        for chunk in range(plan.vpp)
        for rank in range(plan.pp)
    ]
    of_layers = [start + index for start, count in zip(starts, counts, strict=True) for index in range(count)]
    return Positions(of_layers, layers, padded=False)


def _keeps_kinds(model: Model, positions: Positions) -> bool:
    """Whether every layer has, at its position, the kind that it has in the model."""
    moe = moe_period(model) if model.is_moe else None
    attention = full_attention_period(model) if "full" in model.attention_types else None
    period = lcm(moe or 1, attention or 1)
    dense, first_moe = leading_dense_layers(model), first_moe_position(model, positions)
    return all(
        (position - index) % period == 0 and (position < first_moe) == (index < dense)
        for index, position in enumerate(positions.of_layers)
    )


def layout_problems(plan: Plan, model: Model) -> Iterator[Problem]:
    """Why MindSpeed-LLM cannot build the model with `plan.layout`."""
    positions, key = layer_positions(plan, model), "plan.layout"
    fill = "give every stage but the last the same number of layers"
    if not positions.padded and 0 in _counts(plan):
        yield Problem("MindSpeed's interleaved ep overlap needs a layer in every stage", fill, key)
    elif plan.pp > 1 and first_moe_position(model, positions) >= max(positions.total // plan.pp, 1):
        remedy = "put the dense layers in the first stage, or use a smaller plan.pp"
        yield Problem("MindSpeed needs the leading dense layers to be fewer than a rank's layers", remedy, key)
    elif not _keeps_kinds(model, positions):
        yield Problem("MindSpeed would build other kinds of layer under this uneven layout", fill, key)
    elif not positions.padded and plan.pp == 2 and "pp" not in plan.overlap:
        yield Problem("MindSpeed interleaves two ranks with an uneven layout only under pp overlap", fill, key)


def _spelt(counts: Sequence[int], model: Model) -> tuple[str, ...]:
    stages = ["t" * count for count in counts]
    stages[0] = "E" + stages[0]
    stages[-1] += "m" * model.num_nextn_predict_layers + "L"
    return tuple(stages)


def layouts_to_try(plan: Plan, model: Model) -> Iterator[tuple[str, ...]]:
    """The plan's own layout and two near it, of those that no-op layers can pad. Any recomputation works with these."""
    counts, layers = _counts(plan), model.num_hidden_layers
    stages, chunks, dense = len(counts), len(counts) // plan.pp, leading_dense_layers(model)
    width = -(-layers // stages)
    options = [counts]
    if (later := stages - chunks) > 0:
        head = [max(-(-dense // chunks), count) for count in counts[:chunks]]
        each, extra = divmod(max(layers - sum(head), 0), later)
        options.append(head + [each + (stage < extra) for stage in range(later)])
    options.append([min(width, max(layers - stage * width, 0)) for stage in range(stages)])
    for option in options:
        if sum(option) == layers and (not _overlaps_interleaved(plan) or set(option[:-1]) == {max(option)}):
            yield _spelt(option, model)
