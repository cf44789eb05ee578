"""CPU time against the last release, and plan quality beside time. It writes the tables of docs/speed.md.

python benchmarks/speed.py                 # every table but the large search's; about a quarter of an hour
python benchmarks/speed.py plans quality   # some of: plans, quality, search
python benchmarks/speed.py large_search    # 10,000 architectures; about half an hour

It needs a git clone, from which it unpacks the release. The two versions run at the same time, so that whatever else
the machine is doing slows both alike.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tarfile
import tempfile
import time
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import yaml
from speed_work import PARTS, peak_mb

import pangusim
from pangusim.planner.ranking import rank_plans

HERE = Path(__file__).resolve().parent
ROOT, RELEASE = HERE.parent, "c50134f"
WIDE_TOP = 40  # plans; refining this many shows what the usual ten miss
ROUNDS = 5  # of new processes; on a shared machine, the same work can take half as long again in the next one


def unpack_release(folder):
    archive = folder / "release.tar"
    subprocess.run(["git", "archive", "-o", archive, RELEASE], cwd=ROOT, check=True)
    with tarfile.open(archive) as files:
        files.extractall(folder / "release", filter="data")
    return folder / "release"


def start(tree, *arguments):
    """Start Python on the package in `tree`, with one BLAS thread."""
    settings = {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")} | {"PYTHONPATH": str(tree)}
    return subprocess.Popen([sys.executable, *arguments], cwd=tree, env=os.environ | settings, stdout=subprocess.PIPE)


def finish(process):
    """The output of a process, and what it and its workers used."""
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{process.args} failed")
    return output, usage


def compile_kernels(trees):
    """Let Numba fill its cache on disk, as the first use after an install does."""
    for process in [start(tree, "-m", "pangusim", "plan", "examples/small-moe.yaml") for tree in trees]:
        finish(process)


def comparison(rows):
    """A table from {work: [(CPU seconds, peak MB) under the release, and now]}."""

    def shown(seconds):
        return f"{seconds * 1e3:.1f} ms" if seconds < 0.1 else f"{seconds:.{2 if seconds < 10 else 0}f} s"

    yield f"| Work | {RELEASE} | Now | Times faster | Peak memory now |\n|---|--:|--:|--:|--:|"
    for name, ((before_s, _), (now_s, memory_mb)) in rows.items():
        yield f"| {name} | {shown(before_s)} | {shown(now_s)} | {before_s / now_s:.1f} | {memory_mb:,.0f} MB |"


def plans(trees):
    rounds = defaultdict(list)
    for _, part in product(range(ROUNDS), PARTS):
        processes = [start(tree, HERE / "speed_work.py", part) for tree in trees]
        before, now = (json.loads(finish(process)[0]) for process in processes)
        for name in now:
            rounds[name].append([before[name], now[name]])
    return comparison({name: np.median(figures, axis=0) for name, figures in rounds.items()})


def search(trees, trials=300, jobs=1):
    release, processes = trees[0], []
    space = yaml.safe_load((release / "search_spaces" / "pangu-ultra-moe.yaml").read_text(encoding="utf-8"))
    space["software"]["framework"] = "any"
    (path := release / "space.json").write_text(json.dumps(space), encoding="utf-8")
    for number, tree in enumerate(trees):
        flags = f"--trials={trials}", f"--jobs={jobs}", f"--out={release / f'search-{trials}-{number}'}"
        processes.append(start(tree, "-m", "pangusim", "search", path, *flags))
    usages = [finish(process)[1] for process in processes]
    name = f"`search` of {trials:,} architectures with `--jobs {jobs}`, cold"
    return comparison({name: [(usage.ru_utime + usage.ru_stime, peak_mb(usage)) for usage in usages]})


def large_search(trees):
    return search(trees, trials=10_000, jobs=2)


def quality(_):
    yield f"| Job | Unrefined | `top=1` | `top=10` | `top={WIDE_TOP}` |\n|---|--:|--:|--:|--:|"
    for name, source in yaml.safe_load((HERE / "plan_jobs.yaml").read_text(encoding="utf-8")).items():
        job, cells = pangusim.load_scenario(source), []
        widest_s = rank_plans(job, top=WIDE_TOP).plans[0].step_time_s
        for effort in ({"top": 1, "refine": False}, {"top": 1}, {"top": 10}):
            start_s = time.process_time()
            gap = rank_plans(job, **effort).plans[0].step_time_s / widest_s - 1
            cells.append(f"{gap:+.2%} in {time.process_time() - start_s:.2f} s")
        yield f"| {name} | {' | '.join(cells)} | {widest_s:.2f} s a step |"


# A child's peak memory starts at its parent's, so the table that plans in this process comes last.
TABLES = {table.__name__: table for table in (plans, search, large_search, quality)}


def write(name, lines):
    """Put a table between its marks in the page."""
    page, marked = ROOT / "docs" / "speed.md", "\n".join([f"<!-- {name} -->", *lines, "<!-- end -->"])
    print(marked, flush=True)
    text = re.sub(
        rf"<!-- {name} -->.*?<!-- end -->", lambda _: marked, page.read_text(encoding="utf-8"), flags=re.DOTALL
    )
    page.write_text(text, encoding="utf-8")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tables", nargs="*", help=", ".join(TABLES))
    options = parser.parse_args()
    if unknown := set(options.tables) - set(TABLES):
        parser.error(f"there is no table {min(unknown)}")
    with tempfile.TemporaryDirectory() as folder:
        trees = unpack_release(Path(folder)), ROOT
        compile_kernels(trees)
        for name, table in TABLES.items():
            if name in (options.tables or TABLES.keys() - {"large_search"}):
                write(name, list(table(trees)))


if __name__ == "__main__":
    main()
