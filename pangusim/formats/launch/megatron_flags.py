"""What is particular to writing Megatron-LM's flags."""

from pangusim.formats.launch.read_flags import SHARDING
from pangusim.formats.launch.read_memory_flags import MEGATRON_MODULES, OFFLOAD_MODULES
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.formats.launch.write_model_flags import Arguments
from pangusim.spec.frameworks.core import SPARSE_TYPES, halves_master_weights, has_attention
from pangusim.spec.frameworks.megatron import gathers_eight_bit_weights

_OFFLOADS_IN_FLIGHT = 4
"""A graph of the whole step needs some limit on the copies to the host that are under way."""


class MegatronWriter(FlagWriter):
    """Writes a scenario as Megatron-LM's flags."""

    forced_balance_flag = "moe-router-force-load-balancing"
    bf16_gradients_flag = "grad-reduce-in-bf16"

    @property
    def offloaded(self) -> tuple[str, ...]:
        """The modules whose inputs go to the host."""
        return tuple(module for option in self.plan.swap for module in OFFLOAD_MODULES.get(option, ()))

    def environment(self) -> dict[str, str]:
        # One connection keeps the tp collectives in order, and a second stream of traffic needs more.
        variables = {"CUDA_DEVICE_MAX_CONNECTIONS": "32" if self.ep_overlap or self.plan.zero > 1 else "1"}
        return variables | ({"NVTE_CPU_OFFLOAD_V1": "1"} if self.offloaded else {})

    def documents(self) -> Arguments:
        return {"dataloader-inter-document-masking": True}

    def context(self) -> Arguments:
        cp, ulysses = self.plan.cp, self.plan.ulysses
        if 1 < ulysses < cp:
            return {
                "cp-comm-type": "a2a+p2p",
                "hierarchical-context-parallel-sizes": (ulysses, cp // ulysses),
            }
        without_ulysses = "all_gather" if has_attention(self.model, SPARSE_TYPES) else "p2p"
        return {"cp-comm-type": cp > 1 and (without_ulysses if ulysses == 1 else "a2a")}

    def experts(self) -> Arguments:
        if self.plan.dispatcher != "deepep":
            return super().experts()
        return super().experts() | {
            "moe-token-dispatcher-type": "flex",
            "moe-flex-dispatcher-backend": "deepep",
            "moe-router-dtype": "fp32",
        }

    def recompute(self) -> Arguments:
        captured = bool(self.offloaded) and self.software.host == "graph"
        return self.checkpointing(MEGATRON_MODULES) | {
            "fine-grained-activation-offloading": bool(self.offloaded),
            "offload-modules": self.offloaded or None,
            "fine-grained-offloading-max-inflight-offloads": captured and _OFFLOADS_IN_FLIGHT,
        }

    def optimizer(self) -> Arguments:
        narrow, swapped = self.software.moment_bytes == 2, "optimizer" in self.plan.swap
        sharded, halved = self.plan.zero > 1, halves_master_weights(self.scenario)
        precision, gathered = self.scenario.training.precision, gathers_eight_bit_weights(self.scenario)
        return super().optimizer() | {
            "use-megatron-fsdp": sharded,
            "data-parallel-sharding-strategy": sharded and SHARDING[self.plan.zero],
            "ckpt-format": sharded and "fsdp_dtensor",
            "optimizer-cpu-offload": swapped,
            # In bf16 this keeps only the low 16 bits of each master weight.
            "use-precision-aware-optimizer": narrow or swapped or halved,
            "main-params-dtype": halved and precision != "bf16" and "fp16",
            "exp-avg-dtype": narrow and "bf16",
            "exp-avg-sq-dtype": narrow and "bf16",
            "fp8-param-gather": gathered,
            "reuse-grad-buf-for-mxfp8-param-ag": gathered and precision == "mxfp8",
        }

    def overlap(self) -> Arguments:
        return super().overlap() | {
            "tp-comm-overlap": self.tp_overlap,
            "overlap-moe-expert-parallel-comm": self.ep_overlap,
            "delay-wgrad-compute": self.ep_overlap,
            "moe-shared-expert-overlap": self.moe_overlap and self.model.shared_width > 0,
            "overlap-dispatch-backward-with-experts-wgrad": self.moe_overlap,
        }

    def kernels(self) -> Arguments:
        host, flash = self.software.host, self.software.flash_attention
        return {
            "use-flash-attn": flash,
            "attention-backend": not flash and "unfused",
            "cross-entropy-loss-fusion": self.scenario.hardware.stack.fused_cross_entropy,
            "cuda-graph-impl": {"tuned": "transformer_engine", "graph": "full_iteration"}.get(host),
            "cuda-graph-modules": host == "tuned" and "attn",
            "no-check-for-nan-in-loss-and-grad": host == "graph",
        }
