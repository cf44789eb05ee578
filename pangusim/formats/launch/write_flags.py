"""A complete plan as Megatron's or MindSpeed-LLM's flags. The framework's rules must already hold."""

from collections.abc import Sequence
from itertools import islice

from pangusim.formats.launch.read_flags import (
    MEGATRON_MODULES,
    MINDSPEED_MODULES,
    MINDSPEED_SWAPS,
    OFFLOAD_MODULES,
    SHARDING,
    SIZE_FLAGS,
)
from pangusim.formats.launch.read_layout_flags import LAYOUT, PER_CHUNK
from pangusim.formats.launch.write_model_flags import Arguments, Slots, expert_flags, model_flags
from pangusim.spec.frameworks.framework import common_recompute_layers
from pangusim.spec.layout import format_layout, parse_layout
from pangusim.spec.model import Layer
from pangusim.spec.scenario import Scenario


class _Writer:
    """What both frameworks spell alike."""

    mindspeed = False

    def __init__(self, scenario: Scenario) -> None:
        self.scenario = scenario
        self.model, self.plan, self.software = scenario.model, scenario.plan, scenario.software
        self.stages = parse_layout(self.plan.layout or "")
        self.counts = [stage.count("t") for stage in self.stages]
        self.mtp_with_head = "m" not in "".join(self.stages[:-1])
        self.even = self.mtp_with_head and len(set(self.counts)) == 1
        layers = common_recompute_layers(scenario)
        self.recomputed = () if layers == 0 else self.plan.recomputed
        self.recompute_count = layers if isinstance(layers, int) else None
        self.ep_overlap = "ep" in self.plan.overlap and self.plan.ep > 1
        self.tp_overlap = "tp" in self.plan.overlap and self.plan.tp > 1 and self.plan.sequence_parallel

    def groups(self) -> dict[str, Arguments]:
        slots, moe = self.slots(), self.model.is_moe
        return {
            "MODEL": model_flags(self.model, slots, self.mindspeed),
            "MOE": expert_flags(self.model, slots, self.plan.pp, self.mindspeed) | self.experts() if moe else {},
            "TRAINING": self.training(),
            "PARALLEL": self.parallel() | self.pipeline() | self.context(),
            "MEMORY": self.recompute() | self.optimizer(),
            "SPEED": self.overlap() | self.kernels(),
        }

    def slots(self) -> Slots:
        return self.model.layers

    def training(self) -> Arguments:
        training = self.scenario.training
        return {
            "seq-length": training.seq_len,
            "max-position-embeddings": training.seq_len,
            "micro-batch-size": self.plan.micro_batch,
            "global-batch-size": training.global_batch,
            "fp16" if training.precision == "fp16" else "bf16": True,
            "fp8-format": training.eight_bit and "e4m3",
            # The default recipe, delayed, excludes recomputing moe_act and layernorm.
            "fp8-recipe": {"fp8": "tensorwise", "mxfp8": "mxfp8"}.get(training.precision),
        }

    def parallel(self) -> Arguments:
        sizes: Arguments = {flag: getattr(self.plan, key) for key, flag in SIZE_FLAGS.items()}
        return sizes | {"sequence-parallel": self.plan.sequence_parallel}

    def pipeline(self) -> Arguments:
        if self.even:
            return {PER_CHUNK: self.plan.vpp > 1 and self.counts[0]}
        return {LAYOUT: format_layout(self.stages)}

    def experts(self) -> Arguments:
        routing = self.scenario.routing
        return {
            "expert-model-parallel-size": self.plan.ep,
            "expert-tensor-parallel-size": self.plan.etp,
            "moe-token-dispatcher-type": self.plan.dispatcher,
            "moe-grouped-gemm": self.software.grouped_gemm,
            "moe-permute-fusion": self.software.fused_permute,
            "moe-expert-capacity-factor": routing.capacity_factor,
            "moe-pad-expert-input-to-capacity": routing.capacity_factor is not None,
            "fix-router" if self.mindspeed else "moe-router-force-load-balancing": routing.skew == "none",
        }

    def checkpoints(self, modules: Sequence[str]) -> Arguments:
        if "full" in self.recomputed:
            return {
                "recompute-granularity": "full",
                "recompute-method": "block" if self.recompute_count else "uniform",
                "recompute-num-layers": self.recompute_count or 1,
            }
        named = tuple(module for module in self.recomputed if module in modules)
        return {"recompute-granularity": "selective", "recompute-modules": named} if named else {}

    def optimizer(self) -> Arguments:
        fp16, narrow = self.scenario.training.precision == "fp16", self.software.grad_bytes == 2
        return {
            "use-distributed-optimizer": self.plan.zero > 0,
            "accumulate-allreduce-grads-in-fp32": fp16 and not narrow,
            "o2-gradient" if self.mindspeed else "grad-reduce-in-bf16": narrow and not fp16,
        }

    def hides_dp(self) -> bool:
        return "dp" in self.plan.overlap

    def overlap(self) -> Arguments:
        return {
            "overlap-grad-reduce": self.hides_dp(),
            "overlap-param-gather": self.hides_dp() and self.plan.zero > 0,
            "no-overlap-p2p-communication": len(self.stages) > self.plan.pp and "pp" not in self.plan.overlap,
        }

    def context(self) -> Arguments:
        raise NotImplementedError

    def recompute(self) -> Arguments:
        raise NotImplementedError

    def kernels(self) -> Arguments:
        raise NotImplementedError


class _Megatron(_Writer):
    def context(self) -> Arguments:
        cp, ulysses = self.plan.cp, self.plan.ulysses
        if 1 < ulysses < cp:
            return {
                "cp-comm-type": "a2a+p2p",
                "hierarchical-context-parallel-sizes": (ulysses, cp // ulysses),
            }
        return {"cp-comm-type": cp > 1 and ("p2p" if ulysses == 1 else "a2a")}

    def experts(self) -> Arguments:
        if self.plan.dispatcher != "deepep":
            return super().experts()
        return super().experts() | {
            "moe-token-dispatcher-type": "flex",
            "moe-flex-dispatcher-backend": "deepep",
            "moe-router-dtype": "fp32",
        }

    def recompute(self) -> Arguments:
        swapped = tuple(module for option in self.plan.swap for module in OFFLOAD_MODULES.get(option, ()))
        return self.checkpoints(MEGATRON_MODULES) | {
            "fine-grained-activation-offloading": bool(swapped),
            "offload-modules": swapped or None,
        }

    def optimizer(self) -> Arguments:
        narrow, swapped = self.software.moment_bytes == 2, "optimizer" in self.plan.swap
        sharded = self.plan.zero > 1
        return super().optimizer() | {
            "use-megatron-fsdp": sharded,
            "data-parallel-sharding-strategy": sharded and SHARDING[self.plan.zero],
            "ckpt-format": sharded and "fsdp_dtensor",
            "optimizer-cpu-offload": swapped,
            "use-precision-aware-optimizer": narrow or swapped,
            "exp-avg-dtype": narrow and "bf16",
            "exp-avg-sq-dtype": narrow and "bf16",
        }

    def overlap(self) -> Arguments:
        return super().overlap() | {
            "tp-comm-overlap": self.tp_overlap,
            "overlap-moe-expert-parallel-comm": self.ep_overlap,
            "delay-wgrad-compute": self.ep_overlap,
        }

    def kernels(self) -> Arguments:
        host, flash = self.software.host, self.software.flash_attention
        if host == "tuned" and "full" in self.recomputed:  # graphs of part of a layer exclude it
            host = "eager"
        return {
            "use-flash-attn": flash,
            "attention-backend": not flash and "unfused",
            "cross-entropy-loss-fusion": self.scenario.hardware.stack.fused_cross_entropy,
            "cuda-graph-impl": {"tuned": "transformer_engine", "graph": "local"}.get(host),
            "cuda-graph-scope": {"tuned": "attn", "graph": "full_iteration"}.get(host),
        }


class _MindSpeed(_Writer):
    mindspeed = True

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.dualpipe_v = self.plan.schedule == "dualpipe_v"
        self.hierarchical = self.model.is_moe and self.plan.dispatcher == "hierarchical"
        # DualPipeV excludes the layout string, and the release with hierarchical all-to-all is older than it.
        self.padded = self.dualpipe_v or (self.hierarchical and self.mtp_with_head)

    def slots(self) -> Slots:
        if not self.padded:
            return self.model.layers
        layers, width, slots = iter(self.model.layers), max(self.counts), list[Layer | None]()
        for count in self.counts:
            slots += [*islice(layers, count), *[None] * (width - count)]
        return slots

    def pipeline(self) -> Arguments:
        if self.padded:
            return {
                "noop-layers": ",".join(str(i) for i, slot in enumerate(self.slots()) if slot is None) or None,
                PER_CHUNK: self.plan.vpp > 1 and not self.dualpipe_v and max(self.counts),
                "schedules-method": self.dualpipe_v and "dualpipev",
                "dualpipev-dw-detach": self.dualpipe_v,
            }
        if self.plan.vpp == 1 and self.mtp_with_head and not self.even and min(self.counts) > 0:
            return {"num-layer-list": ",".join(map(str, self.counts))}
        return super().pipeline()

    def context(self) -> Arguments:
        plan = self.plan
        mixed = 1 < plan.ulysses < plan.cp
        algorithm = "hybrid" if mixed else "megatron" if plan.ulysses == 1 else "ulysses"
        return {
            "context-parallel-algo": plan.cp > 1 and f"{algorithm}_cp_algo",
            "ulysses-degree-in-cp": mixed and plan.ulysses,
            "kv-head-repeat-before-uly-alltoall": self.model.kv_heads % (plan.tp * plan.ulysses) != 0,
        }

    def experts(self) -> Arguments:
        plan, rebalance = self.plan, self.scenario.routing.rebalance
        flags = super().experts()
        # Zero-memory works inside one of the two overlaps.
        flags["moe-alltoall-overlap-comm"] = self.hierarchical or ("permute" in self.recomputed and not self.ep_overlap)
        if self.hierarchical:
            flags |= {
                "expert-model-parallel-size": plan.ep // plan.tp,
                "expert-tensor-parallel-size": None,
                "moe-token-dispatcher-type": "alltoall_seq",
                "moe-tp-extend-ep": True,
                "moe-permutation-async-comm": True,
                "moe-hierarchical-alltoallv": True,
            }
        if plan.placement == "dynamic":
            flags |= {
                "enable-expert-placement": True,
                "expert-placement-freq": rebalance.interval_steps,
                "enable-fine-grained-expert-placement": rebalance.threshold > 0,
                "fine-grained-expert-placement-thre": rebalance.threshold or None,
                "balanced-moe-experts": rebalance.spare_slots > 0,
                "balanced-moe-hot-expert-num": rebalance.spare_slots or None,
            }
        return flags

    def recompute(self) -> Arguments:
        recomputed, swaps_attention = self.recomputed, "attention" in self.plan.swap
        flags = self.checkpoints(() if swaps_attention else ("core_attn", "mlp", "moe"))
        if swaps_attention and {"mlp", "moe"} & set(recomputed):  # here the count means feed-forward blocks
            flags["recompute-num-layers"] = self.recompute_count or max(len(s.strip("EL")) for s in self.stages)
        flags["moe-zero-memory"] = "permute" in recomputed and "level0"
        for module, flag in MINDSPEED_MODULES.items():
            if module in recomputed and not (module == "moe_act" and "permute" in recomputed):
                flags |= {flag: True, f"{flag}-num-layers": self.recompute_count}
        return flags | {flag: option in self.plan.swap for option, flag in MINDSPEED_SWAPS.items()}

    def optimizer(self) -> Arguments:
        return super().optimizer() | {
            "reuse-fp32-param": self.software.reuse_fp32_param,
            "o2-optimizer": self.software.moment_bytes == 2,
        }

    def hides_dp(self) -> bool:
        return super().hides_dp() and not (self.ep_overlap or self.dualpipe_v)

    def overlap(self) -> Arguments:
        grouped = self.model.is_moe and self.software.grouped_gemm  # which MC2 excludes
        return super().overlap() | {
            "use-ascend-coc" if grouped else "use-ascend-mc2": self.tp_overlap,
            "use-cp-send-recv-overlap": "cp" in self.plan.overlap and self.plan.cp > 1,
            "moe-fb-overlap": self.ep_overlap,
        }

    def kernels(self) -> Arguments:
        return {
            "use-mcore-models": True,
            "use-flash-attn": self.software.flash_attention,
            "use-fused-rmsnorm": not self.model.norm_bias,
            "use-fused-swiglu": self.model.gated_mlp,
            "use-fused-rotary-pos-emb": True,
        }


def _words(flag: str, value: object) -> list[str]:
    values = () if value is True else value if isinstance(value, tuple) else (value,)
    return [f"--{flag}", *map(str, values)]


def flag_groups(scenario: Scenario, framework: str) -> dict[str, list[list[str]]]:
    """Under a title for each topic, each flag followed by its values."""
    writer = {"megatron": _Megatron, "mindspeed": _MindSpeed}[framework](scenario)
    return {
        title: [_words(flag, value) for flag, value in flags.items() if value is not None and value is not False]
        for title, flags in writer.groups().items()
    }
