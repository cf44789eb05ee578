"""What is particular to writing MindSpeed-LLM's flags."""

from collections.abc import Iterator
from itertools import islice

from pangusim.formats.launch.read_flags import (
    MINDSPEED_MODULES,
    MINDSPEED_SWAPS,
)
from pangusim.formats.launch.read_layout_flags import PER_CHUNK
from pangusim.formats.launch.read_model_flags import INDEXER_FLAGS
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.formats.launch.write_model_flags import Arguments, ModelWriter, PaddedLayers
from pangusim.spec.model import Layer
from pangusim.spec.scenario import Scenario


class _ModelWriter(ModelWriter):
    def dimensions(self) -> Arguments:
        return super().dimensions() | {
            "post-norm": self.model.sandwich_norm,
            "add-dense-bias": self.model.attention_out_bias and not self.biased,
        }

    def latent_attention(self) -> Arguments:
        return super().latent_attention() | {"mla-fa-without-pad": True}

    def sliding_window(self) -> Arguments:
        marks = self.layers_with("sliding")
        even_layers = all(mark == (i % 2 == 0) for i, mark in enumerate(marks) if self.layers[i])
        alternates = even_layers and not self.window_in_every_layer
        return {"interleave-sliding-window" if alternates else "sliding-window": self.model.sliding_window}

    def linear_layers(self) -> Arguments:
        return {"full-attention-interval": [*self.layers_with("gated_delta"), False].index(False) + 1}

    def sparse_attention(self) -> Arguments:
        sizes = {flag.replace("dsa-indexer", "index"): size for flag, size in self.from_table(INDEXER_FLAGS).items()}
        return {"enable-dsa-indexer": True, **sizes}

    def expert_flags(self) -> Arguments:
        return super().expert_flags() | {
            "moe-shared-expert-gate": None,
            "shared-expert-gate": self.model.shared_expert_gate,
            "moe-latent-size": None,
        }

    def moe_layers(self) -> Arguments:
        kinds = [layer.feed_forward if layer else None for layer in self.layers]
        leading = max((i + 1 for i, kind in enumerate(kinds) if kind not in (None, "moe")), default=0)
        in_first_stage = self.pp == 1 or leading < len(kinds) // self.pp
        if leading and in_first_stage and "moe" not in kinds[:leading]:
            return {"moe-layer-freq": 1, "first-k-dense-replace": leading}
        return super().moe_layers()


class MindSpeedWriter(FlagWriter):
    """Writes a scenario as MindSpeed-LLM's flags."""

    model_writer = _ModelWriter
    forced_balance_flag = "fix-router"
    bf16_gradients_flag = "o2-gradient"

    def __init__(self, scenario: Scenario) -> None:
        super().__init__(scenario)
        self.dualpipe_v = self.plan.schedule == "dualpipe_v"
        self.hierarchical = self.model.is_moe and self.plan.dispatcher == "hierarchical"
        # DualPipeV excludes the layout string, and the release with hierarchical all-to-all is older than it.
        self.padded = self.dualpipe_v or (self.hierarchical and self.mtp_with_head)

    def padded_layers(self) -> PaddedLayers:
        if not self.padded:
            return self.model.layers
        layers, width, padded = iter(self.model.layers), max(self.counts), list[Layer | None]()
        for count in self.counts:
            padded += [*islice(layers, count), *[None] * (width - count)]
        return padded

    def pipeline(self) -> Arguments:
        if self.padded:
            return {
                "noop-layers": ",".join(str(i) for i, layer in enumerate(self.padded_layers()) if layer is None)
                or None,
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
        # --moe-zero-memory needs either this overlap or forward-backward overlap.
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
        flags = self.checkpointing(() if swaps_attention else ("core_attn", "mlp", "moe"))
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

    def overlaps_dp(self) -> bool:
        return super().overlaps_dp() and not (self.ep_overlap or self.dualpipe_v)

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

    def warnings(self) -> Iterator[str]:
        if self.hierarchical:
            yield (
                "--moe-hierarchical-alltoallv exists only on MindSpeed's branch 2.1.0_core_r0.8.0, where newer "
                "flags may be missing or spelt otherwise"
            )
        if self.overlap().get("use-ascend-coc"):
            yield (
                "MC2 excludes experts with grouped GEMM, so tp overlap is asked of CoC, which is not known to work "
                "with them"
            )
        if self.model.is_mla or self.model.sandwich_norm:
            yield "MLA, MTP and sandwich norms may also need MindSpeed-LLM's --spec for the model"
