"""The work that speed.py times. It runs under this tree and under the release, so it uses only released names.

python benchmarks/speed_work.py PART   # prints {name of a row: [CPU seconds, peak MB]} as JSON
"""

import json
import resource
import statistics
import sys
import time
from importlib.resources import files

import pangusim

BYTES_PER_RSS_UNIT = 1 if sys.platform == "darwin" else 1024


def cpu_s(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def warm_s(work, repeats):
    """The median, after one call that fills the caches."""
    work()
    return statistics.median(cpu_s(work) for _ in range(repeats))


def deepseek(changes=None, *, with_plan=True):
    lines = (files("pangusim") / "data" / "runs.jsonl").read_text(encoding="utf-8").splitlines()
    job = next(run for run in map(json.loads, lines) if run["id"] == "deepseek-v3-h800-001")["scenario"]
    job = job if with_plan else {key: value for key, value in job.items() if key != "plan"}
    return pangusim.load_scenario(job, {"software.framework": "any"} | (changes or {}))


def estimates():
    job = deepseek()
    larger = {"cluster.devices": 64 * job.cluster.devices, "training.global_batch": 64 * job.training.global_batch}
    for name, changes in (("a whole estimate with its JSON, warm", {}), ("the same on 131,072 devices", larger)):
        jobs = iter([deepseek(changes | {"training.seq_len": 4096 + 64 * step}) for step in range(32)])
        yield name, warm_s(lambda jobs=jobs: json.dumps(pangusim.estimate(next(jobs)).to_dict()), 31)


def plans():
    job = deepseek(with_plan=False)
    yield "the ten best plans, cold", cpu_s(lambda: pangusim.best_plans(job))
    yield "the ten best plans, warm", warm_s(lambda: pangusim.best_plans(job), 9)
    yield "the best plan (`top=1`), warm", warm_s(lambda: pangusim.best_plans(job, top=1), 15)


def large_plans():
    changes = {"cluster.devices": 131_072, "training.global_batch": 64 * 15_360}
    job = deepseek(changes, with_plan=False)
    yield "the ten best plans on 131,072 devices, warm", warm_s(lambda: pangusim.best_plans(job), 5)


def long_plans():
    job = deepseek({"training.global_batch": 32 * 15_360}, with_plan=False)
    yield "the ten best plans with 32 times the batch, cold", cpu_s(lambda: pangusim.best_plans(job))
    yield "the ten best plans with 32 times the batch, warm", warm_s(lambda: pangusim.best_plans(job), 3)


PARTS = {part.__name__: part for part in (estimates, plans, large_plans, long_plans)}


def peak_mb(usage):
    return usage.ru_maxrss * BYTES_PER_RSS_UNIT / 1e6


if __name__ == "__main__":
    rows = PARTS[sys.argv[1]]()
    print(json.dumps({name: [time_s, peak_mb(resource.getrusage(resource.RUSAGE_SELF))] for name, time_s in rows}))
