"""The pipeline schedules, each written as the order in which one rank runs its chunks.

Micro-batches are not numbered here: each kind of action on a chunk takes them in turn. To add a schedule, write its
order and give it an entry in SCHEDULES.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

NO_CHUNK = -1


class Action(NamedTuple):
    """One step in a rank's order: a forward, a backward, or both overlapped."""

    forward: int = NO_CHUNK
    """The chunk of this rank whose forward it runs."""
    backward: int = NO_CHUNK
    """The chunk of this rank whose backward it runs."""
    part: str = ""
    """The part of the backward that it runs: I is the input gradient, W the weight gradient, and B both."""


@dataclass(frozen=True)
class Pipeline:
    """Everything that decides the order of actions on every rank."""

    schedule: str
    pp: int
    micro_batches: int
    vpp: int = 1
    ep_overlap: bool = False
    """In 1F1B's steady phase, run each forward together with a backward. The DualPipe orders always do."""
    split_cool_down: bool = True
    """In DualPipe's cool-down, defer weight gradients to shorten the bubble. Otherwise run whole backwards."""


def _f(chunk: int) -> Action:
    return Action(chunk)


def _b(chunk: int, part: str = "B") -> Action:
    return Action(NO_CHUNK, chunk, part)


# A letter for the pass and a digit for the chunk, as in the zero-bubble papers.
F0, F1, B0, B1 = _f(0), _f(1), _b(0), _b(1)
I0, I1, W0, W1 = _b(0, "I"), _b(1, "I"), _b(0, "W"), _b(1, "W")
OLDEST_W = _b(NO_CHUNK, "W")


def _gpipe(pipe: Pipeline, rank: int) -> list[Action]:
    return [F0] * pipe.micro_batches + [B0] * pipe.micro_batches


def _group_size(pp: int, micro_batches: int) -> int:
    """How many micro-batches run in a row on one chunk of an interleaved schedule.

    It is pp, or else the next size that leaves a last group of at least pp, as Megatron requires.
    """
    return next(n for n in range(pp, max(pp, micro_batches) + 1) if not 0 < micro_batches % n < pp)


def _one_f_one_b(pipe: Pipeline, rank: int) -> list[Action]:
    """Megatron's 1F1B, which is interleaved if a rank has several chunks."""
    p, m, v = pipe.pp, pipe.micro_batches, pipe.vpp
    if v == 1 and not pipe.ep_overlap:
        warm_up = min(m, p - rank - 1)
        return [F0] * warm_up + [F0, B0] * (m - warm_up) + [B0] * warm_up

    group = _group_size(p, m)
    groups, rest = divmod(m, group)
    one_group = [c for c in range(v) for _ in range(group)]
    chunks = one_group * groups + [c for c in range(v) for _ in range(rest)]
    # Without one more forward, the last rank would overlap a micro-batch with its own backward.
    warm_up = min(m * v, 2 * (p - rank - 1) + (v - 1) * group + pipe.ep_overlap)
    forward, backward = [_f(c) for c in range(v)], [_b(v - 1 - c) for c in range(v)]

    def steady(start: int, stop: int) -> list[Action]:
        steps = zip(chunks[warm_up + start : warm_up + stop], chunks[start:stop], strict=True)
        if pipe.ep_overlap:
            return [Action(f, v - 1 - b, "B") for f, b in steps]
        return [action for f, b in steps for action in (forward[f], backward[b])]

    period = len(one_group)  # the steady phase repeats until its forwards reach a short last group
    repeats = max(groups * period - warm_up, 0) // period
    return (
        [forward[c] for c in chunks[:warm_up]]
        + steady(0, period if repeats else 0) * repeats
        + steady(repeats * period, m * v - warm_up)
        + [backward[c] for c in chunks[m * v - warm_up :]]
    )


def _zb_h1(pipe: Pipeline, rank: int) -> list[Action]:
    """1F1B in which rank r defers r weight gradients, to fill the cool-down."""
    if rank == 0:
        return _one_f_one_b(pipe, rank)
    m = pipe.micro_batches
    warm_up = min(m, pipe.pp - rank - 1)
    order = [F0] * warm_up
    order += [F0, I0] * min(rank, m - warm_up) + [F0, B0] * (m - warm_up - rank - 1)
    if rank < m - warm_up:
        order += [F0, I0, W0]
    for step in range(m - warm_up, m):
        order += [I0, W0] if step >= rank else [I0]
    return order + [W0] * (order.count(I0) - order.count(W0))


def _zb_v(pipe: Pipeline, rank: int) -> list[Action]:
    """The zero-bubble V schedule, in which a micro-batch goes down the ranks and back up."""
    p, m = pipe.pp, pipe.micro_batches
    order = (
        [F0] * (2 * (p - rank) - 1)
        + [F1, F0] * rank
        + [F1, I1, W1] * (p - rank)
        + [F0, I0, W0, F1, I1, W1] * (max(m, 2 * p - 1) - p)
        + [I0, I1] * rank
        + [I0, W0] * (p - rank)
        + [W1] * m
        + [W0] * m
    )
    left = dict.fromkeys(order, m)
    kept = []
    for action in order:  # the phases are written for a long step: drop what is past the last micro-batch
        if left[action]:
            left[action] -= 1
            kept.append(action)
    return kept


def _dualpipe_phases(ranks: int, micro_batches: int, rank: int, split_cool_down: bool) -> list[Action]:
    """DeepSeek's eight phases, for `ranks` ranks that each hold a near chunk 0 and a far chunk 1."""
    inner, outer = ranks - rank - 1, rank + 1
    f0_b1, f1_b0 = Action(0, 1, "B"), Action(1, 0, "B")
    steady = [f0_b1, f1_b0] * (micro_batches - 2 * ranks + outer)
    if inner == 0:
        steady[:1] = [F0, B1]
    order = [F0] * (2 * inner) + [F0, F1] * outer + [I1, OLDEST_W, F1] * inner + steady + [B1, f1_b0] * inner
    if split_cool_down:
        order += ([B1, B0] * outer)[:outer] + ([I1, I0] * outer)[outer:] + [OLDEST_W, I0] * inner + [OLDEST_W] * outer
    else:
        order += [B1, B0] * outer + [B0] * inner
    waiting: deque[int] = deque()
    for index, action in enumerate(order):
        if action.part == "I":
            waiting.append(action.backward)
        elif action is OLDEST_W:
            order[index] = _b(waiting.popleft(), "W")
    return order


def _dualpipe_v(pipe: Pipeline, rank: int) -> list[Action]:
    return _dualpipe_phases(pipe.pp, pipe.micro_batches, rank, pipe.split_cool_down)


def _dualpipe(pipe: Pipeline, rank: int) -> list[Action]:
    return _dualpipe_phases(pipe.pp // 2, pipe.micro_batches // 2, min(rank, pipe.pp - 1 - rank), pipe.split_cool_down)


Direction = list[tuple[int, int]]
"""The (rank, chunk) of each stage, in the order that a micro-batch visits them."""


def _round_robin(pp: int, vpp: int) -> list[Direction]:
    return [[(rank, chunk) for chunk in range(vpp) for rank in range(pp)]]


def _v_shape(pp: int, vpp: int) -> list[Direction]:
    return [[(rank, 0) for rank in range(pp)] + [(rank, 1) for rank in reversed(range(pp))]]


def _both_ends(pp: int, vpp: int) -> list[Direction]:
    down = [(rank, int(rank >= pp // 2)) for rank in range(pp)]
    return [down, [(pp - 1 - rank, chunk) for rank, chunk in down]]


@dataclass(frozen=True)
class Schedule:
    """A pipeline schedule and its traits. Arguments typed `Any` are whole numbers, or NumPy columns of them."""

    order: Callable[[Pipeline, int], list[Action]]
    """Gives the actions of one rank, in order."""
    directions: Callable[[int, int], list[Direction]]
    """From pp and vpp, gives the path of a micro-batch through the ranks; two paths if it is `bidirectional`."""
    takes_vpp: bool = False
    """`plan.vpp` sets the number of chunks on a rank, as in Megatron's interleaved schedule."""
    chunks: int = 1
    """The chunks on a rank, where `plan.vpp` does not set them."""
    bidirectional: bool = False
    """Half of the micro-batches enter at each end of the pipeline, so every stage is on two ranks."""
    overlaps_fwd_bwd: bool = False
    """Its order always runs forwards together with backwards, which EP overlap needs."""
    min_micro_batches_per_rank: int = 0
    """Its order cannot be built with fewer micro-batches than this many times pp."""

    def stages(self, pp: int, vpp: int) -> int:
        """How many pieces the model is cut into."""
        chunks = vpp if self.takes_vpp else self.chunks
        return pp * chunks // 2 if self.bidirectional else pp * chunks

    def interleaves(self, vpp: int) -> bool:
        """Whether this vpp gives each rank several interleaved chunks."""
        return self.takes_vpp and vpp > 1

    def min_micro_batches(self, pp: Any, vpp: int) -> Any:
        """The fewest micro-batches that the order can be built for."""
        if self.min_micro_batches_per_rank:
            return self.min_micro_batches_per_rank * pp
        return pp if self.interleaves(vpp) else 1

    def suits(self, micro_batches: Any, pp: Any, vpp: int) -> Any:
        """Whether the order can be built for this many micro-batches."""
        directions = 2 if self.bidirectional else 1
        return (micro_batches >= self.min_micro_batches(pp, vpp)) & (micro_batches % directions == 0)

    def allows_ep_overlap(self, pp: Any, vpp: int) -> Any:
        """Whether one micro-batch's forward can run together with another's backward."""
        return self.overlaps_fwd_bwd | (self.takes_vpp & ((pp == 1) | (vpp > 1)))


SCHEDULES = {
    "gpipe": Schedule(_gpipe, _round_robin),
    "1f1b": Schedule(_one_f_one_b, _round_robin, takes_vpp=True),
    "zb_h1": Schedule(_zb_h1, _round_robin),
    "zb_v": Schedule(_zb_v, _v_shape, chunks=2),
    "dualpipe": Schedule(
        _dualpipe, _both_ends, chunks=2, bidirectional=True, overlaps_fwd_bwd=True, min_micro_batches_per_rank=2
    ),
    "dualpipe_v": Schedule(_dualpipe_v, _v_shape, chunks=2, overlaps_fwd_bwd=True, min_micro_batches_per_rank=2),
}
DEFAULT_SCHEDULE = "1f1b"
