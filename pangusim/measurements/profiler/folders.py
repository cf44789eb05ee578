"""Finding the files of a profile, and reading them rank by rank."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pangusim.errors import InputError, Problem
from pangusim.io.access import is_readable, note_input
from pangusim.io.files import is_file, open_input, read_text
from pangusim.io.tables import MAX_TABLE_BYTES
from pangusim.measurements.profiler.communication import add_metadata, read_communication
from pangusim.measurements.profiler.records import RankProfile
from pangusim.measurements.profiler.summaries import read_cluster_trace, read_op_statistic, read_step_trace
from pangusim.progress import Progress, no_progress

MAX_ENTRIES = 1_000_000
"""A folder with more files than this below it is refused."""
_NAMES = {
    "kernel_details": r".*kernel_details.*\.csv",
    "op_summary": r".*op_summary.*\.csv",
    "op_statistic": r".*op_statistic.*\.csv",
    "cluster_trace": r".*cluster_step_trace_time.*\.csv",
    "step_trace": r".*step_trace_time.*\.csv",
    "communication": r"(?!.*(?:cluster|matrix|group)).*communication.*\.json",
}
"""The files that are looked for in a folder."""
_CONTENTS = {
    "communication": (r'"Communication (Time|Bandwidth) Info"|"collective"\s*:\s*\{',),
    "cluster_trace": (r"\bIndex\b", r"\bType\b", r"\bComputing\b", "Overlapped"),
    "step_trace": (r"\bComputing\b", "Overlapped"),
    "op_summary": (r"Task[ _]Duration[\W_]*us",),
    "kernel_details": (r"(^|[,;\t|])\W{0,4}Duration[\W_]*us\b",),
    "op_statistic": (r"OP[ _]Type", r"Total[ _]Time"),
}
"""The patterns by which a file that is named directly is recognised, whatever it is called."""
_HEAD_BYTES = 8192
_OUTPUT_FOLDERS = ("ASCEND_PROFILER_OUTPUT", "mindstudio_profiler_output")
_RANK = re.compile(r"(?<![a-z])rank[_-]?(\d{1,7})(?!\d)", re.IGNORECASE)
_GIVE = (
    "give the profiler's folder, or its kernel_details.csv, op_summary, op_statistic.csv, step_trace_time.csv or "
    "communication.json"
)


@dataclass
class _RankFiles:
    profile: RankProfile
    by_kind: dict[str, list[Path]] = field(default_factory=dict)


def file_kind(path: Path) -> str | None:
    """Which of the profiler's files this is, from how it starts. None if it is none of them."""
    with open_input(path) as file:
        head = file.read(_HEAD_BYTES)
    text = head.replace(b"\0", b"").replace(b"\xc2\xa0", b" ").decode("ascii", errors="ignore")  # also from UTF-16
    for kind, patterns in _CONTENTS.items():
        if all(re.search(pattern, text, re.IGNORECASE | re.MULTILINE) for pattern in patterns):
            return kind
    return None


def _files_in(folder: Path) -> Iterator[tuple[str, Path]]:
    entries, seen = 0, set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        if (entries := entries + len(names) + 1) > MAX_ENTRIES:
            raise InputError(Problem(f"holds over {MAX_ENTRIES:,} files", _GIVE, place=str(folder)))
        for name in sorted(names):
            kind = next((kind for kind, pattern in _NAMES.items() if re.fullmatch(pattern, name)), None)
            if kind and not name.startswith((".", "~")):
                yield kind, Path(parent, name)


def _files(path: Path) -> list[tuple[str, Path]]:
    if is_readable(path) and os.path.isdir(path):
        if found := list(_files_in(path)):
            return found
        remedy = f"{_GIVE}. Raw or database output must first be exported as text, with torch_npu's analyse()"
        raise InputError(Problem("holds no output of the Ascend profiler", remedy, place=str(path)))
    if kind := file_kind(path):
        return [(kind, path)]
    read_text(path, MAX_TABLE_BYTES)  # a file that is not text gets its own message
    raise InputError(Problem("is not an output of the Ascend profiler", _GIVE, place=str(path)))


def _rank_folder(file: Path) -> Path:
    """The folder of the rank that wrote a file. torch_npu's holds msprof's, so a rank can have both tables."""
    folder = Path(os.path.abspath(file)).parent
    if folder.name not in _OUTPUT_FOLDERS:
        return folder
    folder = folder.parent
    return folder.parent if folder.parent.name.endswith(("_ascend_pt", "_ascend_ms")) else folder


def _identified(folder: Path, rank_in_name: int | None) -> RankProfile:
    """A rank's number is in its files' names, its metadata or the name of its profiler_info file or folder."""
    profile = RankProfile(str(folder), rank_in_name)
    if rank_in_name is not None:
        return profile
    if named := _RANK.search(folder.name) or _RANK.fullmatch(folder.parent.name):
        profile.rank = int(named[1])
    if is_file(metadata := folder / "profiler_metadata.json"):
        add_metadata(profile, metadata)
        profile.files.append(metadata)
    for info in folder.glob("profiler_info_*.json"):
        if numbered := re.fullmatch(r"profiler_info_(\d{1,7})", info.stem):
            profile.rank = int(numbered[1])
    return profile


def _by_rank(files: Sequence[tuple[str, Path]], notify: Callable[[str], None]) -> list[_RankFiles]:
    by_folder: dict[tuple[Path, int | None], dict[str, list[Path]]] = defaultdict(dict)
    for kind, path in files:
        if kind != "cluster_trace":
            named = _RANK.search(path.name)
            by_folder[_rank_folder(path), int(named[1]) if named else None].setdefault(kind, []).append(path)
    ranks: dict[object, _RankFiles] = {}
    for place, by_kind in sorted(by_folder.items(), key=str):
        profile = _identified(*place)
        if (key := place if profile.rank is None else profile.rank) in ranks:
            notify("some ranks were profiled more than once, and the last folder of each, by name, is read")
        ranks[key] = _RankFiles(profile, by_kind)
    for kind, path in files:
        if kind == "cluster_trace":
            for rank, times in read_cluster_trace(path).items():
                profile = ranks.setdefault(rank, _RankFiles(RankProfile(str(path), rank))).profile
                profile.times = times
                profile.files.append(path)
    return list(ranks.values())


def _chosen(paths: list[Path], notify: Callable[[str], None]) -> list[Path]:
    """One of a rank's files of one kind. msprof stamps each export with its time, and may cut it into slices."""
    last = max(paths)
    chosen = [path for path in paths if "_slice_" in path.name and "_slice_" in last.name] or [last]
    if len(chosen) < len(paths):
        notify(f"{last} is read in place of {len(paths) - 1} more like it; give each rank a folder of its own")
    return chosen


def _read_rank(files: _RankFiles, notify: Callable[[str], None]) -> RankProfile:
    profile = RankProfile(**vars(files.profile))  # a copy, so that the list of ranks does not keep every rank's kernels
    chosen = {kind: _chosen(paths, notify) for kind, paths in files.by_kind.items()}
    profile.files += [path for paths in chosen.values() for path in paths]
    if "step_trace" in chosen:
        profile.times = read_step_trace(chosen["step_trace"][0], notify)
    if "communication" in chosen:
        profile.traffic, profile.links = read_communication(chosen["communication"][0])
    if table := chosen.get("kernel_details") or chosen.get("op_summary"):
        from pangusim.measurements.profiler.kernel_table import add_kernel_table  # it loads pandas

        add_kernel_table(profile, table, notify)
    elif "op_statistic" in chosen:
        if not profile.times:
            notify("op_statistic.csv does not say how many steps it covers, so it is taken as one step")
        profile.kernels = read_op_statistic(chosen["op_statistic"][0], profile.times.steps if profile.times else 1)
    return profile


def read_ranks(
    paths: Sequence[Path], notify: Callable[[str], None], progress: Progress = no_progress
) -> Iterator[RankProfile]:
    """Yield each rank of the profile in these folders and files. Only one rank's tables are in memory at a time.

    `notify` is told what was assumed or left out, possibly more than once. `progress` counts ranks.
    """
    files = {os.path.abspath(file): (kind, file) for path in paths for kind, file in _files(path)}
    for file in files:  # also those that a fuller table makes needless
        note_input(file)
    ranks = _by_rank(list(files.values()), notify)
    for done, rank in enumerate(ranks):
        progress(done, len(ranks))
        yield _read_rank(rank, notify)
    progress(len(ranks), len(ranks))
