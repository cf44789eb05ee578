"""The output of nccl-tests and hccl_test. Only sizes and times are used: the bandwidths are rounded."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from pangusim.errors import InputError, Problem
from pangusim.spec.fields import MAX_DEVICES
from pangusim.spec.measurements import Collective, CollectiveTiming

_SPELLINGS: dict[Collective, str] = {
    "all_reduce": r"all[_ -]?reduce",
    "all_gather": r"all[_ -]?gather",
    "reduce_scatter": r"reduce[_ -]?scatter",
    "all_to_all": r"all[_ -]?(to|2)[_ -]?all|a2a",
    "send_recv": r"send[_ -]?recv|p2p",
}
_SHARDED = ("all_gather", "reduce_scatter", "all_to_all")
_ELEMENT_BYTES = {"float": 4, "half": 2, "bfloat16": 2, "double": 8, "int32": 4, "int8": 1, "uint8": 1}
_STUB_TIME_US = 1000.0

_N = r"\d{1,15}(?:\.\d*)?(?:e[+-]?\d\d?)?"
_PREFIX = r"\s*(?:\[[^\]]*\](?:<stdout>)?:?\s*|\d+:\s+)?"  # what mpirun and srun put before a line
_NCCL_ROW = re.compile(
    rf"{_PREFIX}(?P<size>\d{{1,15}})\s+(?P<count>\d{{1,15}})\s+(?P<type>[a-z]\w*)\s+(?:[a-z]+\s+)?(?:-1\s+)?"
    rf"(?P<time>{_N})\s+(?P<algbw>{_N})\s+(?P<busbw>{_N})\s+(?P<check>\S+)",
    re.IGNORECASE | re.ASCII,
)
_HCCL_ROW = re.compile(
    rf"{_PREFIX}(?P<size>\d{{1,15}})\s*\|\s*(?P<time>{_N})\s*\|\s*(?P<algbw>{_N})\s*(?:\|\s*(?P<check>\w*)|$)",
    re.IGNORECASE | re.ASCII,
)
_RANK = re.compile(r"#\s*Rank\s+(?P<rank>\d+)\s+(?:Group\s+(?P<group>\d+)\s)?.*?\bon\s+(?P<host>\S+)", re.IGNORECASE)
_PROGRAM = re.compile(r"\b([a-z_]{5,20})_(?:perf|test)(?:_mpi)?(?=\s+-|\s*$)", re.IGNORECASE)
_NEW_TEST = re.compile(r"nThread|Using devices|test starting|minbytes|data_size|mpirun", re.IGNORECASE)
_HEADER = re.compile(r"algbw\s+busbw|data_size.*alg_bandwidth", re.IGNORECASE)


class _Row(NamedTuple):
    size_bytes: float
    time_us: float
    algbw: float
    busbw: float | None
    shard_bytes: float | None
    """What the count column of nccl-tests amounts to."""


@dataclass
class _Test:
    """One run of a benchmark. A file may hold several."""

    rows: list[_Row] = field(default_factory=list)
    groups: dict[str, dict[str, str]] = field(default_factory=dict)
    """The host of each rank, by group. NCCL_TESTS_SPLIT runs one collective in each group at the same time."""
    program: str = ""
    command: str = ""
    dropped: int = 0

    @property
    def hosts(self) -> dict[str, str]:
        """The host of each rank of the first group, which is the one whose sizes the table has."""
        return next(iter(self.groups.values()), {})


def is_collective_log(text: str) -> bool:
    """Whether the text has the table header of nccl-tests or hccl_test."""
    return any(_HEADER.search(line[:400]) for line in text.split("\n"))


def _row(line: str) -> tuple[_Row, bool] | None:
    """A row of either table, and whether its result was right."""
    if found := _NCCL_ROW.match(line):
        element = _ELEMENT_BYTES.get(found["type"].lower())
        shard = element and element * float(found["count"])
        row = _Row(*(float(found[name]) for name in ("size", "time", "algbw", "busbw")), shard)  # type: ignore[call-arg]
        return row, not re.fullmatch(r"[1-9]\d*", found["check"])
    if found := _HCCL_ROW.match(line):
        row = _Row(float(found["size"]), float(found["time"]), float(found["algbw"]), None, None)
        return row, (found["check"] or "").lower() != "failed"
    return None


def _tests(text: str) -> list[_Test]:
    tests = [_Test()]
    for whole in text.split("\n"):
        line = whole[:400]
        if found := _row(line):
            row, right = found
            tests[-1].dropped += not right
            if right and row.size_bytes > 0 and row.time_us > 0:
                tests[-1].rows.append(row)
            continue
        if "NCCL INFO" in line:
            continue
        program = _PROGRAM.search(line)
        if tests[-1].rows and (_NEW_TEST.search(line) or (program and "concluded" not in line)):
            tests.append(_Test())
        if rank := _RANK.search(line):
            tests[-1].groups.setdefault(rank["group"] or "", {})[rank["rank"]] = rank["host"]
        elif program:
            tests[-1].program = program[1]
        if "mpirun" in line:
            tests[-1].command = line
    return [test for test in tests if test.rows]


def _refusal(path: Path, message: str, remedy: str) -> InputError:
    return InputError(Problem(message, remedy, place=str(path)))


def _named(text: str) -> Collective | None:
    found = [name for name, pattern in _SPELLINGS.items() if re.search(pattern, text, re.IGNORECASE)]
    return found[0] if len(found) == 1 else None


def _collective(test: _Test, path: Path, given: str | None, notify: Callable[[str], None]) -> Collective:
    names = ", ".join(_SPELLINGS)
    if stated := test.program or given:
        if name := _named(stated):
            return name
        raise _refusal(path, f"the collective {stated!r} is not modelled", f"measure one of: {names}")
    last = test.rows[-1]
    # Only an all-reduce has a bus bandwidth above its algorithm bandwidth.
    if (last.busbw or 0) > 1.2 * last.algbw > 0:
        return "all_reduce"
    if name := _named(path.name):
        notify(f"{path}: taken as {name}, from the file's name; `collective` overrides it")
        return name
    raise _refusal(path, "does not name its collective", f"give `collective`, one of: {names}")


def _option(command: str, pattern: str) -> int | None:
    found = re.search(rf"\s-{pattern}\s+(\d{{1,7}})\b", command)
    return int(found[1]) if found else None


def _ranks(test: _Test, path: Path, given: int | None, notify: Callable[[str], None]) -> int:
    if stated := len(test.hosts) or given:
        return stated
    last = test.rows[-1]
    launched = _option(test.command.split(test.program or "\n")[0], "np?")
    named = re.search(r"(?<![a-z\d])(\d{1,6})(?:x(?=[a-z])|[_-]?(?:npu|gpu|rank|p\b))", path.stem.lower())
    guesses = {
        "the command line": launched and launched * (_option(test.command, "g") or 1),
        "the count column": last.shard_bytes and round(last.size_bytes / last.shard_bytes),
        "the file's name": named and int(named[1]),
    }
    for origin, ranks in guesses.items():
        if isinstance(ranks, int) and ranks > 1:
            notify(f"{path}: taken as {ranks} ranks, from {origin}; `ranks` overrides it")
            return ranks
    raise _refusal(path, "does not say how many ranks took part", "give `ranks`, such as `ranks=8`")


def _timings(test: _Test, collective: Collective, ranks: int) -> list[CollectiveTiming]:
    per_node = _option(test.command, "p")
    nodes = len(set(test.hosts.values())) or (-(-ranks // per_node) if per_node else None)
    # hccl_test's size column is the shard in some versions; its bandwidth is always of the whole buffer.
    last = max(test.rows)
    moved = last.algbw * last.time_us * 1e3 / last.size_bytes
    whole = ranks if collective in _SHARDED and last.busbw is None and moved > ranks**0.5 else 1
    return [CollectiveTiming(collective, ranks, nodes, row.size_bytes * whole, row.time_us * 1e-6) for row in test.rows]


def read_collective_log(
    text: str, path: Path, ranks: int | None, collective: str | None, notify: Callable[[str], None]
) -> list[CollectiveTiming]:
    """The timings in a benchmark's output.

    The rank count and the collective are what the file states, or else `ranks` and `collective`, or else what can be
    inferred. `notify` is told of each inference.
    """
    tests, timings = _tests(text), []
    if not tests:
        raise _refusal(path, "has no timed row that passed its check", "give the benchmark's whole output")
    for test in tests:
        if all(row.time_us == _STUB_TIME_US and row.busbw is None for row in test.rows):
            message = "every time is 1000.00 us, which the HCCL simulator prints: it is not a measurement"
            raise _refusal(path, message, "run hccl_test on real devices")
        problems: list[Problem] = []
        try:
            name = _collective(test, path, collective, notify)
        except InputError as error:
            problems += error.problems
        try:
            count = _ranks(test, path, ranks, notify)
        except InputError as error:
            problems += error.problems
        if problems:
            raise InputError(*problems)
        if not 2 <= count <= MAX_DEVICES:
            raise _refusal(path, f"a collective of {count} ranks cannot be used", "measure 2 or more")
        if len(test.groups) > 1:
            nodes = len(set(test.hosts.values()))
            notify(f"{path}: split into {len(test.groups)} groups, each taken as {count} ranks on {nodes} nodes")
        if test.dropped:
            notify(f"{path}: left out {test.dropped} rows that failed their check")
        timings += _timings(test, name, count)
    return timings
