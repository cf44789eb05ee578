"""The time of one step, from its work and serving's constants."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pangusim.arrays import Floats
from pangusim.serving.constants import EAGER_OPERATOR_S, Constants, shipped_constants
from pangusim.serving.deployments import Deployments
from pangusim.serving.work import EP, KINDS, READS, TP, Work, work_of

CAUSES = (*KINDS, "drafts", "host")
"""The parts of a step. `ep` is the all-to-all that is not hidden, and `host` the wait for eager launches."""
DRAFTS = len(KINDS)


@dataclass(frozen=True)
class Steps:
    """One step of each deployment."""

    deployments: Deployments
    causes_s: Floats
    """[cause, deployment] The parts of the step, in the order of CAUSES."""

    @cached_property
    def time_s(self) -> Floats:
        """[deployment] The time of the step."""
        return np.asarray(self.causes_s.sum(axis=0))

    @cached_property
    def latency_ms(self) -> Floats:
        """[deployment] The time to the first token in prefill, or the time per output token in decode."""
        deployments = self.deployments
        return 1e3 * self.time_s / (deployments.tokens_per_sequence if deployments.workload.reads_cache else 1)

    @cached_property
    def tokens_per_s_per_device(self) -> Floats:
        """[deployment] Input tokens in prefill, and output tokens in decode."""
        deployments = self.deployments
        return deployments.batch * deployments.tokens_per_sequence / self.time_s / deployments.scenario.cluster.devices


def time_work(work: Work, constants: Constants) -> Steps:
    """Apply the constants to the work of a step."""
    deployments, scenario = work.deployments, work.deployments.scenario
    factors = {
        "stream": 1 / constants.read_efficiency,
        "widened": constants.widening_factor / constants.read_efficiency,
        "gqa_cache": constants.gqa_cache_factor / constants.read_efficiency,
        "activations": constants.vector_factor,
    }
    memory_factor = np.array([factors[name] for name in READS])[work.reads]
    latency_s = np.full(len(KINDS), constants.operator_s)
    latency_s[[TP, EP]] = constants.all_reduce_s, constants.dispatch_s
    op_s = np.maximum(work.kernel_s, work.peak_s / constants.decode_attention_efficiency)
    op_s = np.maximum(op_s, work.memory_s * memory_factor[:, None]) + work.latencies * latency_s[work.kind, None]

    cause = np.where(work.in_draft, DRAFTS, work.kind)
    causes_s = (np.arange(len(CAUSES))[:, None] == cause) @ op_s
    traffic_s, compute_s = (op_s[work.in_moe_layer & kinds].sum(axis=0) for kinds in (cause == EP, cause != EP))
    causes_s[EP] -= deployments.overlap * constants.overlap_share * np.minimum(traffic_s, compute_s)
    if not (scenario.serving.graph and deployments.workload.reads_cache):
        launches_s = work.latencies.sum(axis=0) * EAGER_OPERATOR_S[scenario.chip_family]
        causes_s[-1] = np.maximum(launches_s - causes_s.sum(axis=0), 0)
    return Steps(deployments, causes_s)


def time_steps(deployments: Deployments) -> Steps:
    """Time one step of each deployment with the shipped constants."""
    constants = shipped_constants(deployments.scenario.chip_family)
    return time_work(work_of(deployments, constants.typical_skew), constants)
