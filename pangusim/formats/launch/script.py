"""A Megatron or MindSpeed-LLM launch script as a scenario."""

import re
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flag_sets import flags_of, framework_whose_flags
from pangusim.formats.launch.flags import Flags, canonical
from pangusim.formats.launch.shell import Command, Script, merge_words
from pangusim.formats.launch.shell_words import known_part, origins, unknown
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.profiles import load_profile

HARDWARE_COMMENT = "# pangusim hardware: "
_TRAINING_FLAGS = {"num-layers", "hidden-size", "seq-length", "micro-batch-size", "global-batch-size"}
_SIZE_DEFAULT = r"(?!CUDA_|NCCL_|HCCL_|\w*(PORT|RANK)=)\w+=\d+"
_SHORT_OPTIONS = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks"}
_SLURM_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS",),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"),
}


def _launcher_flags(words: Sequence[str], name: str, lines: Mapping[str, int]) -> Flags:
    spelt_out = (re.sub(r"^-([Nn])(\d+)$", r"-\1 \2", word).split(" ", 1) for word in words)
    return Flags.parse((_SHORT_OPTIONS.get(part, part) for parts in spelt_out for part in parts), name, lines)


def _devices(launcher: Flags) -> int:
    if launcher.on("worker-num"):
        return launcher.size("worker-num")
    for per_node, nodes in (("nproc-per-node", "nnodes"), ("num-gpus", "num-nodes")):
        if launcher.on(per_node):
            return launcher.size(per_node) * launcher.size(nodes, 1)
    if launcher.on("ntasks"):
        return launcher.size("ntasks")
    if launcher.on("ntasks-per-node"):
        return launcher.size("ntasks-per-node") * launcher.size("nodes")
    raise Unknown("no launcher in the script says how many devices it uses")


def _training_command(script: Script) -> list[str]:
    def marks(command: Command) -> int:
        return len(_TRAINING_FLAGS & {canonical(word.partition("=")[0]) for word in command.words})

    found = [command for command in script.commands if marks(command) and command.words[0][:2] != "--"]
    if not found:
        hidden = [origin for command in script.commands for word in command.words for origin in origins(word)]
        unseen = f" (not known: {', '.join(list(dict.fromkeys(hidden))[:5])})" if hidden else ""
        message = f"no command is passed Megatron's flags, such as --num-layers{unseen}"
        remedy = "give the script that calls the training program, its log, or a MindFormers YAML"
        raise InputError(Problem(message, remedy, place=script.name))
    most = max(map(marks, found))
    found = [command for command in found if marks(command) == most]
    if all(command.words == found[0].words for command in found):
        return found[0].words
    lines = " and ".join(dict.fromkeys(str(command.line) for command in found[:5]))
    doubt = unknown(f"which of the commands on line {lines} is meant")
    return list(merge_words([command.words for command in found], doubt))


def _flag_lines(text: str) -> dict[str, int]:
    lines = enumerate(text.split("\n"), 1)
    return {canonical(flag): n for n, line in lines for flag in re.findall(r"--[\w-]+", line.split("#")[0])}


def _framework(flags: Flags, text: str, draft: Draft) -> Framework:
    """The framework whose defaults apply: the one that the script shows signs of, or else the hardware's own."""
    hardware = draft.get("cluster.hardware")
    try:
        own = FRAMEWORKS[load_profile(str(hardware)).hardware.stack.framework] if hardware else None
    except InputError:  # finishing the draft reports this, with the scenario's other problems
        own = None
    return framework_whose_flags(lambda flag_set: flag_set.recognises_script(flags, text), own)


def _note_unseen(script: Script, words: Sequence[str], draft: Draft) -> None:
    """Add notes on flags that the run may be given, but that the script does not show."""
    for before, word in pairwise(words):
        for origin in origins(word) if not known_part(word) else ():
            holds_flags = re.match(r"\$?\w*(ARGS|OPT|FLAGS)", origin, re.IGNORECASE)
            if origin != "$@" and (holds_flags or not before.startswith("-")):
                draft.note(f"{origin} is not known from the script, and is taken to hold no flags")
    for command in script.commands:
        if command.words[0].startswith("--"):
            draft.note(f"line {command.line}: these flags reach no command; is a backslash missing above?")
    sizes = [item for item in dict.fromkeys(script.defaulted) if re.fullmatch(_SIZE_DEFAULT, item)]
    if sizes:
        draft.note(f"the script's own defaults are taken: {', '.join(sizes[:20])}")


def read_launch_script(text: str, name: str, changes: Mapping[str, Any]) -> Draft:
    """A draft scenario from the script `name`, with the user's `changes`. The script is never run."""
    draft, lines = Draft(name, changes), _flag_lines(text)
    batch = " ".join(re.findall(r"(?m)^#SBATCH([^#\n]*)", text)).split()
    job = _launcher_flags(batch, name, lines).flags
    environment = {
        variable: job[option].values[0]
        for option, variables in _SLURM_VARIABLES.items()
        for variable in variables
        if option in job and job[option].values
    }
    script = Script(text, name, environment)
    words = _training_command(script)
    # The launcher's own options come before the program.
    start = next((i for i, word in enumerate(words) if word.endswith(".py")), 0)
    launcher = _launcher_flags([*batch, *words[: start or None]], name, lines)
    flags = Flags.parse(words[start:], name, lines)
    if not start:
        flags.on("nproc-per-node", "nnodes", "node-rank", "master-addr", "master-port")
    if found := re.search(rf"(?m)^{HARDWARE_COMMENT}([\w.-]+)", text):
        draft.put("cluster.hardware", lambda: found[1])
    framework = _framework(flags, text, draft)
    draft.assume_hardware(framework)
    draft.put("cluster.devices", lambda: _devices(launcher))
    unread = flags_of(framework).reader(flags, draft).read()
    draft.not_understood += [f"--{flag}" for flag in unread]
    _note_unseen(script, words[start:], draft)
    return draft
