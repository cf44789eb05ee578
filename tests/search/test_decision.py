"""What is recommended: no winner by a blind spot of the laws, deadlines, serving and attention designs."""

import math

import pytest
from support import ROOT

import pangusim
from pangusim.search import cutoffs
from pangusim.search.grid import Grid
from pangusim.search.sizes import sizes_of
from pangusim.search.space import load_space
from pangusim.spec.model_sources import load_model
from pangusim.step.goodput import DAY_S

TINY = ROOT / "tests" / "search" / "data" / "tiny.yaml"
SERVING = {"input_len": 512, "output_len": 128}
MLA = {"kv_lora_rank": 128, "qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 64}
FIXED_PLAN = {"plan.ep": 8, "plan.micro_batch": 2, "plan.overlap": [], "training.seq_len": 8192}
"""Sequences this long keep the tiny model's kernels, and not their launches, in charge of its speed."""
UNGUARDED = {
    "model": "deepseek-v3",
    "reference": "qwen3-235b-a22b",
    "vary": {
        "num_hidden_layers": [40, 60, 80],
        "hidden_size": [4096, 7168],
        "moe_intermediate_size": [1024, 2560],
        "num_attention_heads": [32, 64, 128],
    },
    "cluster": {"hardware": "cloudmatrix384", "devices": 2048},
    "training": {"seq_len": 4096, "global_batch": 8192},
}


def searched(folder, changes, **options):
    options = {"sampler": "exhaustive", "jobs": 1} | options
    return pangusim.search_architectures(TINY, folder, changes=FIXED_PLAN | changes, **options)


def admitted(grid):
    return list(filter(grid.admits, map(grid.values, map(grid.point, range(grid.size)))))


def test_a_space_without_limits_keeps_to_published_proportions():
    grid = Grid(load_space(UNGUARDED))
    kept = admitted(grid)
    assert kept
    for values in kept:
        assert 40 <= values["hidden_size"] / values["num_hidden_layers"] <= 135
        assert 4 <= 2 * values["hidden_size"] / values["moe_intermediate_size"] <= 12
    assert grid.removed_by_defaults()[:2] == (36 - len(kept), 36)
    lifted = load_space(UNGUARDED | {"limits": {name: {} for name in grid.space.default_limits}})
    assert (len(admitted(Grid(lifted))), lifted.default_limits) == (36, ())


@pytest.mark.parametrize(("base", "reference"), [("mixtral-8x7b", "gpt-oss-120b"), ("llama-3.1-70b", "mixtral-8x7b")])
def test_default_limits_are_widened_to_admit_the_base_and_the_reference(base, reference):
    space = load_space(UNGUARDED | {"model": base, "reference": reference, "vary": {"devices": [1024, 2048]}})
    assert space.default_limits
    for name in (base, reference):
        measures = sizes_of(load_model(name), 4096).measures
        assert not any(bounds.broken_end(measures[key]) for key, bounds in space.limits if bounds)
    assert Grid(space).admits({"devices": 1024})


def test_a_default_limit_that_removes_everything_says_how_to_lift_it(tmp_path):
    with pytest.raises(pangusim.Infeasible, match=r"limits: \{granularity: \{\}\} lifts it"):
        pangusim.search_architectures(UNGUARDED | {"vary": {"moe_intermediate_size": [8192]}}, tmp_path, jobs=1)


@pytest.mark.parametrize(("heads", "kept"), [([32, 64, 128], 64), ([32, 96, 128], 128), ([16, 48, 96], 48)])
def test_the_kept_value_is_the_references_or_the_bases_or_the_nearest(heads, kept):
    assert load_space(UNGUARDED, {"vary.num_attention_heads": heads}).unseen["num_attention_heads"][0] == kept


def test_heads_are_not_traded_for_speed_and_the_report_prices_them(tmp_path):
    changes = {"vary": {"num_attention_heads": [2, 8]}, "model.head_dim": 128, "loss.tolerance": "50%"}
    result = searched(tmp_path, changes | {"serving": SERVING})
    speeds = result.to_frame().set_index("num_attention_heads")["tokens_per_s"]
    best = result.to_dict()["recommended"]
    assert speeds[2] > 1.05 * speeds[8]
    assert (best["values"], [trial.number for trial in result.pareto]) == ({"num_attention_heads": 8}, [best["trial"]])
    [other] = best["alternatives"]
    assert (other["key"], other["value"], other["tokens_per_s"]) == ("num_attention_heads", 2, pytest.approx(speeds[2]))
    assert other["kv_bytes_per_token"] == best["kv_bytes_per_token"] / 4 == 8 * 2 * 2 * 128 * 2
    assert other["serving_device_s"] < best["serving_device_s"]
    assert "What each other value would buy" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_a_longer_deadline_picks_a_larger_model_and_tokens_follow_from_goodput(tmp_path):
    changes = {"vary": {"num_hidden_layers": [2, 4, 8, 16]}, "limits.total_params": {}, "objectives": ["loss"]}
    changes["reliability"] = {"failure_rate": 5000}
    depths = []
    for name, deadline_s in (("20min", 1200), ("30d", 30 * DAY_S)):
        result = searched(tmp_path / name, changes | {"deadline": name})
        best, trials = result.to_dict()["recommended"], result.to_frame()
        assert best["goodput"] < 0.97
        assert best["tokens"] == pytest.approx(best["estimate"]["tokens_per_s"] * best["goodput"] * deadline_s)
        assert best["tokens_range"][0] < best["tokens"] < best["tokens_range"][1]
        assert list(trials["days"]) == pytest.approx([deadline_s / DAY_S] * 4)
        assert best["loss_gap"] == trials["loss_gap"].min()
        assert trials.set_index("num_hidden_layers")["loss_gap"][8] == pytest.approx(0)  # the reference's shape
        depths.append(best["values"]["num_hidden_layers"])
    assert depths[0] < depths[1]
    with pytest.raises(pangusim.InputError, match=r"another space \(deadline\)"):
        searched(tmp_path / "30d", changes | {"deadline": "31d"})


def test_a_model_that_runs_out_of_data_ends_early(tmp_path):
    best = searched(tmp_path, {"vary": {"num_hidden_layers": [8]}, "deadline": "30d", "loss.max_tokens": "10B"})
    found = best.to_dict()["recommended"]
    assert found["tokens"] == 10e9
    assert found["days"] == pytest.approx(10e9 / found["estimate"]["tokens_per_s"] / found["goodput"] / DAY_S)


def test_serving_is_a_column_a_tie_break_a_limit_and_an_objective(tmp_path):
    # More experts barely slow training, and a request's tokens then read more weights.
    changes = {"vary": {"n_routed_experts": [16, 64], "num_hidden_layers": [8]}, "limits.total_params": {}}
    changes |= {"serving": SERVING | {"batch": 64}, "vary.global_batch": [4096]}
    changes["vary"] = changes["vary"] | {"moe_intermediate_size": [512, 520]}
    result = searched(tmp_path / "tie", changes)
    costs = result.to_frame()["serving_device_s"]
    best, tied = result.recommended.trial, [finalist.trial.number for finalist in result.choice.tied]
    assert len(tied) > 1
    assert best.score.serving_device_s == costs[tied].min()
    assert pangusim.estimate_serving(tmp_path / "tie" / "recommended.yaml").device_s_per_request == costs[best.number]

    limit = {"min": costs.median()}
    limited = searched(tmp_path / "limit", changes | {"limits.serving_device_s": limit, "objectives": "serving"})
    assert list(limited.to_frame()["reason"] == "limits.serving_device_s.min") == list(costs < limit["min"])
    assert limited.recommended.trial.score.serving_device_s == costs[costs >= limit["min"]].min()
    with pytest.raises(pangusim.Infeasible, match="can be served as the space asks"):
        searched(tmp_path / "none", changes | {"serving.tpot_ms": 0.001}, trials=1)


def test_of_two_that_are_too_close_to_call_the_cheaper_to_serve_wins(tmp_path, monkeypatch):
    monkeypatch.setattr("pangusim.search.scoring.device_s_per_request", lambda s: 1 / s.model.moe_intermediate_size)
    result = searched(tmp_path, {"vary": {"moe_intermediate_size": [512, 528, 1024]}, "serving": SERVING})
    assert result.choice.leaders[0].trial.architecture.values == {"moe_intermediate_size": 512}
    assert result.recommended.trial.architecture.values == {"moe_intermediate_size": 528}
    assert result.to_dict()["recommended"]["too_close_to_call"] == [0]
    assert "cheapest to serve of the 2 leaders" in result.report().answer[1]


def test_each_design_has_its_own_front_and_the_references_is_recommended(tmp_path):
    designs = {"short": {"sliding_window": 16}, "mla": MLA, "own": None}
    changes = {"vary": {"num_hidden_layers": [8, 10], "attention": designs}, "loss.tolerance": "1%"}
    result = searched(tmp_path, changes, sampler="nsga2")
    output = result.to_dict()
    assert output["designs"]["short"]["tokens_per_s"] > output["designs"]["own"]["tokens_per_s"]
    assert output["recommended"]["values"]["attention"] == "own"
    assert {point["values"]["attention"] for point in output["pareto"]} == set(designs) == set(output["designs"])
    assert output["designs"]["mla"]["kv_bytes_per_token"] == output["designs"]["mla"]["values"][
        "num_hidden_layers"
    ] * 2 * (128 + 64)
    assert not [column for column in result.report().frames()["designs"] if "loss" in column]

    stored = pangusim.open_search(tmp_path)
    assert stored.to_dict() == output
    assert "short" in stored.write_report(tmp_path / "again.md")[0].read_text(encoding="utf-8")
    row = output["designs"]["mla"]["trial"]
    assert pangusim.load_scenario(stored.scenario_of(row)).model.is_mla
    assert searched(tmp_path, changes, sampler="nsga2").to_dict() == output | {"reused": 6}
    with pytest.raises(pangusim.InputError, match=r"another space \(vary\.attention\)"):
        searched(tmp_path, changes | {"vary.attention.short.sliding_window": 32}, sampler="nsga2")


def test_designs_replace_the_kind_of_attention_and_repeat_their_layers():
    hybrid = load_model("qwen3-next-80b-a3b").model_dump()
    linear = {key: value for key, value in hybrid.items() if key.startswith("linear_")}
    designs = {
        "mla": {},
        "gqa": {"num_key_value_heads": 8, "head_dim": 128},
        "hybrid": linear | {"layer_types": ["gated_delta", "gated_delta", "full"]},
        "sparse": {"index_topk": 2048, "index_n_heads": 64, "index_head_dim": 128},
    }
    grid = Grid(load_space(UNGUARDED | {"vary": {"num_hidden_layers": [40, 61], "attention": designs}}))
    assert list(grid.space.designs)[:2] == ["gqa", "mla"]  # The reference has GQA, and the base MLA.
    models = {name: grid.model({"num_hidden_layers": 40, "attention": name}) for name in designs}
    assert (models["gqa"].is_mla, models["gqa"].kv_heads, list(models["sparse"].attention_types)) == (
        False,
        8,
        ["sparse"],
    )
    assert [layer.mixer for layer in models["hybrid"].layers].count("full") == 13
    for name in designs:
        for depth in (4, 40, 41, 42):
            values = {"attention": name, "num_hidden_layers": depth, "n_routed_experts": 96, "num_experts_per_tok": 5}
            values["moe_intermediate_size"] = 1408
            assert grid.sizes(values) == pytest.approx(sizes_of(grid.model(values), 4096), rel=1e-12)


def test_a_law_alone_chooses_the_fastest_that_it_accepts(finished):
    found, rows = finished.json["recommended"]["robustness"], finished.outcome.trials
    space = load_space(TINY)
    reference = Grid(space).architecture({}).losses
    assert sum(each["draws"] for each in found["wins"]) == found["draws"]
    assert len(set(found["by_law"].values())) > 1
    for law in ("zhao", "ludziejewski", "tian"):
        accepted = [row for row in rows if float(row[f"loss_{law}"]) <= reference[law] * (1 + 1e-9)]
        assert found["by_law"][law] == int(max(accepted, key=lambda row: float(row["tokens_per_s"]))["trial"])


@pytest.mark.parametrize("changes", [{}, {"deadline": "2d"}], ids=["tokens", "deadline"])
def test_bounds_change_neither_the_front_nor_the_recommendation(tmp_path, monkeypatch, changes):
    changes |= {"vary.n_routed_experts": [16, 32], "plan.recompute": None}  # a fully given plan is never bounded
    exact = searched(tmp_path / "exact", changes, sampler="random", trials=32)
    monkeypatch.setattr(cutoffs, "EXACT_FIRST", 16)
    result = searched(tmp_path / "bounded", changes, sampler="random", trials=32)
    bounded = [trial for trial in result.trials if trial.bounded]
    assert bounded
    assert all(exact.trials[t.number].score.tokens_per_s <= t.score.max_tokens_per_s for t in bounded)
    assert result.pareto == exact.pareto
    assert [f.trial for f in result.choice.leaders] == [f.trial for f in exact.choice.leaders]
    assert math.isnan(result.to_frame()["tokens_per_s"][bounded[0].number])

    lines = (path := tmp_path / "bounded" / "results.jsonl").read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[:28]))
    resumed = searched(tmp_path / "bounded", changes, sampler="random", trials=32)
    assert (resumed.trials, path.read_bytes()) == (result.trials, b"".join(lines))


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        (
            {f"model.{key}": value for key, value in (MLA | {"sandwich_norm": True}).items()},
            "need a layer spec of your own",
        ),
        ({"plan.placement": "dynamic"}, "MindSpeed cannot start this job"),
    ],
)
def test_the_recommendation_says_what_the_framework_lacks_for_it(tmp_path, changes, warning):
    result = searched(tmp_path, changes, trials=3)
    assert warning in " ".join(result.recommended.estimate.warnings)
    assert warning in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_the_recommendation_exports_and_the_report_prices_the_frameworks_limits(finished):
    assert "--num-experts" in pangusim.export_launch(finished.folder / "recommended.yaml", "mindspeed").script
    assert finished.json["recommended"]["any_framework"]["gain"] >= 0
    assert "software.framework: any" in (finished.folder / "report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"deadline": 75}, "needs a unit"),
        ({"deadline": "0d"}, "from a minute"),
        ({"loss.max_tokens": "1T"}, "needs a deadline"),
        ({"objectives": ["serving"]}, "needs a serving section"),
        ({"limits.serving_device_s.max": 1}, "needs a serving section"),
        ({"serving": SERVING | {"phase": "decode"}}, "both phases"),
        ({"serving": SERVING | {"weights": "fp8"}}, "has no fp8"),
        ({"vary.attention": ["mla", "gqa"]}, "named designs"),
        ({"vary.attention": {"a": {"kv_lora_rnk": 64}}}, r"vary\.attention\.a\.kv_lora_rnk.*did you mean"),
        ({"vary.attention": {"a": {"hidden_size": 512}}}, "set by the design too"),
        ({"reference": "llama-2-7b", "loss.laws": ["tian"]}, "tian does not hold for dense"),
    ],
)
def test_bad_input_names_a_remedy(changes, message):
    with pytest.raises(pangusim.InputError, match=message):
        load_space(TINY, changes)
