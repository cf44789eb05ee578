"""CPU time and memory of estimates and plan searches, as the Markdown table of docs/speed.md.

python benchmarks/speed.py   # about two minutes

Each part runs in a process of its own, with one BLAS thread.
"""

import json
import os
import random
import resource
import statistics
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import pangusim
from pangusim.formats.chrome_trace import chrome_trace
from pangusim.io.files import shipped
from pangusim.planner.ranking import rank_plans
from pangusim.search.grid import Grid
from pangusim.search.space import load_space
from pangusim.step.retiming import Retimer

EXAMPLES = Path(__file__).parent.parent / "examples"
WARMING, MEASURED = 200, 40  # architectures
BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def cpu_s(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def warm_s(work, repeats):
    """The median, after one call that fills the caches."""
    work()
    return statistics.median(cpu_s(work) for _ in range(repeats))


def peak_mb(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss * BYTES_PER_RSS_UNIT / 1e6


def deepseek():
    runs = map(json.loads, shipped("runs.jsonl").read_text(encoding="utf-8").splitlines())
    return pangusim.load_scenario(next(run for run in runs if run["id"] == "deepseek-v3-h800-001")["scenario"])


def estimates():
    job = deepseek()
    times = job.cluster.devices, job.training.global_batch
    large = pangusim.load_scenario(job, {"cluster.devices": 64 * times[0], "training.global_batch": 64 * times[1]})
    for scenario, what in ((job, "one estimate of run `deepseek-v3-h800-001`, warm"), (large, None)):
        time_s = warm_s(lambda scenario=scenario: pangusim.estimate(scenario), 21)
        what = what or f"the same plan on {scenario.cluster.devices:,} devices"
        yield what, f"{time_s * 1e3:.1f} ms", peak_mb()


def command():
    def children_s():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    program, times_s = Path(sys.executable).with_name("pangusim"), []
    for _ in range(5):
        before_s = children_s()
        subprocess.run([program, "estimate", EXAMPLES / "pangu-ultra-moe.yaml"], check=True, capture_output=True)
        times_s.append(children_s() - before_s)
    time_s = statistics.median(times_s)
    yield (
        "`pangusim estimate`, the whole process",
        f"{time_s:.2f} s",
        peak_mb(resource.RUSAGE_CHILDREN),
    )


def plans():
    job = deepseek().freed(["all"])
    first_s = cpu_s(lambda: pangusim.best_plans(job))
    yield "the ten best plans for that job, every key free, first call", f"{first_s:.1f} s", peak_mb()
    yield "the same, warm", f"{warm_s(lambda: pangusim.best_plans(job), 3):.2f} s", peak_mb()
    best_s = warm_s(lambda: pangusim.best_plans(job, top=1), 3)
    yield "the best plan alone, refined, warm", f"{best_s:.2f} s", peak_mb()

    found = rank_plans(job, refine=False)
    search_s = warm_s(lambda: rank_plans(job, refine=False), 3)
    what = f"plans screened one by one (own costs, bound and memory): {found.screened:,}"
    yield what, f"{float(f'{found.screened / search_s:.2g}'):,.0f} a second", peak_mb()
    retimer = Retimer(deepseek())
    timer, terms_s = retimer.timer(retimer.assignment), retimer.costs.terms_s
    timing_s = warm_s(lambda: [timer.timeline(terms_s, compiled=True) for _ in range(200)], 3) / 200
    what = f"exact timings of that run's schedule (the search needed {found.timed})"
    yield what, f"{round(1 / timing_s, -2):,.0f} a second", peak_mb()


def architectures():
    grid, rng = Grid(load_space("pangu-ultra-moe")), random.Random(0)
    points = filter(grid.admits, map(grid.point, rng.sample(range(grid.size), grid.size)))
    times_s = [
        cpu_s(lambda point=point: rank_plans(grid.scenario(grid.values(point)), top=1, refine=False))
        for point in islice(points, WARMING + MEASURED)
    ]
    for what, part in (
        (f"one architecture of `pangu-ultra-moe`: mean of the first {WARMING}", times_s[:WARMING]),
        (f"mean of the next {MEASURED}", times_s[WARMING:]),
    ):
        yield what, f"{statistics.mean(part):.2f} s", peak_mb()


def trace():
    changes = {"training.global_batch": 120 * 48 * 2}  # dp 48, and micro-batches of 2
    job, made = pangusim.load_scenario(EXAMPLES / "pangu-ultra-moe.yaml", changes), []
    step = pangusim.estimate(job)
    time_s = cpu_s(lambda: made.append(chrome_trace(job)))
    what = f"the trace of a {step.plan.pp}-stage, {step.micro_batches}-micro-batch step"
    yield what, f"{time_s:.2f} s, {len(made[0]) / 1e6:.1f} MB", peak_mb()


def what_if():
    job = pangusim.load_scenario(EXAMPLES / "pangu-job.yaml")
    axes = {"cluster.scale.scale_out_bandwidth": [0.5, 0.75, 1.5, 2, 4], "cluster.scale.compute": [1.25, 1.5]}
    time_s = cpu_s(lambda: pangusim.what_if(job, vary=axes))
    yield "a ten-point what-if on `examples/pangu-job.yaml`, first call", f"{time_s:.1f} s", peak_mb()


PARTS = {part.__name__: part for part in (estimates, command, plans, architectures, trace, what_if)}


def main():
    print("| Work | CPU time | Peak memory |\n|---|---|---|", flush=True)
    one_thread = os.environ | {f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL")}
    for name in PARTS:
        subprocess.run([sys.executable, __file__, name], check=True, env=one_thread)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        main()
    else:
        for what, measured, memory_mb in PARTS[sys.argv[1]]():
            print(f"| {what} | {measured} | {memory_mb:.0f} MB |", flush=True)
