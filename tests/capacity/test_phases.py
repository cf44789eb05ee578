import pytest

from pangusim import Infeasible, InputError, best_plans, estimate, load_scenario, plan_capacity

FIXED = {"tp": 1, "pp": 2, "ep": 8}
TRAINING = {"seq_len": 2048, "global_batch": 64}
PHASES = [
    {"name": "ramp", "tokens": "10B", "global_batch": 32},
    {"name": "main", "tokens": "100B"},
    {"name": "long / 8k", "tokens": "5B", "seq_len": 8192, "global_batch": 32},
]


def phased(job, phases=PHASES, plan=FIXED):
    return job(plan, training=TRAINING | {"phases": phases})


def test_phases_add_up_and_each_has_its_own_best_plan(cli, job):
    path = phased(job, plan={})
    answer = cli("capacity", path, "--price", "2", "--max-devices", "32", "--json").json()
    assert answer["tokens"] == 115e9
    for row in answer["rows"]:
        assert [phase["name"] for phase in row["phases"]] == ["ramp", "main", "long / 8k"]
        for key in ("days", "device_hours", "energy_mwh", "cost"):
            assert sum(phase[key] for phase in row["phases"]) == pytest.approx(row[key])
    for given, phase in zip(PHASES, answer["recommended"]["phases"], strict=True):
        keys = {key: value for key, value in given.items() if key in TRAINING}
        (alone,) = best_plans(load_scenario(path, {"training": TRAINING | keys}), top=1)
        assert phase["days"] == pytest.approx(phase["tokens"] / alone.tokens_per_s / phase["goodput"] / 86400)


def test_one_phase_equals_a_run_without_phases(job):
    plain = plan_capacity(job(FIXED), "100B", deadline="3d", price=2).to_dict()
    assert plan_capacity(phased(job, PHASES[1:2]), deadline="3d", price=2).to_dict() == plain


def test_a_size_that_does_not_suit_a_phase_names_it(job):
    path = phased(job, [{"name": "warm-up", "tokens": "1B", "global_batch": 4}, PHASES[1]])  # dp is 8
    with pytest.raises(Infeasible, match="In the phase 'warm-up'"):
        plan_capacity(path)


@pytest.mark.parametrize(
    ("phases", "message"),
    [
        ([{"name": "main"}], "'main' has no tokens; give it some, such as tokens: 500B"),
        ([{"name": "main", "tokens": 0}], "'main' has no tokens"),
        ([PHASES[1], PHASES[1]], "two phases are named 'main'"),
        ([PHASES[1] | {"seqlen": 8}], "did you mean 'seq_len'"),
        ([PHASES[1] | {"precision": "fp8"}], "in the phase 'main'"),
        ({"main": "1T"}, "must be a list"),
        ([], "--tokens: is missing; give it, such as --tokens 15T"),
    ],
)
def test_bad_phases_are_explained(cli, job, phases, message):
    result = cli("capacity", phased(job, phases))
    assert result.status == 2 and message in result.err


def test_tokens_must_agree_with_the_phases(job):
    with pytest.raises(InputError, match="add up to 115B"):
        plan_capacity(phased(job), tokens="1T")


def test_a_phase_can_set_every_training_key(job):
    training = load_scenario(phased(job)).training
    assert set(type(training).model_fields) - {"phases"} <= set(type(training.phases[0]).model_fields)


def test_one_step_is_of_the_own_keys_or_of_a_named_phase(cli, job):
    path = phased(job)
    assert estimate(path).scenario.training.tokens_per_step == 2048 * 64
    named = load_scenario(path, {"training.global_batch": 16, "training.phase": "long / 8k"}).training
    assert (named.seq_len, named.global_batch) == (8192, 16)
    assert "did you mean 'ramp'" in cli("estimate", path, "--set", "training.phase=ramb").err


def test_the_report_has_a_timeline_and_each_phase_is_exported(cli, job, tmp_path):
    path, folder = phased(job), tmp_path / "launch"
    result = cli("capacity", path, "--report", tmp_path / "run.html", "--export", folder)
    assert result.status == 0 and "Timeline of the phases" in (tmp_path / "run.html").read_text()
    assert [file.name for file in sorted(folder.glob("*.sh"))] == ["1-ramp.sh", "2-main.sh", "3-long-8k.sh"]
    assert "--seq-length 8192" in (folder / "3-long-8k.sh").read_text()
    last = plan_capacity(path).recommended.phases[-1]
    assert estimate(folder / "3-long-8k.yaml").step_time_s == pytest.approx(last.estimate.step_time_s)


def test_the_recommended_plans_start_and_the_gain_of_any_framework_is_shown(job):
    scenario = load_scenario(phased(job)).freed(["schedule", "overlap", "vpp"])
    answer = plan_capacity(scenario, max_devices=16).to_dict()
    assert all("mindspeed" in phase["estimate"]["frameworks"] for phase in answer["recommended"]["phases"])
    unlimited = plan_capacity(load_scenario(scenario, {"software.framework": "any"}), max_devices=16).to_dict()
    assert unlimited["any_framework"] is None
    assert answer["any_framework"]["days"] == pytest.approx(unlimited["recommended"]["days"], rel=0.01)


def test_an_export_replaces_an_earlier_one_only_if_it_was_not_edited(job, tmp_path):
    result, script = plan_capacity(phased(job), max_devices=16), tmp_path / "2-main.sh"
    assert result.export(tmp_path) == result.export(tmp_path)
    (tmp_path / "1-ramp.sh").unlink()
    script.write_text(edited := script.read_text().replace("\n", "\nDATA=/ours\n", 1))
    with pytest.raises(InputError, match=r"2-main\.sh: the export would overwrite it"):
        result.export(tmp_path)
    assert script.read_text() == edited and not (tmp_path / "1-ramp.sh").exists()
