"""Ranking and out-of-memory calls on Aleph Alpha's measured sweep, which no constant was fitted to."""

import json

from scipy.stats import spearmanr
from support import THIRD_PARTY, needs_third_party

from pangusim import estimate, load_scenario


@needs_third_party
def test_a_measured_sweep_of_plans():
    sweep = json.loads((THIRD_PARTY / "plan_sweep" / "llama_65b_128_a100.json").read_text())
    rows = []
    for tp, pp, micro_batch, split, measured_s in sweep["rows"]:
        layout = "E" + "|".join(["t" * (80 // pp)] * pp) + "L"
        plan = {"tp": tp, "pp": pp, "micro_batch": micro_batch, "sequence_parallel": split, "layout": layout}
        rows.append((estimate(load_scenario(sweep["scenario"] | {"plan": plan})), measured_s))
    ran = [(result, measured_s) for result, measured_s in rows if measured_s]

    assert sum(result.fits == bool(measured_s) for result, measured_s in rows) / len(rows) >= 0.88
    assert spearmanr([result.step_time_s for result, _ in ran], [time_s for _, time_s in ran])[0] >= 0.65
    _, picked_s = min((row for row in rows if row[0].fits), key=lambda row: row[0].step_time_s)
    assert picked_s <= 1.06 * min(measured_s for _, measured_s in ran)
