"""CPU time and size of the Chrome trace of a 16-stage, 120-micro-batch step."""

import time
from pathlib import Path

from pangusim import load_scenario
from pangusim.formats.chrome_trace import chrome_trace

PANGU = Path(__file__).parent.parent / "examples" / "pangu-ultra-moe.yaml"
PLANS = {
    "2 chunks, EP overlap": {},
    "2 chunks, no EP overlap": {"plan.overlap": ["dp"]},
    "4 chunks, no EP overlap": {"plan.overlap": ["dp"], "plan.vpp": 4, "plan.layout": None},
}

for name, changes in PLANS.items():
    scenario = load_scenario(PANGU, {"training.global_batch": 120 * 96} | changes)
    start_s = time.process_time()
    size_bytes = len(chrome_trace(scenario))
    print(f"{name:24} {time.process_time() - start_s:.2f} s  {size_bytes / 1e6:.1f} MB")
