"""A launch script as a scenario."""

import json
import re
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise, takewhile
from typing import Any

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flag_yaml import flags_in
from pangusim.formats.launch.flags import Flags, canonical
from pangusim.formats.launch.jobs import read_job
from pangusim.formats.launch.launchers import launched_devices, launcher_flags
from pangusim.formats.launch.named_models import beside
from pangusim.formats.launch.read_fsdp2 import PROGRAM as FSDP2_PROGRAM
from pangusim.formats.launch.read_swift import swift_devices, swift_task
from pangusim.formats.launch.shell import Command, Script, merge_words
from pangusim.formats.launch.shell_words import known_part, origins, unknown
from pangusim.io.documents import read_document

HARDWARE_COMMENT = "# pangusim hardware: "
SETTING_COMMENT = "# pangusim set: "
_TRAINING_FLAGS = {"num-layers", "hidden-size", "seq-length", "micro-batch-size", "global-batch-size"}
_SIZE_DEFAULT = r"(?!CUDA_|NCCL_|HCCL_|\w*(PORT|RANK)=)\w+=\d+"


def _runs_fsdp2(words: Sequence[str]) -> bool:
    return any(word.endswith(FSDP2_PROGRAM) for word in words)


def _training_command(script: Script) -> Command:
    def marks(command: Command) -> int:
        if swift_task(command.words) or _runs_fsdp2(command.words):
            return len(_TRAINING_FLAGS)
        return len(_TRAINING_FLAGS & {canonical(word.partition("=")[0]) for word in command.words})

    found = [command for command in script.commands if marks(command) and command.words[0][:2] != "--"]
    if not found:
        hidden = [origin for command in script.commands for word in command.words for origin in origins(word)]
        unseen = f" (not known: {', '.join(list(dict.fromkeys(hidden))[:5])})" if hidden else ""
        message = f"no command is passed Megatron's flags, such as --num-layers{unseen}"
        remedy = "give the script that calls the training program, its log, or the job's YAML"
        raise InputError(Problem(message, remedy, place=script.name))
    most = max(map(marks, found))
    found = [command for command in found if marks(command) == most]
    if all(command.words == found[0].words for command in found):
        return found[0]
    lines = " and ".join(dict.fromkeys(str(command.line) for command in found[:5]))
    doubt = unknown(f"which of the commands on line {lines} is meant")
    return found[0]._replace(words=list(merge_words([command.words for command in found], doubt)))


def _flag_lines(text: str) -> dict[str, int]:
    lines = enumerate(text.split("\n"), 1)
    return {canonical(flag): n for n, line in lines for flag in re.findall(r"--[\w-]+", line.split("#")[0])}


def _settings(text: str, name: str) -> dict[str, Any]:
    """The scenario keys in the script's comments, where an export keeps what no flag says."""
    found = {}
    for number, line in enumerate(text.split("\n"), 1):
        if line.startswith(SETTING_COMMENT):
            key, _, value = line.removeprefix(SETTING_COMMENT).partition("=")
            try:
                found[key.strip()] = json.loads(value)
            except (ValueError, RecursionError):
                remedy = 'write it like routing.skew="none", or remove the line'
                raise InputError(Problem("is not KEY=VALUE in JSON", remedy, place=f"{name}:{number}")) from None
    return found


def _add_job_yaml(flags: Flags, words: Sequence[str], name: str) -> None:
    """Add the settings of the YAML that FSDP2 or ms-swift is given. The command's own flags win."""
    named = [*takewhile(lambda word: not word.startswith("--"), words), *flags.unchecked("config").values()]
    for file in (known_part(word) for word in named if word.endswith((".yaml", ".yml"))):
        if not (path := beside(name, file)):
            raise InputError(
                Problem(f"the job's settings are in {file}, which is not here", "put it beside the script", place=name)
            )
        flags.fill_from(flags_in(read_document(path), dotted=_runs_fsdp2(words)))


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
    script, lines = Script(text, name), _flag_lines(text)
    draft, command = Draft(name, {**_settings(text, name), **changes}), _training_command(script)
    words, task = command.words, swift_task(command.words)
    # The launcher's own options come before the program.
    start = next((i for i, word in enumerate(words) if word.endswith(".py") or word == task), 0)
    launcher = launcher_flags([*script.job_options, *words[: start or None]], name, lines)
    flags = Flags.parse(words[start:], name, lines)
    if not start:
        flags.unchecked("nproc-per-node", "nnodes", "node-rank", "master-addr", "master-port")
    if task or _runs_fsdp2(words):
        _add_job_yaml(flags, words[start:], name)
    if found := re.search(rf"(?m)^{HARDWARE_COMMENT}([\w.-]+)", text):
        draft.put("cluster.hardware", lambda: found[1])
    draft.put(
        "cluster.devices",
        partial(swift_devices, command.variables, name) if task else partial(launched_devices, launcher),
    )
    read_job(flags, text, draft, task)
    _note_unseen(script, words[start:], draft)
    return draft
