"""What is particular to writing MindSpeed-LLM's flags."""

from pangusim.formats.launch.read_flags import SHARDING
from pangusim.formats.launch.read_layout_flags import LAYOUT, PER_CHUNK
from pangusim.formats.launch.read_memory_flags import MINDSPEED_SWAPS
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.formats.launch.write_mindspeed_model import MindSpeedModelWriter
from pangusim.formats.launch.write_model_flags import Arguments, PaddedLayers
from pangusim.spec.frameworks.core import COMPRESSED_TYPES, SPARSE_TYPES, halves_master_weights, has_attention
from pangusim.spec.frameworks.framework import common_swap_layers, counts_in_ranks
from pangusim.spec.frameworks.mindspeed_layers import layer_positions
from pangusim.spec.frameworks.mindspeed_memory import takes_torch_fsdp
from pangusim.spec.layout import format_layout
from pangusim.spec.scenario import Scenario


class MindSpeedWriter(FlagWriter):
    """Writes a scenario as MindSpeed-LLM's flags."""

    model_writer = MindSpeedModelWriter
    forced_balance_flag = "fix-router"
    bf16_gradients_flag = "o2-gradient"

    def __init__(self, scenario: Scenario) -> None:
        self.positions = layer_positions(scenario.plan, scenario.model)
        super().__init__(scenario)
        self.dualpipe_v = self.plan.schedule == "dualpipe_v"
        self.grouped = self.model.is_moe and self.software.grouped_gemm
        self.sparse = has_attention(self.model, (*SPARSE_TYPES, *COMPRESSED_TYPES))
        self.gathers_keys = self.sparse and self.plan.ulysses == 1

    def program(self) -> str:
        return "pretrain_deepseek4.py" if has_attention(self.model, COMPRESSED_TYPES) else super().program()

    def environment(self) -> dict[str, str]:
        return {
            "CUDA_DEVICE_MAX_CONNECTIONS": "32" if self.plan.zero > 1 else "1",
            # As in the vendor's recipes, whose times the estimate rests on.
            "PYTORCH_NPU_ALLOC_CONF": "expandable_segments:True",
            "TASK_QUEUE_ENABLE": "2",
            "CPU_AFFINITY_CONF": "1" if self.software.host == "eager" else "2",
        }

    def padded_layers(self) -> PaddedLayers:
        if not self.positions.padded:
            return self.model.layers
        layer_at = dict(zip(self.positions.of_layers, self.model.layers, strict=True))
        return [layer_at.get(position) for position in range(self.positions.total)]

    def training(self) -> Arguments:
        # Only Transformer Engine's layers have 8-bit formats, and only the local ones have CoC.
        layers = "transformer_engine" if self.scenario.training.eight_bit else "local"
        return super().training() | {
            "transformer-impl": layers,
            "ckpt-format": not takes_torch_fsdp(self.scenario) and "torch",
        }

    def documents(self) -> Arguments:
        general = self.plan.cp > 1 and not self.gathers_keys
        return {"reset-attention-mask": True, "attention-mask-type": general and "general"}

    def pipeline(self) -> Arguments:
        if not self.positions.padded:
            return {LAYOUT: format_layout(self.stages)}
        empty = [str(position) for position, layer in enumerate(self.padded_layers()) if layer is None]
        return {
            "noop-layers": ",".join(empty) or None,
            PER_CHUNK: self.plan.vpp > 1 and not self.dualpipe_v and self.positions.total // len(self.stages),
            "schedules-method": self.dualpipe_v and "dualpipev",
            "dualpipev-dw-detach": self.dualpipe_v and self.software.split_cool_down,
        }

    def context(self) -> Arguments:
        plan = self.plan
        mixed = 1 < plan.ulysses < plan.cp
        without_ulysses = "kvallgather" if self.gathers_keys else "megatron"
        algorithm = "hybrid" if mixed else without_ulysses if plan.ulysses == 1 else "ulysses"
        repeats = plan.ulysses > 1 and self.model.kv_heads % (plan.tp * plan.ulysses) != 0
        return {
            "context-parallel-algo": plan.cp > 1 and f"{algorithm}_cp_algo",
            "ulysses-degree-in-cp": mixed and plan.ulysses,
            "kv-head-repeat-before-uly-alltoall": repeats,
        }

    def recompute(self) -> Arguments:
        recomputed = {*self.recomputed, *self.recomputed_later}
        flags = (
            self.swapped_blocks() if "attention" in self.plan.swap else self.checkpointing(("core_attn", "mlp", "moe"))
        )
        # This flag recomputes the experts' activation as well.
        flags["moe-zero-memory"] = "permute" in recomputed and "level0"
        activations = {"mlp_act"} if "permute" in recomputed else {"mlp_act", "moe_act"}
        for modules, flag in ((activations, "recompute-activation-function"), ({"layernorm"}, "recompute-norm")):
            if modules & recomputed:
                every_layer = not modules.isdisjoint(self.recomputed_later)
                flags |= {flag: True, f"{flag}-num-layers": None if every_layer else self.recompute_count}
        if "mla_up_proj" in recomputed:
            under_tp = self.plan.tp > 1
            flags |= {"recompute-mla-up-proj": True, "mla-up-proj-tp-overlap": under_tp, "mla-mm-split": under_tp}
        flags["enable-recompute-layers-per-pp-rank"] = bool(self.recompute_count) and counts_in_ranks(self.plan)
        return flags | {flag: option in self.plan.swap for option, flag in MINDSPEED_SWAPS.items()}

    def swapped_blocks(self) -> Arguments:
        """The flags that, while attention is swapped, count the layers whose feed-forward block is recomputed."""
        if {"mlp", "moe"}.isdisjoint(self.recomputed):
            return {}
        return {
            "recompute-method": common_swap_layers(self.scenario) != "all" and "block",  # It limits the swap too.
            "recompute-num-layers": self.recompute_count or self.positions.total // len(self.stages),
        }

    def optimizer(self) -> Arguments:
        zero, torch_fsdp = self.plan.zero, takes_torch_fsdp(self.scenario)
        core_fsdp = zero > 1 and not torch_fsdp
        return super().optimizer() | {
            "use-distributed-optimizer": zero > 0 and not torch_fsdp,
            "use-torch-fsdp2": torch_fsdp,
            "use-custom-fsdp": core_fsdp,
            "data-parallel-sharding-strategy": core_fsdp and SHARDING[zero],
            "no-gradient-accumulation-fusion": zero > 1,
            "reuse-fp32-param": halves_master_weights(self.scenario),
            "o2-optimizer": self.software.moment_bytes == 2,
        }

    def overlaps_dp(self) -> bool:
        return super().overlaps_dp() and not (self.ep_overlap or self.dualpipe_v)

    def overlap(self) -> Arguments:
        gathers_tokens = self.plan.dispatcher == "allgather"
        flags = super().overlap() | {
            "use-ascend-coc" if self.grouped else "use-ascend-mc2": self.tp_overlap,  # MC2 excludes grouped GEMM.
            "use-cp-send-recv-overlap": "cp" in self.plan.overlap and self.plan.cp > 1,
            "moe-fb-overlap": self.ep_overlap,
            "moe-allgather-overlap-comm" if gathers_tokens else "moe-alltoall-overlap-comm": self.moe_overlap,
            "moe-permutation-async-comm": self.ep_overlap or self.moe_overlap,
        }
        return flags | ({"overlap-param-gather": False} if takes_torch_fsdp(self.scenario) else {})

    def kernels(self) -> Arguments:
        model_flags = self.model_flags.model_flags()
        return {
            "use-flash-attn": self.software.flash_attention or self.sparse,  # The indexer asks for it.
            "use-fused-rmsnorm": not self.model.norm_bias,
            "use-fused-swiglu": model_flags.get("swiglu"),
            "use-fused-rotary-pos-emb": model_flags["position-embedding-type"] == "rope",
            "manual-gc": self.software.host == "tuned",
            "manual-gc-interval": self.software.host == "tuned" and 50,
        }
