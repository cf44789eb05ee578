"""What is particular to writing Megatron-LM's flags."""

from pangusim.formats.launch.read_flags import (
    MEGATRON_MODULES,
    OFFLOAD_MODULES,
    SHARDING,
)
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.formats.launch.write_model_flags import Arguments


class MegatronWriter(FlagWriter):
    """Writes a scenario as Megatron-LM's flags."""

    forced_balance_flag = "moe-router-force-load-balancing"
    bf16_gradients_flag = "grad-reduce-in-bf16"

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
        return self.checkpointing(MEGATRON_MODULES) | {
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
