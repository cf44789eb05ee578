"""One step as a Chrome trace, which Perfetto opens."""

import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pangusim.io.files import write_file
from pangusim.io.units import GIB
from pangusim.spec.loading import ScenarioSource, as_scenario
from pangusim.step.layer_timeline import STREAMS, Span
from pangusim.step.tracks import TRACKS, step_tracks

_Event = dict[str, object]
_LAYER_PID, _FIRST_RANK_PID = 1, 2


def _microseconds(time_s: float) -> int:
    return round(time_s * 1e6)


def _process(pid: int, name: str, tracks: Sequence[str], spans: Iterable[Span]) -> Iterator[_Event]:
    """Yield the events that name a process and its tracks, and then one event for each span that takes time."""
    yield {"ph": "M", "pid": pid, "name": "process_name", "args": {"name": name}}
    yield {"ph": "M", "pid": pid, "name": "process_sort_index", "args": {"sort_index": pid}}
    tids = {track: 10_000 + 10 * pid + index for index, track in enumerate(tracks)}  # thread ids are global in Perfetto
    for track, tid in tids.items():
        yield {"ph": "M", "pid": pid, "tid": tid, "name": "thread_name", "args": {"name": track}}
    free_us: dict[str, int] = defaultdict(int)
    for span in spans:
        # The format does not allow a track's events to overlap, so one starts later if the one before still runs.
        start_us, end_us = max(_microseconds(span.start_s), free_us[span.track]), _microseconds(span.end_s)
        if end_us > start_us:
            free_us[span.track] = end_us
            event: _Event = {"ph": "X", "pid": pid, "tid": tids[span.track], "ts": start_us, "dur": end_us - start_us}
            yield event | ({"name": span.name, "cat": span.kind} if span.kind else {"name": span.name})


def chrome_trace(scenario: ScenarioSource) -> str:
    """Return the trace of one step as JSON: a process for one layer's operators, then one for each pipeline rank."""
    step = step_tracks(as_scenario(scenario))
    shown = "a forward overlapped with a backward" if step.layer.overlapped else "a forward and a backward"
    title = f"Operators of one layer on rank {step.layer.rank}: {shown}"
    events = list(_process(_LAYER_PID, title, STREAMS, step.layer.spans))
    digits = len(str(len(step.ranks) - 1))
    for rank, tracks in enumerate(step.ranks):
        pid = _FIRST_RANK_PID + rank
        events += _process(pid, f"Pipeline rank {rank:0{digits}}", TRACKS, tracks.spans)
        for time_s, size_bytes in tracks.memory:
            value = {"GiB": round(size_bytes / GIB, 4)}
            events.append({"ph": "C", "pid": pid, "ts": _microseconds(time_s), "name": "memory", "args": value})
    about = {"plan": step.plan.summary(), "step_time_s": step.step_time_s}
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}, separators=(",", ":"))


def write_trace(scenario: ScenarioSource, path: str | Path) -> None:
    """Write one step of the scenario's plan to `path`, as a Chrome trace that https://ui.perfetto.dev opens."""
    write_file(path, chrome_trace(scenario))
