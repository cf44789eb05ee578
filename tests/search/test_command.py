import json

import optuna
import pytest

import pangusim
from pangusim.planner.outcome import best_plan
from pangusim.spec.huggingface import from_config


def floats(rows, *keys):
    return [tuple(float(row[key]) for key in keys) for row in rows]


def test_trials_are_distinct_and_within_the_limits(finished):
    rows = finished.outcome.trials
    assert (finished.json["evaluated"], finished.json["reused"]) == (finished.trials, 0)
    shapes = floats(rows, "num_hidden_layers", "hidden_size", "n_routed_experts", "moe_intermediate_size")
    assert len(set(shapes)) == len(rows) == finished.trials
    assert all(200e6 <= total <= 600e6 for (total,) in floats(rows, "total_params"))


def test_the_front_is_what_nothing_beats(finished):
    points = floats(finished.outcome.trials, "tokens_per_s", "loss_gap")
    unbeaten = {
        number
        for number, (speed, gap) in enumerate(points)
        if not any(s >= speed and g <= gap and (s, g) != (speed, gap) for s, g in points)
    }
    assert {point["trial"] for point in finished.json["pareto"]} == unbeaten
    assert all(finished.outcome.trials[number]["refined"] == "True" for number in unbeaten)


def test_the_recommendation_is_the_fastest_no_worse_than_the_reference(finished):
    best = finished.json["recommended"]
    speeds = [speed for speed, gap in floats(finished.outcome.trials, "tokens_per_s", "loss_gap") if gap <= 0]
    assert 1 < len(speeds) < finished.trials
    assert best["meets_rule"]
    assert best["estimate"]["tokens_per_s"] == pytest.approx(max(speeds))
    assert best["trial"] in [point["trial"] for point in finished.json["pareto"]]


def test_the_recommended_files_give_the_reported_numbers(finished, cli):
    best = finished.json["recommended"]
    assert cli("estimate", finished.folder / "recommended.yaml", "--json").json() == best["estimate"]
    scenario = pangusim.load_scenario(best["scenario"])
    assert pangusim.estimate(scenario).to_dict() == best["estimate"]
    assert from_config(json.loads((finished.folder / "config.json").read_text())) == scenario.model


def test_each_architecture_has_its_own_best_plan(finished):
    best = finished.json["recommended"]
    free = pangusim.load_scenario(best["scenario"]).freed(["ep", "micro_batch", "overlap"])
    assert best_plan(free).estimate.tokens_per_s == pytest.approx(best["estimate"]["tokens_per_s"])
    assert "mindspeed" in best["launchable"]["frameworks"]


def test_the_study_opens_in_optuna(finished):
    backend = optuna.storages.journal.JournalFileBackend(str(finished.folder / "study.log"))
    study = optuna.load_study(study_name="tiny", storage=optuna.storages.JournalStorage(backend))
    assert len(study.trials) == finished.trials
    assert {trial.number: trial.params for trial in study.best_trials} == {
        point["trial"]: point["values"] for point in finished.json["pareto"]
    }


def test_the_page_puts_the_recommendation_first(finished):
    page = (finished.folder / "report.html").read_text(encoding="utf-8")
    layers = finished.json["recommended"]["values"]["num_hidden_layers"]
    parts = [
        f"Train the model with {layers} layers",
        "extrapolated ranking",
        "The trade-off",
        "Where the time goes",
        "Runners-up",
    ]
    places = [page.index(part) for part in [*parts, "Which parameters matter"]]
    assert places == sorted(places)


def test_a_markdown_report_and_the_terminal(search, tmp_path):
    done = search("--trials", 4, "--report", tmp_path / "search.md", "--set", "landmarks=[qwen3-30b-a3b]")
    text = (tmp_path / "search.md").read_text(encoding="utf-8")
    for expected in (
        "The Pareto front",
        "qwen3-30b-a3b",
        "Scored 4 distinct",
        "pangusim search",
        "--trials 4",
    ):
        assert expected in text
    assert done.out.startswith("Train ")
    assert "report.html" in done.out


def test_the_nearest_is_recommended_when_none_meets_the_bar(search, outcome):
    done = search("--trials", 5, "--set", "reference=deepseek-v2-lite", "--json")
    best = done.json()["recommended"]
    assert not best["meets_rule"]
    assert best["loss_gap"] == pytest.approx(min(floats(outcome(search.folder).trials, "loss_gap"))[0])
    assert "nearest" in done.err


def test_a_winner_on_an_edge_and_a_tie_are_flagged(search):
    vary = "vary={moe_intermediate_size: [508, 510, 512], n_shared_experts: [1]}"
    done = search("--sampler", "exhaustive", "--set", vary, "--set", "loss.tolerance=0", "--json").json()
    assert done["evaluated"] == 3
    assert done["recommended"]["on_edge"] == {"vary.moe_intermediate_size": "max"}
    assert done["recommended"]["too_close_to_call"] == []
    assert search("--sampler", "exhaustive", "--set", vary, "--set", "loss.tolerance=1%", "--json").json()[
        "recommended"
    ]["too_close_to_call"] in ([0, 1], [1, 0], [0, 2], [2, 0], [1, 2], [2, 1])


def test_cluster_size_and_batch_can_vary_under_other_objectives(search, outcome):
    settings = ["vary={devices: [8, 16], global_batch: [32, 64]}", "objectives=[mfu]"]
    best = search("--json", *(f"--set={setting}" for setting in settings)).json()["recommended"]
    rows = outcome(search.folder).trials
    assert sorted(floats(rows, "devices", "global_batch")) == [(8, 32), (8, 64), (16, 32), (16, 64)]
    assert best["estimate"]["mfu"] == pytest.approx(max(floats(rows, "mfu"))[0])
    assert best["scenario"]["cluster"]["devices"] == best["values"]["devices"]
    assert best["scenario"]["training"]["global_batch"] == best["values"]["global_batch"]


def test_an_architecture_without_a_plan_is_a_row_with_its_reason(search, outcome):
    done = search("--json", "--set", "vary={n_routed_experts: [12, 16]}", "--set", "plan.ep=8").json()
    reasons = {row["n_routed_experts"]: row["reason"] for row in outcome(search.folder).trials}
    assert done["recommended"]["values"] == {"n_routed_experts": 16}
    assert "plan.ep" in reasons["12"]


def test_nothing_within_the_limits_names_the_limit_that_removed_most(search):
    done = search("--set", "limits.active_params.max=1M", "--json")
    assert done.status == 1
    assert "What removed the most: limits.active_params.max, with 108 of the 108" in done.err
    assert done.json()["evaluated"] == 0
    assert search("--trials", 1).status == 0  # the folder had no results to protect


def test_nothing_fitting_names_memory(search):
    done = search("--trials", 3, "--set", "cluster.scale.memory_capacity=0.01", "--json")
    assert done.status == 1
    assert done.json()["rejected"] == {"out of device memory": 3}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--sampler", "nsga"], "did you mean 'nsga2'"),
        (["--trials", "0"], "--trials"),
        (["--report", "."], "folder"),
    ],
)
def test_bad_options(search, options, message):
    done = search(*options)
    assert (done.status, message in done.err, search.folder.exists()) == (2, True, False)
