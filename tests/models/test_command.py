import json

import pytest

import pangusim


@pytest.mark.parametrize(
    ("preset", "expected"),
    [
        (  # https://github.com/deepseek-ai/DeepSeek-V2/issues/73
            "deepseek-v2-lite",
            {"active_params": 2_661_150_208, "active_params_without_input_embedding": 2_451_435_008},
        ),
        (  # https://github.com/deepseek-ai/DeepSeek-V3/issues/231
            "deepseek-v3",
            {
                "total_params": 671_026_404_352,
                "active_params": 37_552_282_624,
                "mtp_params": 11_610_067_968,
                "flops_per_token": 259_992_950_784,
            },
        ),
    ],
)
def test_json_has_both_ways_of_counting(cli, preset, expected):
    result = cli("model", preset, "--json")
    found = result.json()
    assert (result.status, result.err) == (0, "")
    assert expected.items() <= found.items()
    assert sum(found["flops_per_token_by_part"].values()) == found["flops_per_token"]


def test_text_shows_the_layers_parameters_and_flops(cli):
    out = cli("model", "pangu-ultra-moe-718b", "--seq-len", "8k").out
    for text in ("full attention + MoE", "kv_lora_rank", "719,093,767,680", "39.19B", "308,380,154,880"):
        assert text in out


def test_a_warning_goes_to_stderr_and_into_the_json(cli, tmp_path):
    keys = cli("model", "llama-2-7b", "--json").json()["model"]
    (tmp_path / "config.json").write_text(json.dumps(keys | {"model_type": "novel"}))
    result = cli("model", tmp_path, "--json")
    assert result.json()["total_params"] == 6_738_415_616
    assert result.err == f"warning: {result.json()['warnings'][0]}\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["deepsek-v3"], "did you mean 'deepseek-v3'?"), (["deepseek-v3", "--seq-len", "0"], "--seq-len")],
)
def test_bad_input_exits_2(cli, arguments, message):
    result = cli("model", *arguments)
    assert (result.status, result.out) == (2, "")
    assert message in result.err


def test_the_function_gives_what_the_command_prints(cli, tmp_path):
    result = pangusim.describe_model("deepseek-v3", seq_len="4k")
    assert result.to_dict() == cli("model", "deepseek-v3", "--json").json()
    assert result.layers == [(3, "full attention + dense MLP"), (58, "full attention + MoE")]
    assert result.to_frame()["flops_per_token"].sum() == 259_992_950_784
    assert "671B parameters, of which 37.55B are active" in repr(result) and len(repr(result)) < 200
    assert "671B parameters" in result.write_report(tmp_path / "model.md")[0].read_text(encoding="utf-8")


def test_the_function_names_its_own_argument():
    with pytest.raises(pangusim.InputError) as caught:
        pangusim.describe_model("deepseek-v3", seq_len=0)
    assert [(problem.key, problem.place) for problem in caught.value.problems] == [("seq_len", "")]
