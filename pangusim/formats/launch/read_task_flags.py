"""Jobs that do not train every weight on next-token prediction, which is all that the cost model knows."""

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flags import Flags

_FULL_TRAINING = ("full", "pt", "sft", "0", "0.0")
"""Values with which one of the flags below still means ordinary training."""

_TASKS = {
    "lora-target-modules train-type tuner-type adapters lu-lora-final-layer-index qlora": (
        "LoRA and other adapters keep no gradients or optimizer state for the base weights, so the run needs far less "
        "memory and about a third less compute"
    ),
    "freeze-all-layers freeze-llm freeze-parameters freeze-parameters-regex freeze-parameters-ratio": (
        "frozen weights have no gradients or optimizer state, so the run needs less memory and compute"
    ),
    "stage training.stage rlhf-type is-pairwise-dataset perform-rl-step": (
        "preference training and reinforcement learning add a reference model, paired answers or generation, so the "
        "run is slower and needs more memory"
    ),
}


def note_other_tasks(flags: Flags, draft: Draft) -> None:
    """Give the model a caveat, which every estimate repeats, if the job is not full training."""
    for names, consequence in _TASKS.items():
        passed = flags.unchecked(*names.split())
        if found := [name for name, value in passed.items() if value.lower() not in _FULL_TRAINING]:
            draft.caveat(f"this job has {flags.spelt(found[0])} and is costed as full pre-training: {consequence}")
