"""The sets of launch flags that can be read and written. `Framework.flags` names one of them.

A fork that keeps its parent's flags needs nothing here. A new set is a reader, a writer and an entry in FLAG_SETS.
"""

from collections.abc import Callable
from dataclasses import dataclass

from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.megatron_flags import MegatronWriter
from pangusim.formats.launch.mindspeed_flags import MindSpeedWriter
from pangusim.formats.launch.read_flags import FlagReader
from pangusim.formats.launch.read_megatron import MegatronReader
from pangusim.formats.launch.read_mindspeed import LOGGED_ARGUMENTS, MindSpeedReader, is_mindspeed_script
from pangusim.formats.launch.write_flags import FlagWriter
from pangusim.spec.frameworks import real_frameworks
from pangusim.spec.frameworks.framework import Framework


@dataclass(frozen=True)
class FlagSet:
    """One training program's command line: how to read it, write it and recognise it."""

    repository: str
    """The repository in which an exported script is run."""
    devices_per_node_variable: str
    """The shell variable in which that repository's own scripts keep the devices of one node."""
    reader: type[FlagReader]
    writer: type[FlagWriter]
    recognises_script: Callable[[Flags, str], bool] = lambda flags, text: False
    """From a script's flags and its text: whether it can only be meant for this program."""
    logged_arguments: frozenset[str] = frozenset()
    """Arguments that only this program's log lists."""


DEFAULT_FLAGS = FlagSet("Megatron-LM", "GPUS_PER_NODE", MegatronReader, MegatronWriter)
"""Megatron's flags, which the others extend. A file that shows no sign of another set is read as these."""

FLAG_SETS = {
    "megatron": DEFAULT_FLAGS,
    "mindspeed": FlagSet(
        "MindSpeed-LLM",
        "NPUS_PER_NODE",
        MindSpeedReader,
        MindSpeedWriter,
        recognises_script=is_mindspeed_script,
        logged_arguments=LOGGED_ARGUMENTS,
    ),
}


def flags_of(framework: Framework) -> FlagSet:
    """The flags that a real framework takes."""
    return FLAG_SETS[str(framework.flags)]


def framework_whose_flags(match: Callable[[FlagSet], bool], otherwise: Framework | None = None) -> Framework:
    """The first framework whose flags `match`. Failing that, `otherwise`, or the first that takes the default flags."""
    frameworks = real_frameworks().values()
    found = next((framework for framework in frameworks if match(flags_of(framework))), otherwise)
    return found or next(framework for framework in frameworks if flags_of(framework) is DEFAULT_FLAGS)
