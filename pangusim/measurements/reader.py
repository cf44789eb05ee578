"""One reader for every kind of measurement, which it tells apart by content."""

import logging
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.log import is_megatron_log, logged_timing, read_megatron_log
from pangusim.io.files import read_text, shipped
from pangusim.io.tables import parse_table
from pangusim.measurements.collective_logs import is_collective_log, read_collective_log
from pangusim.measurements.profiler.timings import is_profile, read_profile_timings
from pangusim.measurements.runs import is_run_table, read_json_runs, read_run_table
from pangusim.spec.measurements import MeasuredRun, Measurement, set_of

MAX_MEASUREMENT_BYTES = 256 * 2**20
_LOG = logging.getLogger("pangusim")
_JSON = re.compile(r"(?:\s*+(?:#|//|```).*\n)*+\s*+(?:\[\s*+)?\{")


def _logged_run(text: str, path: Path, changes: Mapping[str, Any], notify: Callable[[str], None]) -> MeasuredRun:
    timing = logged_timing(text)
    if timing is None:
        remedy = "give the last rank's log too, in one file"
        raise InputError(Problem("has no 'elapsed time per iteration' line", remedy, place=str(path)))
    draft = read_megatron_log(text, str(path), changes)
    scenario = draft.finish(give_devices="`changes=cluster.devices=N`")
    for note in (
        *draft.notes,
        *(f"{flag} is not understood" for flag in dict.fromkeys(draft.not_understood)),
    ):
        notify(f"{path}: {note}")
    return MeasuredRun(
        path.stem,
        scenario,
        timing.step_time_s,
        timing.peak_memory_gib,
        set_of(scenario),
        path.stem,
        source=str(path),
    )


def read_measurements(
    path: str | Path,
    *,
    hardware: str | None = None,
    ranks: int | None = None,
    collective: str | None = None,
    changes: Mapping[str, Any] | None = None,
    notify: Callable[[str], None] = _LOG.warning,
) -> list[Measurement]:
    """Runs (JSON lines, a CSV or a Megatron log), collective timings or kernel timings. Never empty.

    `hardware` and `changes` apply to every run. `ranks` and `collective` serve benchmark output that does
    not state them. `notify` is told what was inferred or left out.
    """
    path = Path(path)
    if is_profile(path):
        return [*read_profile_timings([path], None, notify)]
    text = read_text(path, MAX_MEASUREMENT_BYTES)
    changes = {**(changes or {}), **({"cluster.hardware": hardware} if hardware else {})}
    if _JSON.match(text) and '"' in text[:4096]:
        return [*read_json_runs(text, path, changes)]
    if is_collective_log(text):
        return [*read_collective_log(text, path, ranks, collective, notify)]
    if is_megatron_log(text):
        return [_logged_run(text, path, changes, notify)]
    table = parse_table(text, str(path))
    if is_run_table(table):
        return [*read_run_table(table, changes, notify)]
    remedy = (
        "give runs as JSON lines, a CSV with the columns scenario and step_time_s, a Megatron log, "
        "hccl_test or nccl-tests output, or the Ascend profiler's folder"
    )
    raise InputError(Problem("is not a measurement that can be read", remedy, place=str(path)))


def read_runs(
    path: str | Path | None = None, *, hardware: str | None = None, changes: Mapping[str, Any] | None = None
) -> list[MeasuredRun]:
    """The training runs in a file. Without a file, the published runs that ship with the package."""
    found = read_measurements(path or shipped("runs.jsonl"), hardware=hardware, changes=changes)
    runs = [item for item in found if isinstance(item, MeasuredRun)]
    if not runs:
        raise InputError(Problem("holds timings and no training run", "calibrate on it instead", place=str(path)))
    return runs
