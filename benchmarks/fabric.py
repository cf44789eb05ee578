"""The fabric model's error against htsim, and its CPU time. Run: python benchmarks/fabric.py"""

import json
import time
from pathlib import Path

import numpy as np

from pangusim.fabric.case import load_case
from pangusim.io.documents import Document
from pangusim.network.hashing import busiest_uplink_share

CASES = Path(__file__).parent.parent / "tests" / "data" / "fabric_cases.jsonl"
LARGE_HOSTS = 512
QUEUE_PAIRS = np.array([1, 4, 8, 16, 32, 256])


def timed(case: dict[str, object]) -> tuple[float, float]:
    """The completion time in microseconds, and the CPU seconds to validate and simulate the case."""
    start = time.process_time()
    exchange = load_case(Document(case)).simulate()
    return exchange.completion_s * 1e6, time.process_time() - start


def against_htsim() -> None:
    rows = [json.loads(line) for line in CASES.read_text(encoding="utf-8").splitlines()]
    times_us, cpu_s = np.array([timed(row["case"]) for row in rows]).T
    errors = np.abs(times_us / [row["htsim"]["completion_us"] for row in rows] - 1)
    scored = np.array([row["scored"] for row in rows])
    for name, part in (("scored", errors[scored]), ("tail-drop", errors[~scored])):
        print(f"{len(part)} {name} cases: mean error {part.mean():.2%}, worst {part.max():.2%}")
    htsim_s = sum(row["htsim"]["cpu_s"] for row in rows)
    print(f"all cases: {cpu_s.sum():.2f} CPU s, {htsim_s / cpu_s.sum():.0f} times less than htsim")


def large_exchanges() -> None:
    weights = np.arange(1, LARGE_HOSTS + 1) ** -0.5
    demands = {
        "Zipf 0.5": np.tile(np.ceil(2**14 * weights / weights.sum()), (LARGE_HOSTS, 1)),
        "random": np.random.default_rng(0).integers(1, 64, (LARGE_HOSTS, LARGE_HOSTS)),
    }
    for name, demand in demands.items():
        for spines, balancing in ((32, "spray"), (8, "spray"), (32, "ecmp")):
            fabric = {"hosts_per_leaf": 32, "spines": spines, "link_gbps": 800, "buffer_bytes": 819520}
            _, cpu_s = timed(fabric | {"load_balancing": balancing, "demand_packets": demand.tolist()})
            print(f"{LARGE_HOSTS} hosts, {name}, {32 // spines}:1, {balancing}: {cpu_s:.2f} CPU s")


def ecmp_table() -> None:
    for connections, uplinks in ((8, 8), (24, 24), (8, 16)):
        slowdowns = np.maximum(connections * busiest_uplink_share(connections * QUEUE_PAIRS, uplinks), 1)
        cells = (f"{qps}: {slowdown:.2f}" for qps, slowdown in zip(QUEUE_PAIRS, slowdowns, strict=True))
        print(
            f"ECMP slowdown of {connections} connections on {uplinks} uplinks, by queue pairs:",
            *cells,
            sep="  ",
        )


if __name__ == "__main__":
    against_htsim()
    large_exchanges()
    ecmp_table()
