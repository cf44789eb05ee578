"""A job for the FSDP2 back end of MindSpeed-LLM, after Ascend/MindSpeed-LLM c77308a1 (fsdp2/utils/arguments.py).

Its settings are `section.key`, whether they come from its YAML or from the command line.
"""

import re
from collections.abc import Callable, Iterable
from functools import partial

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.named_models import read_named_model
from pangusim.formats.launch.read_task_flags import note_other_tasks
from pangusim.spec.frameworks.mindspeed import MINDSPEED

PROGRAM = "train_fsdp2.py"
_OWN_SETTING = re.compile(
    r"parallel\.(fsdp|ep|tp|cp)-|data\.cutoff-len|training\.per-device-train|model\.model-name-or"
)
_MAY_COST = re.compile(r"parallel\.|optimization\.")
_HARMLESS = re.compile(
    r".*(-modules|-fn|-prefetch|-tokens|-implementation|wise|gdn-chunk-size)$|parallel\.chunk-mbs|optimization\.use-"
)
_EFFECTS = {
    "optimization.chunk-loss-size": "the loss needs less memory",
    "parallel.enable-chunk-batch": "layers take the micro-batch in pieces, which needs less memory",
}


def is_fsdp2_job(names: Iterable[str]) -> bool:
    """Whether any of these canonical flag names is a setting of this back end."""
    return any(map(_OWN_SETTING.match, names))


def _zero(flags: Flags, draft: Draft) -> int:
    shards, replicas = flags.size("parallel.fsdp-size", 1), draft.data_parallel()
    if 1 < shards < replicas:
        draft.note(f"weights are sharded over {shards} ranks and costed over {replicas}: the run needs more memory")
    if shards == 1:
        return 0
    return 2 if flags.is_off("parallel.reshard-after-forward") else 3


def _precision(flags: Flags) -> str:
    if flags.on("model.quant-recipe-name"):
        return "mxfp8" if "mx" in flags.text("model.quant-recipe-name") else "fp8"
    return flags.choice("parallel.param-dtype", {"bf16": "bf16", "fp16": "fp16"}, "bf16")


def _ulysses(flags: Flags, draft: Draft) -> int:
    return draft.size("plan.cp") if flags.text("parallel.cp-type", "ulysses") == "ulysses" else 1


def _readers(flags: Flags, draft: Draft) -> dict[str, Callable[[], object]]:
    accumulated = partial(flags.size, "training.gradient-accumulation-steps", 1)
    readers: dict[str, Callable[[], object]] = {
        "plan.tp": partial(flags.size, "parallel.tp-size", 1),
        "plan.cp": partial(flags.size, "parallel.cp-size", 1),
        "plan.ulysses": partial(_ulysses, flags, draft),
        "plan.ep": lambda: flags.size("parallel.ep-size", 1) if draft.has_experts() else 1,
        "plan.micro_batch": partial(flags.size, "training.per-device-train-batch-size", 8),
        "plan.zero": partial(_zero, flags, draft),
        "plan.recompute": lambda: "full" if flags.on("parallel.recompute") else "none",
        "training.seq_len": partial(flags.size, "data.cutoff-len", 2048),
        "training.global_batch": lambda: draft.size("plan.micro_batch") * accumulated() * draft.data_parallel(),
        "training.precision": partial(_precision, flags),
        "training.optimizer": lambda: "muon" if "muon" in flags.text("training.optimizer") else None,
        "software.grad_bytes": lambda: 4 if flags.text("parallel.reduce-dtype", "fp32") == "fp32" else 2,
    }
    if draft.has_experts():
        readers["software.grouped_gemm"] = partial(flags.on, "optimization.moe-grouped-gemm")
        readers["routing.skew"] = lambda: "none" if flags.on("optimization.fix-router") else None
    return readers


def read_fsdp2_job(flags: Flags, draft: Draft) -> None:
    """Fill the draft, whose `cluster.devices` is already set."""
    flags.require_known_values()
    draft.assume_hardware(MINDSPEED)
    read_named_model(flags, draft, "model.model-name-or-path", "model.tokenizer-name-or-path")
    fixed = {"pp": 1, "vpp": 1, "etp": 1, "sequence_parallel": False, "dispatcher": "alltoall", "overlap": ["dp"]}
    draft.values |= {f"plan.{key}": value for key, value in fixed.items()}
    for key, read in _readers(flags, draft).items():
        draft.put(key, read)
    note_other_tasks(flags, draft)
    for name in flags.unchecked(*_EFFECTS):
        draft.note(f"not modelled: {flags.spelt(name)}; {_EFFECTS[name]}")
    if flags.unchecked("data.neat-packing", "data.reset-attention-mask") and not draft.changes.get(
        "training.document_len"
    ):
        draft.note("attention stays inside packed documents; `changes=training.document_len=N` gives their mean length")
    flags.unchecked(
        "parallel.ep-fsdp-size", "parallel.ep-size", "parallel.ep-dispatcher", "optimization.moe-grouped-gemm"
    )
    draft.not_understood += [
        f"--{name}" for name in flags.unread() if _MAY_COST.match(name) and not _HARMLESS.match(name)
    ]
