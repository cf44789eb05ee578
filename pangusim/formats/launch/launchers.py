"""The device count that a launcher or a Slurm job gives."""

import re
from collections.abc import Mapping, Sequence

from pangusim.formats.launch.draft import Unknown
from pangusim.formats.launch.flags import Flags

_SHORT_OPTIONS = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks"}
_SLURM_VARIABLES = {
    "nodes": ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"),
    "ntasks": ("SLURM_NTASKS",),
    "ntasks-per-node": ("SLURM_NTASKS_PER_NODE",),
    "gpus-per-node": ("SLURM_GPUS_PER_NODE",),
}
_GPUS_ON_NODE = re.compile(r"--(?:gpus-per-node[= ]|gres[= ]gpu:)(?:[\w-]+:)?(\d+)(?![\w:])")


def launcher_flags(words: Sequence[str], name: str = "", lines: Mapping[str, int] | None = None) -> Flags:
    """A launcher's options, with the short ones spelt out."""
    spelt_out = (re.sub(r"^-([Nn])(\d+)$", r"-\1 \2", word).split(" ", 1) for word in words)
    return Flags.parse((_SHORT_OPTIONS.get(part, part) for parts in spelt_out for part in parts), name, lines)


def sbatch_options(text: str) -> list[str]:
    """The words of a script's #SBATCH lines."""
    return " ".join(re.findall(r"(?m)^[ \t]*#SBATCH([^#\n]*)", text)).split()


def slurm_variables(options: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """The variables that Slurm sets in a job with these options."""
    job = launcher_flags(options).flags
    counts = _GPUS_ON_NODE.findall(" ".join(options))
    gpus = {"SLURM_GPUS_ON_NODE": (counts[-1],)} if counts else {}
    return gpus | {
        variable: job[option].values[:1]
        for option, variables in _SLURM_VARIABLES.items()
        for variable in variables
        if option in job and job[option].values
    }


def launched_devices(launcher: Flags) -> int:
    """The number of processes that the launcher starts."""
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
