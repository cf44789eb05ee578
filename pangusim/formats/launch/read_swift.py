"""What is particular to the `megatron` command of ms-swift, after modelscope/ms-swift 3602360a5."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flags import Flag, Flags
from pangusim.formats.launch.named_models import read_named_model
from pangusim.formats.launch.read_megatron import MegatronReader

_TASKS = ("pt", "sft", "rlhf")
_DEFAULTS = {
    "micro_batch_size": 1,
    "global_batch_size": 16,
    "recompute_granularity": "selective",
    "use_distributed_optimizer": True,
    "expert_tensor_parallel_size": 1,
    "moe_token_dispatcher_type": "alltoall",
    "moe_grouped_gemm": True,
    "bf16": True,
    "attention_dropout": 0,
    "hidden_dropout": 0,
    "make_vocab_size_divisible_by": 1,
}


def swift_task(words: Sequence[str]) -> str | None:
    """The sub-command, if these words run ms-swift's `megatron`."""
    return next((task for name, task in pairwise(words) if name.split("/")[-1] == "megatron" and task in _TASKS), None)


def swift_devices(variables: Mapping[str, str], file: str) -> int:
    """The device count, which ms-swift takes from its environment."""
    given = {name: Flag((variables[name],)) for name in ("NPROC_PER_NODE", "NNODES") if name in variables}
    if "NPROC_PER_NODE" not in given:
        raise Unknown("the file does not set NPROC_PER_NODE")
    environment = Flags(given, file, prefix="")
    return environment.size("NPROC_PER_NODE") * environment.size("NNODES", 1)


class SwiftReader(MegatronReader):
    """Reads Megatron's flags with ms-swift's defaults. The model is named, not described."""

    def __init__(self, flags: Flags, draft: Draft, task: str | None = None) -> None:
        flags.require_known_values()
        flags.set_defaults(_DEFAULTS | ({"rlhf_type": "dpo"} if task == "rlhf" else {}))
        if "max-length" in flags.flags:
            flags.flags["seq-length"] = flags.flags.pop("max-length")
        super().__init__(flags, draft)

    def read_model(self) -> None:
        flags, draft = self.flags, self.draft
        if flags.unchecked("num-layers"):  # Older releases could also describe it.
            super().read_model()
            return
        read_named_model(flags, draft, "model", "load", "mcore-model")
        draft.put("model.num_nextn_predict_layers", lambda: flags.count("mtp-num-layers") or 0, over_named_model=True)

    def read_training(self) -> None:
        super().read_training()
        self.flags.unchecked("padding-free", "torch-dtype", "apply-rope-fusion")
        if self.flags.unchecked("packing"):
            self.note_packed_documents("--packing")
        else:
            self.draft.note("without --packing, samples may be shorter than --max_length; full ones are costed")
