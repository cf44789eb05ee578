"""What makes a plan valid, written once for a single plan and for the planner's columns of plans."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from math import gcd, isqrt, lcm
from typing import TYPE_CHECKING, Any

import numpy as np

from pangusim.errors import Problem
from pangusim.pipeline.schedules import DEFAULT_SCHEDULE, SCHEDULES, Schedule
from pangusim.spec.fields import MAX_DEVICES, MAX_DIMENSION
from pangusim.spec.options import layout_problems, option_problems
from pangusim.spec.plan import Plan

if TYPE_CHECKING:
    from pangusim.spec.scenario import Scenario

MAX_MICRO_BATCHES = 16384
MAX_ACTIONS = 2**19  # micro-batches x pp x vpp
SUGGESTIONS_TRIED = 24
PLAN_KEYS = frozenset(Plan.model_fields)


@dataclass(frozen=True)
class PlanView:
    """Plans under one scenario. A field is one value, or a NumPy column of values that broadcasts.

    Rules therefore use `&`, `|` and comparisons, never `and`, `or` or `~`.
    """

    scenario: Scenario
    tp: Any = 1
    cp: Any = 1
    ulysses: Any = 1
    ep: Any = 1
    etp: Any = 1
    micro_batch: Any = 1
    sequence_parallel: Any = True
    dispatcher: Any = "alltoall"
    placement: Any = "static"
    zero: Any = 1
    pp: Any = 1
    vpp: int = 1
    schedule: str = DEFAULT_SCHEDULE
    overlap: tuple[str, ...] = ()
    recompute: Mapping[str, Any] | None = None
    """For each recomputation target, whether it is on. A target that is left out is off."""
    swap: Mapping[str, Any] | None = None
    """For each swap target, whether it is on. A target that is left out is off."""

    @classmethod
    def of(cls, scenario: Scenario) -> PlanView:
        """The view of a scenario's one plan."""
        plan = scenario.plan
        values = {key: value for key, value in vars(plan).items() if key in cls.__dataclass_fields__}
        values["recompute"] = dict.fromkeys((*plan.recomputed, *plan.recompute_rest), True)
        values["swap"] = dict.fromkeys(plan.swap, True)
        return cls(scenario, **values)

    def recomputes(self, option: str) -> Any:
        """Whether a module, or `full`, is named in `plan.recompute` or `plan.recompute_rest`."""
        return (self.recompute or {}).get(option, False)

    def swaps(self, option: str) -> Any:
        """Whether a target is named in `plan.swap`."""
        return (self.swap or {}).get(option, False)

    @property
    def traits(self) -> Schedule:
        """The schedule's entry in SCHEDULES."""
        return SCHEDULES[self.schedule]

    @property
    def devices(self) -> int:
        """The number of ranks in the cluster."""
        return self.scenario.cluster.devices

    @cached_property
    def dp(self) -> Any:
        """The number of data-parallel replicas, which is at least 1 even in a plan that breaks the rules."""
        replicas = self.devices // (self.tp * self.cp * self.pp)
        return replicas + (replicas == 0)

    @cached_property
    def micro_batches(self) -> Any:
        """The micro-batches that each replica runs in a step."""
        return self.scenario.training.global_batch // (self.dp * self.micro_batch)


@dataclass(frozen=True)
class Rule:
    """One condition that a valid plan must meet."""

    key: str
    """The dotted key to change."""
    reads: str
    """The plan keys that decide the rule, separated by spaces."""
    reason: str
    """A few words, under which the planner counts rejected plans."""
    broken: Callable[[PlanView], Any]
    """Whether each plan of the view breaks the rule."""
    remedy: Callable[[PlanView], str]
    """For one plan that breaks the rule: a change that would work."""
    found: Callable[[PlanView], str] | None = None
    """For one plan that breaks the rule: the numbers that show it. They follow `reason` in the message."""

    def problem(self, view: PlanView) -> Problem:
        """The problem to report for one plan that breaks the rule."""
        message = f"{self.reason}: {self.found(view)}" if self.found else self.reason
        return Problem(message, self.remedy(view), self.key)


def divisors(n: int) -> list[int]:
    """Every divisor of `n`, in rising order."""
    low = [d for d in range(1, isqrt(n) + 1) if n % d == 0]
    return sorted({*low, *(n // d for d in low)})


def _use(v: PlanView, key: str, options: Iterable[int]) -> str:
    """A remedy that names up to two of `options` for the dotted `key`. Of the options that break the fewest rules, it
    takes those nearest to the present value."""
    section, name = key.split(".")
    part = getattr(v.scenario, section)

    def faults(value: int) -> tuple[int, int]:
        scenario = v.scenario.model_copy(update={section: part.model_copy(update={name: value})})
        tried = PlanView.of(scenario) if section == "plan" else replace(v, scenario=scenario)
        broken = [rule.key for rule in RULES if rule.broken(tried)]
        return broken.count(key), len(broken)

    most = MAX_DEVICES if name == "devices" else MAX_DIMENSION
    allowed = sorted({int(n) for n in options if 1 <= n <= most})
    nearest = sorted(allowed, key=lambda n: abs(n - getattr(part, name)))[:SUGGESTIONS_TRIED]
    scores = {n: faults(n) for n in nearest + allowed[:1]}
    best = [n for n in scores if scores[n] == min(scores.values())][:2]
    return f"use {key} {' or '.join(map(str, sorted(best)))}" if best else "use smaller plan sizes"


def _use_devices(v: PlanView) -> str:
    step, replica = lcm(v.tp * v.cp * v.pp, v.etp * v.ep * v.pp), v.tp * v.cp * v.pp
    sharing_the_batch = [replica * dp for dp in divisors(_batch(v)) if replica * dp % step == 0]
    options = [v.devices // step * step, (v.devices // step + 1) * step, *sharing_the_batch]
    return f"{_use(v, 'cluster.devices', options)}, or sizes that divide {v.devices}"


def _use_batch(v: PlanView) -> str:
    most = min(MAX_MICRO_BATCHES, MAX_ACTIONS // (v.pp * v.vpp))
    around = (int(v.micro_batches), v.traits.min_micro_batches(v.pp, v.vpp), most)
    sequences = int(v.dp) * v.micro_batch
    return _use(v, "training.global_batch", [(n + i) * sequences for n in around for i in (-1, 0, 1, 2)])


def _use_seq_len(v: PlanView) -> str:
    parts = int(_sequence_parts(v))
    return _use(v, "training.seq_len", [_seq(v) // parts * parts, (_seq(v) // parts + 1) * parts])


def _layer_key(v: PlanView, key: str) -> int:
    """The value of a model key that only some attention types read. If no layer reads it, this is 0, which every size
    divides."""
    model = v.scenario.model
    if (value := getattr(model, key)) is None:
        return 0
    read = any(key in (*a.required_keys, *a.optional_keys) for a in model.attention_types.values())
    return int(value) if read else 0


def _splits_kv_heads(v: PlanView, kv_heads: int) -> Any:
    """Whether tp would cut a KV head in two. KV heads can only be shared out whole, or repeated."""
    return kv_heads > 0 and (kv_heads % v.tp != 0) & (v.tp % kv_heads != 0)


def _tp_rule(key: str, broken: Callable[[PlanView, int], Any] = lambda v, n: n > 0 and n % v.tp != 0) -> Rule:
    return Rule(
        "plan.tp",
        "tp",
        f"tp does not divide {key}",
        lambda v: broken(v, _layer_key(v, key)),
        found=lambda v: f"{_layer_key(v, key)} over tp {v.tp}",
        remedy=lambda v: _use(v, "plan.tp", divisors(_heads(v))),
    )


def _linear_heads(v: PlanView) -> int:
    """The heads that context parallelism shares out in linear attention, or 0 if the model has none."""
    model = v.scenario.model
    return gcd(*(getattr(model, a.cp_splits) for a in model.attention_types.values() if a.cp_splits))


def _heads(v: PlanView) -> int:
    return v.scenario.model.num_attention_heads


def _seq(v: PlanView) -> int:
    return v.scenario.training.seq_len


def _batch(v: PlanView) -> int:
    return v.scenario.training.global_batch


def _experts(v: PlanView) -> int:
    return v.scenario.model.n_routed_experts if v.scenario.model.is_moe else 1


def _expert_width(v: PlanView) -> int:
    return (v.scenario.model.moe_intermediate_size or 1) if v.scenario.model.is_moe else 1


def _sequence_parts(v: PlanView) -> Any:
    """A causal ring gives each rank two pieces, and sequence parallelism cuts them again."""
    return v.cp * np.lcm(1 + (v.cp > v.ulysses), 1 + v.sequence_parallel * (v.tp - 1))


RULES = (
    Rule(
        "training.precision",
        "",
        "the chip lacks this precision",
        lambda v: v.scenario.training.precision not in v.scenario.hardware.chip.precisions,
        found=lambda v: f"{v.scenario.hardware.name} has no {v.scenario.training.precision}",
        remedy=lambda v: f"use {' or '.join(v.scenario.hardware.chip.precisions)}",
    ),
    Rule(
        "plan.tp",
        "tp",
        "tp does not divide the attention heads",
        lambda v: (_heads(v) % v.tp != 0) | _splits_kv_heads(v, v.scenario.model.kv_heads),
        found=lambda v: f"{_heads(v)} heads and {v.scenario.model.kv_heads} KV heads over tp {v.tp}",
        remedy=lambda v: _use(v, "plan.tp", divisors(_heads(v))),
    ),
    _tp_rule("swa_num_key_value_heads", _splits_kv_heads),
    _tp_rule("linear_num_key_heads"),
    _tp_rule("linear_num_value_heads"),
    _tp_rule("o_groups"),
    Rule(
        "plan.cp",
        "tp cp",
        "tp x cp does not divide the linear attention heads",
        lambda v: (n := _linear_heads(v)) > 0 and (n % v.tp == 0) & (n % (v.tp * v.cp) != 0),
        found=lambda v: f"{_linear_heads(v)} over tp {v.tp} x cp {v.cp}",
        remedy=lambda v: _use(v, "plan.cp", divisors(_linear_heads(v) // v.tp)),
    ),
    Rule(
        "plan.ulysses",
        "cp ulysses",
        "ulysses does not divide cp",
        lambda v: v.cp % v.ulysses != 0,
        found=lambda v: f"cp is {v.cp}",
        remedy=lambda v: _use(v, "plan.ulysses", divisors(v.cp)),
    ),
    Rule(
        "plan.ulysses",
        "tp ulysses",
        "ulysses does not divide a rank's attention heads",
        lambda v: (_heads(v) % v.tp == 0) & (_heads(v) % (v.tp * v.ulysses) != 0),
        found=lambda v: f"a rank has {_heads(v) // v.tp}",
        remedy=lambda v: _use(v, "plan.ulysses", divisors(v.cp)),
    ),
    Rule(
        "training.seq_len",
        "tp cp ulysses sequence_parallel",
        "the sequence does not divide over cp and tp",
        lambda v: _seq(v) % _sequence_parts(v) != 0,
        found=lambda v: f"{_seq(v)} tokens in {_sequence_parts(v)} parts",
        remedy=lambda v: f"{_use_seq_len(v)}, or other cp and tp",
    ),
    Rule(
        "plan.ep",
        "ep",
        "ep does not divide the experts",
        lambda v: _experts(v) % v.ep != 0,
        found=lambda v: f"{_experts(v)} experts over ep {v.ep}" if v.scenario.model.is_moe else "no layer has any",
        remedy=lambda v: _use(v, "plan.ep", divisors(_experts(v))),
    ),
    Rule(
        "plan.etp",
        "etp",
        "etp does not divide the expert width",
        lambda v: _expert_width(v) % v.etp != 0,
        found=lambda v: f"etp is {v.etp}",
        remedy=lambda v: _use(v, "plan.etp", divisors(_expert_width(v))),
    ),
    Rule(
        "plan.dispatcher",
        "dispatcher",
        "the hardware profile does not list this dispatcher",
        lambda v: sum(v.dispatcher == name for name in v.scenario.hardware.stack.dispatchers) == 0,
        found=lambda v: f"{v.scenario.hardware.name} has no {v.dispatcher}",
        remedy=lambda v: f"use {' or '.join(v.scenario.hardware.stack.dispatchers)}",
    ),
    Rule(
        "cluster.devices",
        "tp cp pp",
        "tp x cp x pp does not divide the devices",
        lambda v: v.devices % (v.tp * v.cp * v.pp) != 0,
        found=lambda v: f"plan.tp {v.tp} x plan.cp {v.cp} x plan.pp {v.pp} is {v.tp * v.cp * v.pp}",
        remedy=_use_devices,
    ),
    Rule(
        "cluster.devices",
        "etp ep pp",
        "etp x ep x pp does not divide the devices",
        lambda v: (v.devices % (v.etp * v.ep * v.pp) != 0) & (v.etp * v.ep > 1),
        found=lambda v: f"plan.etp {v.etp} x plan.ep {v.ep} x plan.pp {v.pp} is {v.etp * v.ep * v.pp}",
        remedy=_use_devices,
    ),
    Rule(
        "training.global_batch",
        "tp cp pp micro_batch",
        "dp x micro_batch does not divide the global batch",
        lambda v: (v.devices % (v.tp * v.cp * v.pp) == 0) & (_batch(v) % (v.dp * v.micro_batch) != 0),
        found=lambda v: f"{_batch(v)} sequences over dp {v.dp} x plan.micro_batch {v.micro_batch}",
        remedy=_use_batch,
    ),
    Rule(
        "training.global_batch",
        "tp cp pp vpp micro_batch",
        "more micro-batches than can be simulated",
        lambda v: (v.micro_batches > MAX_MICRO_BATCHES) | (v.micro_batches * v.pp * v.vpp > MAX_ACTIONS),
        found=lambda v: f"{v.micro_batches} is over the limit for this pipeline",
        remedy=lambda v: f"{_use_batch(v)}, or less",
    ),
    Rule(
        "plan.vpp",
        "vpp schedule",
        "the schedule does not take vpp",
        lambda v: not v.traits.takes_vpp and v.vpp not in (1, v.traits.chunks),
        found=lambda v: f"{v.schedule} fixes its own chunks",
        remedy=lambda v: "use vpp 1",
    ),
    Rule(
        "plan.pp",
        "pp vpp schedule",
        "the schedule needs a pipeline",
        lambda v: (v.pp == 1) & (v.vpp > 1 or v.traits.chunks > 1),
        lambda v: f"use pp 2 or more, or schedule {DEFAULT_SCHEDULE} with vpp 1",
    ),
    Rule(
        "plan.pp",
        "pp schedule",
        "the schedule needs an even pp",
        lambda v: (v.pp > 1) & (v.pp % 2 == 1) & v.traits.bidirectional,
        lambda v: f"use {v.pp - 1} or {v.pp + 1}, or schedule dualpipe_v",
    ),
    Rule(
        "training.global_batch",
        "tp cp pp vpp micro_batch schedule",
        "the micro-batch count does not suit the schedule",
        lambda v: (v.micro_batches > 0) & np.logical_not(v.traits.suits(v.micro_batches, v.pp, v.vpp)),
        found=lambda v: (
            f"it needs {v.traits.min_micro_batches(v.pp, v.vpp)} or more"
            f"{', in an even number,' if v.traits.bidirectional else ''} and has {v.micro_batches}"
        ),
        remedy=lambda v: f"{_use_batch(v)}, or a smaller plan.pp",
    ),
    Rule(
        "plan.overlap",
        "pp vpp schedule overlap",
        "the schedule cannot overlap a forward with a backward",
        lambda v: ("ep" in v.overlap) & np.logical_not(v.traits.allows_ep_overlap(v.pp, v.vpp)),
        lambda v: "use 1f1b with plan.vpp 2 or more, or a DualPipe schedule, or remove ep",
    ),
)


def broken_rules(rules: Iterable[Rule], scenario: Scenario, known: set[str]) -> list[Problem]:
    """A problem for each rule that the scenario's plan breaks, of those that the `known` plan keys decide."""
    view = PlanView.of(scenario)
    if not known >= PLAN_KEYS:
        rules = (rule for rule in rules if known.issuperset(rule.reads.split()))
    return [rule.problem(view) for rule in rules if rule.broken(view)]


def _problems(scenario: Scenario, known: set[str]) -> list[Problem]:
    return broken_rules(RULES, scenario, known) + option_problems(scenario, known) + layout_problems(scenario, known)


def given_key_problems(scenario: Scenario) -> list[Problem]:
    """What is wrong with the plan, whatever values the keys that it leaves out take."""
    return _problems(scenario, set(scenario.plan.given()))


def plan_problems(scenario: Scenario) -> list[Problem]:
    """What is wrong with the plan once the keys that it leaves out take their defaults."""
    return _problems(scenario, set(PLAN_KEYS))
