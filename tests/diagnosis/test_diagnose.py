import json
import shutil

import numpy as np
import pytest
from support import THIRD_PARTY, needs_third_party

from pangusim import InputError, diagnose_run, load_scenario
from pangusim.step.by_stage import Stages
from tools.simulated_profile import FAULTS, JOBS, names_the_fault, write_profile

MOE, DENSE = JOBS["MoE, pp 2 and ep 4"], JOBS["dense, tp 2 and pp 2"]
REAL = THIRD_PARTY / "ascend_profile"
REAL_JOB = {
    "model": {
        "num_hidden_layers": 28,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "vocab_size": 151936,
        "qk_norm": True,
        "tie_word_embeddings": True,
    },
    "cluster": {"hardware": "ascend-910b4-64g", "devices": 4, "scale": {"compute": 1.1}},
    "training": {"seq_len": 4096, "global_batch": 4},
    "plan": {"pp": 2, "layout": "Et*14|t*14L"},
}


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    write_profile(folder := tmp_path_factory.mktemp("healthy"), MOE)
    return folder


def assert_adds_up(result):
    measured, predicted = zip(*result.categories.values(), strict=True)
    assert (sum(measured), sum(predicted)) == pytest.approx((result.measured_s, result.predicted_s))


def cluster_trace(path, rows):
    lines = [f"1,rank,{rank},{compute},{exposed},{idle}" for rank, (compute, exposed, idle) in enumerate(rows)]
    path.write_text("\n".join(["Step,Type,Index,Computing,Communication(Not Overlapped),Free", *lines]))
    return path


@pytest.mark.parametrize("fault", [None, *FAULTS])
def test_the_first_finding_names_a_planted_fault(tmp_path, fault):
    planted = write_profile(tmp_path, MOE, fault, seed=11)
    result = diagnose_run(MOE, tmp_path)
    assert names_the_fault(result, planted)
    assert result.slow_ranks == ((planted.rank,) if fault == "slow_rank" else ())
    assert all(finding.gain_s > 0 for finding in result.findings)
    assert_adds_up(result)


def test_a_rank_that_waits_or_has_a_heavier_stage_is_not_slow(tmp_path):
    first, last = (100e3, 110e3, 1e3), (160e3, 50e3, 1e3)
    rows = [first, first, (130e3, 80e3, 1e3), first, last, last, last, last]
    result = diagnose_run(DENSE, cluster_trace(tmp_path / "trace.csv", rows))
    assert result.slow_ranks == (2,)
    assert list(result.categories) == ["compute", "communication", "idle"]
    assert_adds_up(result)


def test_a_delay_on_every_stage_also_lengthens_the_bubble():
    # Under 1F1B a step is m + pp - 1 turns of a stage. The last stage also has the head, so this is approximate.
    delay_s = Stages(load_scenario(DENSE)).delay_s(np.array([0.8, 0.8]))
    assert delay_s == pytest.approx(0.8 * (8 + 2 - 1) / 8, rel=0.02)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model.hidden_size": 2048}, "other_job"),
        ({"plan.ep": 2}, "other_job"),
        ({"training.global_batch": 8}, "extra_work"),
        ({"plan.recompute": "full"}, "extra_work"),
    ],
)
def test_a_profile_of_another_scenario_is_named(healthy, changes, cause):
    assert diagnose_run(load_scenario(MOE, changes), healthy).findings[0].cause == cause


def test_a_lone_kernel_table_gives_its_step_and_its_stage(healthy, tmp_path):
    last = min(healthy.iterdir()) / "ASCEND_PROFILER_OUTPUT"
    result = diagnose_run(MOE, shutil.copy(last / "kernel_details.csv", tmp_path / "export.txt"))
    assert result.ranks[0]["stage"] == 1
    assert result.measured_s == pytest.approx(diagnose_run(MOE, last / "step_trace_time.csv").measured_s, rel=1e-3)
    assert any("1 of 8 ranks" in sentence for sentence in result.missing)


def test_collectives_alone_give_no_step(healthy, cli, tmp_path):
    (job := tmp_path / "job.json").write_text(json.dumps(MOE))
    file = next(healthy.rglob("communication.json"))
    answer = cli("diagnose", job, file, "--json", "--report", tmp_path / "r.html").json()
    assert (answer["measured_s"], answer["findings"]) == (None, [])
    assert "no step time" in cli("diagnose", job, file).out


def test_the_command_prints_the_functions_result(healthy, cli, tmp_path):
    (job := tmp_path / "job.json").write_text(json.dumps(MOE))
    calls = []
    result = diagnose_run(job, healthy, progress=lambda done, total: calls.append((done, total)))
    assert cli("diagnose", job, healthy, "--json", "--report", tmp_path / "r.html").json() == result.to_dict()
    assert calls == [(done, 8) for done in range(9)]
    assert "From the predicted step to the measured one" in (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "roofline" in cli("diagnose", job, healthy).out
    table = next(healthy.rglob("kernel_details.csv"))
    assert cli("diagnose", job, healthy, "--report", table).status == 2


def test_what_is_no_profile_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no output"):
        diagnose_run(MOE, tmp_path)
    with pytest.raises(InputError, match="cannot be read"):
        diagnose_run(MOE, tmp_path / "absent")
    with pytest.raises(InputError, match=r"trace\.csv:2: column Free"):
        diagnose_run(MOE, cluster_trace(tmp_path / "trace.csv", [(1, 2, -30)]))


@needs_third_party
def test_the_real_profile():
    result = diagnose_run(REAL_JOB, REAL)
    assert result.measured_s == pytest.approx(0.810, abs=0.001)
    assert result.categories["compute"].measured_s == pytest.approx(0.316, abs=0.001)
    assert [stage["ranks"] for stage in result.stages] == [[0, 1], [2, 3]]
    assert result.slow_ranks == ()
    assert result.matched_share > 0.9
    assert_adds_up(result)
    # Nothing is dropped: the rows add up to the compute of ranks 0 and 2, which have the kernel tables.
    rows = result.to_frame().query("kind != 'collective'")
    assert rows.measured_s.sum() == pytest.approx((0.23129 + 0.40045) / 2, rel=1e-3)
    attention = rows.query("kind == 'attention' and `pass` == 'dgrad'").iloc[0]
    assert (attention.measured_calls, attention.measured_s) == pytest.approx((28, 0.063), rel=0.01)
    assert attention.roofline_s < attention.measured_s


@needs_third_party
@pytest.mark.parametrize(
    "changes",
    [{"model.intermediate_size": 4096}, {"training.seq_len": 2048, "plan.micro_batch": 2}, {"plan.tp": 2}],
)
def test_the_real_profile_is_not_of_a_similar_job(changes):
    assert diagnose_run(load_scenario(REAL_JOB, changes), REAL).findings[0].cause == "other_job"


@needs_third_party
@pytest.mark.parametrize("file", sorted(THIRD_PARTY.glob("samples/ascend_*")), ids=lambda file: file.name)
def test_other_layouts_add_up(file):
    assert_adds_up(diagnose_run(REAL_JOB, file))
