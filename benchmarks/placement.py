"""Expert placement on 28 cases of real loads, against the recorded results of DeepSeek's EPLB.

    python benchmarks/placement.py FOLDER

FOLDER holds the load files, which are other people's data: reports/placement-solver.md says where they come from.
"""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np

from pangusim.experts.arrays import device_loads, imbalance
from pangusim.experts.loads import read_loads
from pangusim.experts.local_search import duplicates
from pangusim.experts.solver import place

CASES = Path(__file__).parent.parent / "tests" / "data" / "placement_cases.jsonl"


def record(counts, where):
    """A slice such as `[9]` names one record of a file. Any other means its only one."""
    index = re.search(r"\[(\d+)\]", where)
    return counts[int(index[1]) if index else 0]


def main(folder):
    rows = []
    print(f"{'case':34}    EPLB    ours   bound  EPLB later  ours later  dupl.  EPLB s  ours s")
    for case in map(json.loads, CASES.read_text().splitlines()):
        counts = read_loads(folder / case["load_file"]).counts
        loads = record(counts, case["load_slice"])
        start = time.process_time()
        placement = place(loads, case["devices"], case["spare_slots"], case["groups"], case["nodes"])
        cpu_s = time.process_time() - start
        later = record(counts, case["later_slice"]) if "later_slice" in case else loads * np.nan
        ours, ours_later = (imbalance(device_loads(scored, placement)) for scored in (loads, later))
        figures = case["eplb"], ours, case["lower_bound"], case.get("eplb_on_later", np.nan), ours_later
        rows.append((*figures, duplicates(placement).any(axis=2).mean(), case["eplb_cpu_s"], cpu_s))
        show(case["id"], rows[-1])
    table = np.array(rows)
    show("mean, and CPU seconds in all", (*np.nanmean(table[:, :6], axis=0), *table[:, 6:].sum(axis=0)))
    print(f"worse than EPLB in {(table[:, 1].round(4) > table[:, 0]).sum()} of {len(table)} cases")


def show(name, row):
    print("{:34}{:8.4f}{:8.4f}{:8.4f}{:12.4f}{:12.4f}{:7.1%}{:8.2f}{:8.2f}".format(name, *row))


if __name__ == "__main__":
    main(Path(sys.argv[1])) if len(sys.argv) == 2 else sys.exit(__doc__)
