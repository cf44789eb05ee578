"""How often `diagnose` names a planted fault first, and the time and memory that it takes on a large profile.

python -m benchmarks.diagnose faults [SEEDS]
python -m benchmarks.diagnose size [GIGABYTES]
"""

import csv
import json
import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from pangusim import diagnose_run
from tools.simulated_profile import FAULTS, JOBS, KERNEL_COLUMNS, names_the_fault, write_profile

RANKS = 64
COUNTERS = ["123.456"] * 32  # a real row has as many columns of hardware counters
COLLECTIVE_SHARE = 0.1


def faults(seeds=10):
    for fault in (None, *FAULTS):
        named = []
        for name, job in JOBS.items():
            for seed in range(int(seeds) if fault != "skewed_routing" or "ep" in job["plan"] else 0):
                with tempfile.TemporaryDirectory() as folder:
                    planted = write_profile(folder, job, fault, seed)
                    named.append(names_the_fault(result := diagnose_run(job, folder), planted))
                if not named[-1]:
                    print(f"  missed {planted} in {name}: {[finding.title for finding in result.findings]}")
        print(f"{fault or 'healthy'}: {sum(named)} of {len(named)}", flush=True)


def _enlarge(output, size_bytes, random):
    """Repeat a rank's step until its files have this size. Each grouped GEMM gets a number of tokens of its own."""
    with open(table := output / "kernel_details.csv", newline="") as file:
        rows = list(csv.reader(file))[1:]
    start, inputs, outputs = map(KERNEL_COLUMNS.index, ("Start Time(us)", "Input Shapes", "Output Shapes"))
    step_us, step = float(rows[-1][start]) + float(rows[-1][start + 1]) - float(rows[0][start]), 0
    with open(table, "w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*KERNEL_COLUMNS, *(f"counter {index}" for index in range(len(COUNTERS)))])
        while file.tell() < size_bytes * (1 - COLLECTIVE_SHARE):
            step += 1
            for _, *cells in rows:
                row = [step, *cells, *COUNTERS]
                row[start] = f"{float(row[start]) + step * step_us:.3f}\t"
                if "GroupedMatmul" in row:
                    tokens = row[inputs].strip('"').split(",")[0]
                    own = f"{int(tokens) + random.integers(-500, 500)},"
                    row[inputs], row[outputs] = (row[cell].replace(f"{tokens},", own) for cell in (inputs, outputs))
                writer.writerow(row)
    calls = (path := output / "communication.json").read_text()
    steps = range(int(size_bytes * COLLECTIVE_SHARE / len(calls)))
    path.write_text(json.dumps(dict.fromkeys((f"step{step}" for step in steps), json.loads(calls)["step1"])))


def size(gigabytes=2):
    job = JOBS["MoE, pp 2 and ep 4"]
    job = job | {"cluster": job["cluster"] | {"devices": RANKS}, "training": job["training"] | {"global_batch": 128}}
    with tempfile.TemporaryDirectory() as folder:
        write_profile(folder, job)
        for output in Path(folder).glob("*/ASCEND_PROFILER_OUTPUT"):
            _enlarge(output, float(gigabytes) * 1e9 / RANKS, np.random.default_rng())
        total_bytes = sum(path.stat().st_size for path in Path(folder).rglob("*.*"))
        start_s, start_cpu_s, reports = time.perf_counter(), time.process_time(), []
        result = diagnose_run(job, folder, progress=lambda done, total: reports.append(done))
        cpu_s, wall_s = time.process_time() - start_cpu_s, time.perf_counter() - start_s
    peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    print(f"{len(result.ranks)} ranks, {total_bytes / 1e9:.2f} GB: {wall_s:.0f} s ({cpu_s:.0f} s of CPU)")
    print(f"peak memory {peak_mb:.0f} MB, {len(reports)} progress reports, {result.matched_share:.0%} matched")


if __name__ == "__main__":
    {"faults": faults, "size": size}[sys.argv[1]](*sys.argv[2:])
