import pickle
from datetime import timedelta

import pytest

from pangusim import Cancelled, Infeasible, InputError, best_plans, load_scenario, plan_capacity
from pangusim.capacity.phases import PhaseEstimate
from pangusim.capacity.request import CapacityRequest
from pangusim.capacity.run_estimate import RunEstimate
from pangusim.capacity.sizes import possible_sizes, round_sizes

FIXED = {"tp": 1, "pp": 2, "ep": 8}


def run_of(plan):
    request = CapacityRequest(tokens="1T")
    return RunEstimate((PhaseEstimate("main", request.tokens, plan, request),), request)


def every_size(scenario, most):
    """The best plan on each count of nodes, found without the search under test."""
    scenarios = (load_scenario(scenario, {"cluster.devices": n}) for n in range(8, most + 1, 8))
    return [plan for sized in scenarios for plan in best_plans(sized, top=1)]


def test_the_search_finds_what_planning_every_size_finds(job):
    changes = {"training.global_batch": 240, "cluster.scale.memory_capacity": 0.07}
    scenario = load_scenario(job(), changes)
    plans = every_size(scenario, 128)
    runs = [run_of(plan) for plan in plans]
    assert runs[0].devices > 8
    assert {run.devices for run in runs} <= set(possible_sizes(scenario, 128))
    for target in (runs[1], runs[len(runs) // 2]):
        days = target.days * 1.001
        result = plan_capacity(scenario, tokens="1T", deadline=f"{days} d", max_devices=128)
        assert result.rows[0].devices == runs[0].devices
        assert result.recommended.devices == min(run.devices for run in runs if run.days <= days)
        safe = min((run.devices for run in runs if run.days_range[1] <= days), default=None)
        assert (result.safe and result.safe.devices) == safe


def test_fixed_keys_leave_few_sizes(job):
    # dp divides 64, and ep x pp is 16.
    assert possible_sizes(load_scenario(job(FIXED)), 10_000) == [16, 32, 64, 128]
    assert round_sizes([24, 40, 48, 56, 72, 96, 128]) == [24, 48, 128]


def test_without_a_deadline_the_own_size_is_recommended(cli, job):
    result = cli("capacity", job(FIXED), "--tokens", "100B", "--price", "1.5", "--json")
    answer = result.json()
    assert result.status == 0
    assert all(line.startswith("warning: ") for line in result.err.splitlines())  # no progress when piped
    assert answer["recommended"]["devices"] == 16 and answer["recommended"] in answer["rows"]
    for row in answer["rows"]:
        assert row["days"] == pytest.approx(100e9 / row["estimate"]["tokens_per_s"] / row["goodput"] / 86400)
        assert row["device_hours"] == pytest.approx(row["devices"] * row["days"] * 24)
        assert row["cost"] == pytest.approx(1.5 * (row["devices"] + row["spare_devices"]) * row["days"] * 24)
        assert row["estimate"]["plan"].items() >= FIXED.items()
        assert 0 < row["goodput"] < 1 and 0 < row["scaling_efficiency"] <= 1


def test_no_failures_give_goodput_1(cli, job):
    rows = cli("capacity", job(FIXED), "--tokens", "1T", "--failure-rate", "0", "--json").json()["rows"]
    assert {(row["goodput"], row["checkpoint_interval_s"]) for row in rows} == {(1, None)}


def test_an_unreachable_deadline_gives_the_reasons_and_the_fastest_size(cli, job):
    result = cli("capacity", job(FIXED), "--tokens", "15T", "--deadline", "1d", "--json")
    answer = result.json()
    fastest = min(answer["rows"], key=lambda row: row["days"])["devices"]
    assert result.status == 1 and answer["recommended"] is None and answer["fastest_devices"] == fastest
    assert f"{fastest} devices" in result.err and "--replan" in result.err and "global batch" in result.err


def test_a_size_limit_is_named_as_the_reason(cli, job):
    result = cli("capacity", job(FIXED), "--tokens", "15T", "--deadline", "1d", "--max-devices", "32")
    assert result.status == 1 and "--max-devices" in result.err and "32 devices" in result.err


def test_a_cluster_that_is_too_small_is_told_the_smallest_that_fits(cli, job):
    small = ["--set", "cluster.devices=8", "--set", "cluster.scale.memory_capacity=0.07"]
    result = cli("capacity", job(), "--tokens", "1T", *small, "--json")
    assert result.status == 1
    assert f"smallest size that fits is {result.json()['rows'][0]['devices']} devices" in result.err


def test_a_job_that_never_gets_going_is_infeasible(cli, job):
    result = cli("capacity", job(FIXED), "--tokens", "1T", "--failure-rate", "1e6", "--json")
    assert result.status == 1 and result.json()["rows"] == [] and "failure rate" in result.err
    assert "--replan" not in result.err  # the fixed plan keys are not to blame


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [
        ("--tokens", "0", "--tokens"),
        ("--tokens", "lots", "15T"),
        ("--deadline", "60", "needs a unit"),
        ("--failure-rate", "-1", "--failure-rate"),
        ("--price", "nan", "--price"),
        ("--pue", "0.5", "1 or more"),
        ("--preset", "huawie", "did you mean 'huawei'"),
        ("--checkpoint-bandwidth", "0GB/s", "--checkpoint-bandwidth"),
    ],
)
def test_bad_options_are_named(cli, job, option, value, message):
    result = cli("capacity", job(FIXED), "--tokens", "1T", option, value)
    assert result.status == 2 and message in result.err


def test_the_report_labels_vendor_figures_and_carries_the_batch_warning(cli, job, tmp_path):
    report = tmp_path / "capacity.html"
    options = ["--tokens", "10M", "--deadline", "1w", "--preset", "huawei", "--report", report]
    result = cli("capacity", job(FIXED), *options)
    assert "Use 16 x ascend-910b2" in result.out and "past the useful size" in result.err
    page = report.read_text()
    assert "vendor claims" in page and "past the useful size" in page and "--preset huawei" in page
    assert (tmp_path / "capacity-sizes.csv").is_file()


def test_an_oversized_cluster_is_brought_down_to_the_smallest_that_meets_the_deadline(job):
    changes = {"cluster.devices": 1024, "training.global_batch": 1024, "cluster.scale.memory_capacity": 0.07}
    scenario = load_scenario(job(), changes)
    plans = every_size(scenario, 32)
    days = run_of(plans[-1]).days
    result = plan_capacity(scenario, tokens="1T", deadline=f"{days * 1.001} d")
    assert result.recommended.devices == 32
    result = plan_capacity(scenario, tokens="1T")
    assert result.rows[0].devices == plans[0].scenario.cluster.devices > 8


def test_the_function_gives_what_the_command_prints(cli, job, tmp_path):
    path = job(FIXED)
    options = ["--tokens", "100B", "--deadline", "30d", "--price", "2", "--restart", "5min"]
    options += ["--checkpoint-size", "2TB", "--checkpoint-bandwidth", "100GB/s"]
    result = plan_capacity(
        path,
        tokens=100e9,
        deadline=timedelta(days=30),
        price=2,
        restart=timedelta(minutes=5),
        checkpoint_size=2e12,
        checkpoint_bandwidth=100e9,
    )
    printed = cli("capacity", path, *options, "--json").json()
    assert result.to_dict() == printed and printed["recommended"]["checkpoint_s"] == 20

    frame = result.to_frame()
    for key in ("devices", "days", "cost"):
        assert frame[key].tolist() == [row[key] for row in printed["rows"]]
    assert frame[frame.recommended].devices.tolist() == [16]
    assert "100B tokens take" in repr(result) and len(repr(result)) < 120
    page, *_ = result.write_report(tmp_path / "capacity.html")
    assert "ends within 30 days" in page.read_text()


def test_a_missed_deadline_raises_with_the_sizes_that_have_a_plan(job):
    with pytest.raises(Infeasible) as raised:
        plan_capacity(job(FIXED), tokens="15T", deadline="1d", max_devices=32)
    error = pickle.loads(pickle.dumps(raised.value))
    assert "`max_devices`" in error.remedy and "--" not in error.reason
    assert error.result.recommended is None and error.result.to_frame().devices.tolist() == [16, 32]


def test_replan_frees_a_key_that_does_not_suit_the_cluster(job):
    path = job(FIXED | {"ep": 16})  # ep x pp is 32, on 16 devices
    assert plan_capacity(path, tokens="1T", max_devices=16, replan=["ep"]).recommended.estimate.plan.ep <= 8


def test_bad_arguments_are_problems_under_their_own_names(job):
    with pytest.raises(InputError) as raised:
        plan_capacity(job(), tokens=-1, deadline=60, max_devices="many")  # 60 could be days or seconds
    assert {problem.key for problem in raised.value.problems} == {"tokens", "deadline", "max_devices"}


def test_progress_can_cancel(job):
    def cancel(done, total):
        raise Cancelled

    with pytest.raises(Cancelled):
        plan_capacity(job(FIXED), tokens="1T", progress=cancel)
