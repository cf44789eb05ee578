"""CPU time of a ten-point what-if and of a capacity search, on the Pangu job.

python benchmarks/whatif.py
"""

import time
from pathlib import Path

from pangusim import load_scenario, plan_capacity, what_if

JOB = Path(__file__).parent.parent / "examples" / "pangu-job.yaml"
AXES = {"cluster.scale.scale_out_bandwidth": [0.25, 0.5, 1, 2, 4], "cluster.scale.memory_capacity": [1, 1.5]}


def main():
    scenario, start = load_scenario(JOB), time.process_time()
    rows = what_if(scenario, vary=AXES, jobs=1).rows
    print(f"whatif, {len(rows)} points: {time.process_time() - start:.1f} CPU seconds", flush=True)
    start = time.process_time()
    tried = plan_capacity(scenario, tokens="15T", deadline="60d", jobs=1).tried
    print(f"capacity, 15T tokens in 60 days, {len(tried)} sizes: {time.process_time() - start:.1f} CPU seconds")


if __name__ == "__main__":
    main()
