import json
from collections import defaultdict
from itertools import pairwise

import pytest
from support import ROOT

from pangusim import InputError, estimate, load_scenario
from pangusim.formats import chrome_trace
from pangusim.step import tracks

SMALL = ROOT / "examples" / "small-moe.yaml"
PLANS = {
    "alone": {"ep": 16, "tp": 2, "zero": 3, "overlap": ["dp"]},
    "EP overlap alone": {"ep": 16, "overlap": ["ep"], "recompute": "full"},
    "gpipe": {"pp": 4, "ep": 8, "schedule": "gpipe", "zero": 0},
    "1f1b": {"pp": 4, "ep": 4, "tp": 2, "cp": 2, "recompute": "full", "recompute_layers": [9, 6, 3, 0]},
    "interleaved": {"pp": 2, "vpp": 3, "ep": 16, "dispatcher": "hierarchical", "overlap": ["ep", "dp", "pp"]},
    "empty ranks": {"pp": 4, "ep": 8, "layout": "E|t*48||L"},
    "zb_h1": {"pp": 4, "ep": 8, "schedule": "zb_h1", "zero": 2, "swap": ["attention"]},
    "zb_v": {"pp": 4, "ep": 8, "schedule": "zb_v", "overlap": ["dp"], "placement": "dynamic"},
    "dualpipe": {"pp": 4, "ep": 8, "schedule": "dualpipe", "overlap": ["ep", "pp"]},
    "dualpipe_v": {"pp": 2, "ep": 16, "schedule": "dualpipe_v", "overlap": ["ep"], "recompute": ["permute"]},
}


class Trace:
    """Slices by (process, track) and memory by process, with the processes under their names."""

    def __init__(self, scenario):
        self.estimate = estimate(scenario)
        self.text = chrome_trace.chrome_trace(scenario)
        events = json.loads(self.text)["traceEvents"]
        process = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
        thread = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
        self.detail, *self.ranks = process.values()
        self.slices, self.memory = defaultdict(list), defaultdict(list)
        for event in events:
            if event["ph"] == "X":
                self.slices[process[event["pid"]], thread[event["tid"]]].append(event)
            elif event["ph"] == "C":
                self.memory[process[event["pid"]]].append(event["args"]["GiB"])

    def total_s(self, process, names, keep=lambda name: True):
        return sum(e["dur"] for track in names for e in self.slices[process, track] if keep(e["name"])) / 1e6


def traced(name):
    return Trace(load_scenario(SMALL, {f"plan.{key}": value for key, value in PLANS[name].items()}))


@pytest.fixture(scope="module", params=PLANS)
def step(request):
    return traced(request.param)


def test_slices_never_overlap_and_end_with_the_step(step):
    for slices in step.slices.values():
        assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in pairwise(slices))
    times = [(e["ts"], e["ts"] + e["dur"]) for slices in step.slices.values() for e in slices]
    assert min(times)[0] == 0
    assert max(end for _, end in times) == pytest.approx(step.estimate.step_time_s * 1e6, abs=1)


def test_memory_rises_to_each_ranks_peak_and_falls_back(step):
    for rank, stage in zip(step.ranks, step.estimate.stages, strict=True):
        memory, state_gib = step.memory[rank], stage.weights_gib + stage.gradients_gib + stage.optimizer_gib
        assert max(memory) == pytest.approx(stage.peak_memory_gib, abs=1e-3)
        assert memory[0] == memory[-1] == min(memory)
        assert state_gib - 1e-3 <= memory[0] <= state_gib + stage.buffers_gib + 1e-3


def test_ranks_are_as_busy_as_the_estimate_says(step):
    result = step.estimate
    straggler_factor = result.step_time_s / (result.step_time_s - result.breakdown_s["stragglers"])
    for rank, stage in zip(step.ranks, result.stages, strict=True):
        busy_s = step.total_s(rank, ["compute"], lambda name: name != "optimizer step")
        assert busy_s == pytest.approx(stage.busy_s * straggler_factor, rel=1e-3, abs=1e-4)


def test_one_f_one_b_has_its_published_order_and_its_traffic():
    step = traced("1f1b")
    first, last = ([e["name"] for e in step.slices[rank, "compute"]] for rank in step.ranks[::3])
    assert first[:7] == ["F0", "F1", "F2", "F3", "B0", "F4", "B1"]
    assert last[:4] == ["F0", "B0", "F1", "B1"] and last[-1] == "optimizer step"
    assert len(step.slices[step.ranks[0], "PP sends"]) == step.estimate.micro_batches
    assert [e["name"].split()[0] for e in step.slices[step.ranks[0], "DP traffic"]] == ["reduce", "gather"]
    assert {e["name"] for e in step.slices[step.ranks[0], "intra-node"]} == {
        "TP total",
        "CP total",
        "EP total",
    }
    assert {e["name"][0] for e in step.slices[step.detail, "compute"]} >= {"F", "I", "W"}


def test_the_operators_under_ep_overlap_run_side_by_side_and_fill_one_layer():
    step = traced("EP overlap alone")
    detail = [e for track in chrome_trace.STREAMS for e in step.slices[step.detail, track]]
    length_us = max(e["ts"] + e["dur"] for e in detail) - min(e["ts"] for e in detail)
    assert sum(e["dur"] for e in detail) > 1.05 * length_us
    assert {e["name"].split()[0] for e in detail} >= {"F", "I", "W", "recompute"}
    action = next(e for e in step.slices[step.ranks[0], "compute"] if e["cat"] == "forward and backward")
    assert 0.9 * action["dur"] < 48 * length_us < action["dur"]  # the rest is the embedding and the head


def test_16_stages_and_120_micro_batches_stay_under_10_mb():
    changes = {"training.global_batch": 120 * 96, "plan.overlap": ["dp"], "plan.vpp": 4, "plan.layout": None}
    step = Trace(load_scenario(ROOT / "examples" / "pangu-ultra-moe.yaml", changes))
    assert (len(step.ranks), step.estimate.micro_batches) == (16, 120)
    assert len(step.text) < 10e6


def test_an_endless_step_is_refused(monkeypatch):
    monkeypatch.setattr(tracks, "MAX_ACTIONS", 10)
    with pytest.raises(InputError, match="global_batch"):
        traced("gpipe")
