"""Megatron's log: the argument dump as a scenario, and the iteration lines as a measurement."""

import re
import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flag_sets import flags_of, framework_whose_flags
from pangusim.formats.launch.flags import Flag, Flags, canonical
from pangusim.formats.launch.jobs import devices_among
from pangusim.formats.launch.shell_words import RESERVED

WARM_UP_SHARE = 0.1

# Launchers may prefix a line, and a name of 48 or more characters has no dots.
_ARGUMENT = re.compile(r"(?:^|\s)(?:([a-z]\w*)[ \t]\.+[ \t]|([a-z]\w{47,})[ \t]+)(.*)", re.ASCII)
_STEP_TIME = re.compile(r"elapsed time per iteration \(ms\):\s*(\d{1,9}(?:\.\d+)?)\s*\|")
_BATCH = re.compile(r"global batch size:\s*(\d{1,9})\s*\|")
_PEAK_MEMORY = re.compile(r"max allocated:\s*(\d{1,9}(?:\.\d+)?)")
_PADDED_VOCABULARY = re.compile(r"padded vocab \(size: \d+\) with \d+ dummy tokens \(new size: (\d+)\)")
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_STORED_AS = {"fp8": "fp8-format"}
# A dump lists every default too. So of the arguments that nothing is known of, only switches that are on and sound
# costly are reported.
_COSTLY = re.compile(r"overlap|recompute|offload|swap|fsdp|zero-memory|tp-2d|mc2|defer|delay|fp4|quant")
_ON_BY_DEFAULT = re.compile(r"tp-comm-|cpu-offloading-|torch-fsdp2-")


class LoggedTiming(NamedTuple):
    """The step time and peak memory that a training log shows."""

    step_time_s: float
    """The median, after the warm-up lines."""
    lines: int
    """How many iteration lines that median is taken over."""
    peak_memory_gib: float | None

    def summary(self) -> str:
        """The step time and peak memory, in words."""
        memory = f", peak memory {self.peak_memory_gib:.1f} GiB" if self.peak_memory_gib else ""
        return f"{self.step_time_s:.4g} s a step (median of {self.lines} log lines){memory}"


def _arguments(text: str) -> dict[str, tuple[str, int]]:
    """Each stored name, with its value and its line."""
    found = {}
    for number, line in enumerate(text.split("\n"), 1):
        if (" ." in line or "\t." in line or "_" in line) and (match := _ARGUMENT.search(line[:4096])):
            found[(match[1] or match[2]).replace("_", "-")] = (
                _COLOUR.sub("", RESERVED.sub("", match[3])).strip(),
                number,
            )
    return found


def is_megatron_log(text: str) -> bool:
    """Whether the text has Megatron's iteration lines or its argument dump."""
    return bool(_STEP_TIME.search(text) or re.search(r"(hidden_size|num_layers)[ \t]\.{9,48}[ \t]", text))


def _flags(arguments: Mapping[str, tuple[str, int]]) -> dict[str, Flag]:
    flags: dict[str, Flag] = {}
    for name, (value, line) in arguments.items():
        if value.lower() not in ("none", "", "[]", "set()"):
            plain = re.sub(r"^[A-Za-z]+\.(?=[a-z])", "", value)  # torch.bfloat16, AttnBackend.auto
            flag = _STORED_AS.get(name, canonical(name))
            if value.lower() != "false" or flag not in flags:  # A dump lists each spelling of a switch.
                flags[flag] = Flag((plain,), line=line)
    if arguments.get("schedules-method", ("",))[0] == "dualpipev":  # It overlaps transfers whatever Megatron stores.
        flags.pop("overlap-p2p-comm", None)
    return flags


def logged_timing(text: str) -> LoggedTiming | None:
    """The log's timing, or None if it has no iteration lines.

    Only lines at the final batch size count, since the batch may ramp up.
    """
    steps = [
        (float(time[1]) / 1e3, batch[1] if (batch := _BATCH.search(line)) else "")
        for line in text.split("\n")
        if (time := _STEP_TIME.search(line)) and float(time[1]) > 0
    ]
    if not steps:
        return None
    final = next((batch for _, batch in reversed(steps) if batch), "")
    times = [time for time, batch in steps if batch == final]
    times = times[max(1, int(len(times) * WARM_UP_SHARE)) :] or times
    peak_mib = max(map(float, _PEAK_MEMORY.findall(text)), default=0)
    return LoggedTiming(statistics.median(times), len(times), peak_mib / 1024 or None)


def read_megatron_log(text: str, name: str, changes: Mapping[str, Any]) -> Draft:
    """A draft scenario from the argument dump in the log file `name`, with the user's `changes`."""
    draft, arguments = Draft(name, changes), _arguments(text)
    given = _flags(arguments)
    for flag, pattern in (("padded-vocab-size", _PADDED_VOCABULARY), ("global-batch-size", _BATCH)):
        if values := pattern.findall(text):
            given[flag] = Flag((values[-1],))
    if _BATCH.search(text):  # The batch that was timed counts, not the one at which the schedule ends.
        given.pop("step-batch-size-schedule", None)
    if "tensor-model-parallel-size" not in arguments:
        draft.note("the log holds only part of the arguments; the others take Megatron's defaults")
    flags = Flags(given, name)
    framework = framework_whose_flags(lambda flag_set: not flag_set.logged_arguments.isdisjoint(arguments))
    draft.assume_hardware(framework)
    draft.put("cluster.devices", lambda: devices_among(flags))
    unread = flags_of(framework).reader(flags, draft).read()
    draft.not_understood += [
        f"--{flag}"
        for flag in unread
        if not flags.flags[flag].values and _COSTLY.search(flag) and not _ON_BY_DEFAULT.match(flag)
    ]
    return draft
