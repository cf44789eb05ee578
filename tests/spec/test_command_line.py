"""Exit statuses, and what reaches the terminal."""

import pytest
from support import ROOT

PANGU, SMALL = (ROOT / "examples" / name for name in ("pangu-ultra-moe.yaml", "small-moe.yaml"))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["estimat"], "No such command"),
        (["estimate"], "Missing argument"),
        (["estimate", PANGU, "--jsno"], "No such option"),
        (["estimate", "absent.yaml"], "error: absent.yaml: cannot be read"),
        (["estimate", PANGU, "--set", "plan.tp"], "expected key=value"),
        (["estimate", PANGU, "--set", "plan.swap=[probs"], "--set plan.swap"),
        (["estimate", PANGU, "--set", "tp=4"], "did you mean 'plan.tp'"),
        (["estimate", PANGU, "--set", "plan.\x1b[2J=1"], r"plan.\x1b[2J: unknown key"),
        (
            ["estimate", PANGU, "--set", "plan.micro_batch=5"],
            "pangu-ultra-moe.yaml:9: training.global_batch: ",
        ),
        (["estimate", PANGU, "--trace", ROOT / "tests"], "cannot be written"),
    ],
)
def test_bad_input_exits_2_with_a_message_and_no_output(cli, arguments, message):
    result = cli(*arguments, "--json")
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_a_plan_that_does_not_fit_is_an_answer(cli):
    result = cli("estimate", PANGU, "--set", "plan.recompute=none", "--set", "plan.swap=[]", "--json")
    assert (result.status, result.json()["fits"]) == (0, False)
    assert "Does not fit" in result.err


def test_no_feasible_plan_exits_1_with_the_reasons(cli):
    result = cli("plan", SMALL, "--set", "cluster.scale.memory_capacity=0.1", "--json")
    assert result.status == 1
    assert result.json()["rejected"]["out of device memory"] > 0


def test_set_reads_values_as_a_file_does_and_the_last_one_wins(cli):
    settings = [
        "plan.overlap=TP,DP",
        "plan.micro_batch=4",
        "plan.micro_batch=1",
        "plan.layout=",
        "plan.vpp=1",
    ]
    plan = cli("estimate", PANGU, "--json", *(f"--set={setting}" for setting in settings)).json()["plan"]
    assert (plan["overlap"], plan["micro_batch"], plan["vpp"]) == (["tp", "dp"], 1, 1)


@pytest.mark.parametrize("interrupted", ["pangusim.cli.app.run", "pangusim.cli.estimate.estimate"])
def test_ctrl_c_ends_quietly(cli, monkeypatch, interrupted):
    def press(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(interrupted, press)
    result = cli("estimate", PANGU)
    assert (result.status, result.out, result.err.strip()) == (130, "", "")
