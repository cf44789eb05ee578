"""From a job's flags to a draft scenario, whether a script or a YAML file held them."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pangusim.errors import InputError
from pangusim.formats.launch.draft import Draft, Unknown
from pangusim.formats.launch.flag_sets import flags_of, framework_whose_flags
from pangusim.formats.launch.flag_yaml import flags_in, holds_megatron_flags, without_repeats
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.mindformers import read_mindformers
from pangusim.formats.launch.read_fsdp2 import is_fsdp2_job, read_fsdp2_job
from pangusim.formats.launch.read_swift import SwiftReader
from pangusim.io.documents import Document, parse_document, strict
from pangusim.spec.frameworks import FRAMEWORKS
from pangusim.spec.frameworks.framework import Framework
from pangusim.spec.profiles import load_profile


def _framework(flags: Flags, text: str, draft: Draft) -> Framework:
    """The framework whose defaults apply: the one that the file shows signs of, or else the hardware's own."""
    hardware = draft.get("cluster.hardware")
    try:
        own = FRAMEWORKS[load_profile(str(hardware)).hardware.stack.framework] if hardware else None
    except InputError:  # finishing the draft reports this, with the scenario's other problems
        own = None
    return framework_whose_flags(lambda flag_set: flag_set.recognises_script(flags, text), own)


def read_job(flags: Flags, text: str, draft: Draft, swift_task: str | None = None) -> None:
    """Fill the draft, whose `cluster.devices` is already set, from the flags in a file with this `text`.

    `swift_task` is the sub-command, if the flags are passed to ms-swift.
    """
    if is_fsdp2_job(flags.flags):
        read_fsdp2_job(flags, draft)
        return
    framework = _framework(flags, text, draft)
    draft.assume_hardware(framework)
    reader = SwiftReader(flags, draft, swift_task) if swift_task else flags_of(framework).reader(flags, draft)
    unread = reader.read()
    draft.not_understood += [f"--{flag}" for flag in unread]


def devices_among(flags: Flags) -> int:
    """The device count of a file that has no launcher."""
    if flags.on("world-size"):
        return flags.size("world-size")
    raise Unknown("the file does not say how many devices the job uses")


def read_job_yaml(document: Document, text: str, changes: Mapping[str, Any]) -> Draft:
    """A draft scenario from a YAML of flags, an FSDP2 job or a MindFormers config, with the user's `changes`."""
    if "parallel_config" in document.data:
        return read_mindformers(document, changes)
    flags = flags_in(replace(document, problems=()), dotted=True)
    if is_fsdp2_job(flags.flags):
        strict(document)
    else:
        if not holds_megatron_flags(document):
            return read_mindformers(document, changes)  # which says what was expected
        if document.problems:
            document = parse_document(without_repeats(text), document.name)
        flags = flags_in(document)
    draft = Draft(document.name, changes)
    draft.put("cluster.devices", lambda: devices_among(flags))
    read_job(flags, text, draft, "sft" if {"model", "max-length"} <= flags.flags.keys() else None)
    return draft
