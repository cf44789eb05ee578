"""Wall and CPU time of the worked example: Qwen3-235B through three phases on A2, A3 and H800, under a budget.

python benchmarks/capacity.py [REPORT]
"""

import os
import sys
import time
from pathlib import Path

from pangusim import compare_clusters
from pangusim.report.compare import sentences

PROGRAMME = Path(__file__).parent.parent / "examples" / "programme"


def main():
    start_s, planned = time.perf_counter(), []
    scenarios = [PROGRAMME / f"{name}.yaml" for name in ("a2", "a3", "h800")]
    result = compare_clusters(scenarios, budget="6M", jobs=2, progress=lambda done, _: planned.append(done))
    wall_s, cpu_s = time.perf_counter() - start_s, sum(os.times()[:4])
    print(*sentences(result), sep="\n")
    print(f"{max(planned)} plan searches on 2 workers: {wall_s:.0f} s, {cpu_s:.0f} CPU seconds")
    if sys.argv[1:]:
        result.write_report(sys.argv[1])


if __name__ == "__main__":
    main()
