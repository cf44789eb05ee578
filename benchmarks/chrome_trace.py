"""CPU time and size of the Chrome trace of a 16-stage, 120-micro-batch step. Targets: 2 s and 10 MB."""

import time
from pathlib import Path

from pangusim import load_scenario
from pangusim.formats.chrome_trace import chrome_trace
from pangusim.step.simulation import Simulation

PANGU = Path(__file__).parent.parent / "examples" / "pangu-ultra-moe.yaml"
PLANS = {
    "2 chunks, paired": {},
    "2 chunks, not paired": {"plan.overlap": ["dp"]},
    "4 chunks, not paired": {"plan.overlap": ["dp"], "plan.vpp": 4, "plan.layout": None},
}

for name, changes in PLANS.items():
    scenario = load_scenario(PANGU, {"training.global_batch": 120 * 96} | changes)
    start_s = time.process_time()
    size_bytes = len(chrome_trace(Simulation(scenario)))
    print(f"{name:22} {time.process_time() - start_s:.2f} s  {size_bytes / 1e6:.1f} MB")
