"""Scaling efficiency of GPT-3 175B on the Ascend 910B2, beside MindSpeed-LLM's published trend.

    python benchmarks/scaling.py gpt3_175b_scaling.csv

The file has the columns npus, linearity and mfu; reports/scaling.md says where it comes from. Prints a
Markdown table. The plan and batch behind the trend are not published, so two batches are shown.
Both use MindSpeed-LLM's own 128-NPU script, repeated over data-parallel replicas.
"""

import csv
import json
import sys
import time

from pangusim import estimate, load_scenario
from pangusim.io.files import read_text, shipped

RUN = "msl-gpt3-175b-2k"


def tokens_per_device_s(base, replicas, batch_per_replica):
    changes = {
        "cluster.devices": base.cluster.devices * replicas,
        "training.global_batch": batch_per_replica * replicas,
    }
    result = estimate(load_scenario(base, changes))
    return result.tokens_per_s / changes["cluster.devices"]


def main(path):
    runs = map(json.loads, read_text(shipped("runs.jsonl")).splitlines())
    base = load_scenario(next(run for run in runs if run["id"] == RUN)["scenario"])
    batch, start = base.training.global_batch, time.process_time()
    first = tokens_per_device_s(base, 1, batch)
    small_first = tokens_per_device_s(base, 1, batch // 8)
    print(f"| NPUs | Published | Ours, {batch:,} sequences a replica | Ours, {batch // 8} a replica |")
    print("|---:|---:|---:|---:|")
    for row in csv.DictReader(read_text(path).splitlines()):
        npus = int(row["npus"])
        replicas = round(npus / base.cluster.devices)
        ours = replicas * base.cluster.devices
        large, small = (tokens_per_device_s(base, replicas, size) for size in (batch, batch // 8))
        size = f"{npus:,}" + (f" (ours {ours:,})" if ours != npus else "")
        print(f"| {size} | {float(row['linearity']):.1%} | {large / first:.1%} | {small / small_first:.1%} |")
    print(f"{time.process_time() - start:.1f} CPU seconds", file=sys.stderr)


if __name__ == "__main__":
    main(sys.argv[1]) if len(sys.argv) == 2 else sys.exit(__doc__)
