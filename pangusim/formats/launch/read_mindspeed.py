"""What is particular to recognising and reading MindSpeed-LLM's flags."""

import re
from collections.abc import Callable

from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.read_flags import FlagReader

LOGGED_ARGUMENTS = frozenset({"use-fused-rmsnorm", "context-parallel-algo", "noop-layers", "reuse-fp32-param"})
"""Arguments that MindSpeed's log lists and Megatron's does not."""

_MINDSPEED_ONLY = re.compile(
    r"use-(fused-(rmsnorm|swiglu|rotary|moe)|ascend|mc2|cp-send)|context-parallel-algo|noop-layers|o2-|swap-"
    r"|num-layer-list|schedules-method|reuse-fp32|first-k-dense|n-shared-experts|tokenizer-name-or-path|mla-"
    r"|moe-(tp-extend|fb-|zero-mem|permutation-async|alltoall-|hierarchical)|recompute-(norm|activation-f)"
)
# The backend's name is no clue: scripts for both frameworks say `nccl`.
_ASCEND = re.compile(r"NPUS?_|_NPU|ASCEND|HCCL_|mindspeed|msrun", re.IGNORECASE)


def is_mindspeed_script(flags: Flags, text: str) -> bool:
    """Whether a script passes a flag that only MindSpeed has, or names Ascend's software outside its comments."""
    return any(map(_MINDSPEED_ONLY.match, flags.flags)) or bool(_ASCEND.search(re.sub(r"#.*", "", text)))


class MindSpeedReader(FlagReader):
    """Reads flags with MindSpeed-LLM's defaults."""

    ring_always_overlaps = False
    router_is_biased = False

    def fuses_attention_by_default(self) -> bool:
        return False

    def flash_attention(self) -> bool:
        # Sparse and compressed attention always need --use-flash-attn, and have a switch of their own for the kernel.
        fused = super().flash_attention()
        return self.flags.on("use-sparse-flash-attn") if self.draft.get("model.index_topk") else fused

    def ignores_moe_layer_freq(self) -> bool:
        """Whether the flag asks for dense layers that MindSpeed-LLM would not build."""
        frequency, beside_count = (
            self.flags.text("moe-layer-freq", "1"),
            self.flags.text("first-k-dense-replace", "0") != "0",
        )
        return self.is_moe() and ("[" in frequency or (frequency not in ("1", "-1") and not beside_count))

    def approximations(self) -> dict[str, Callable[[], object]]:
        return super().approximations() | {
            "MindSpeed-LLM reads --moe-layer-freq only as a number beside --first-k-dense-replace, and otherwise gives "
            "every layer experts; the estimate follows the flag": self.ignores_moe_layer_freq,
            "read as a MindSpeed script, where attention is unfused without --use-flash-attn; "
            "`changes=software.flash_attention=true` overrides that": lambda: not self.asks_for_flash_attention(),
            "without --mla-fa-without-pad, core attention is padded and slower than estimated": lambda: (
                self.draft.get("model.kv_lora_rank") and not self.flags.on("mla-fa-without-pad")
            ),
        }
