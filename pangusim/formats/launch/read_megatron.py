"""What is particular to reading Megatron-LM's flags."""

from pangusim.formats.launch.read_flags import FlagReader


class MegatronReader(FlagReader):
    """Reads flags with Megatron-LM's defaults, which are those of Transformer Engine."""

    ring_always_overlaps = True
    router_is_biased = True

    def fuses_attention_by_default(self) -> bool:
        return "local" not in (self.flags.text("transformer-impl"), self.flags.text("attention-backend", "auto"))
