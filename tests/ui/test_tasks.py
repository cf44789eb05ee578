"""The page's tasks, called without a server."""

import json
import re
import shutil

import pytest
from support import ROOT

import pangusim
from pangusim.spec.model_sources import preset_names
from pangusim.ui import opening
from pangusim.ui.call import Call, Request
from pangusim.ui.fields import fields
from pangusim.ui.figures import estimated
from pangusim.ui.files import Files
from pangusim.ui.tasks import TASKS, UPLOAD, answer
from pangusim.ui.values import scenario_of, values_in_effect, values_of

EXAMPLES = ROOT / "examples"
FOLDER = "0123456789ab"


@pytest.fixture
def files(tmp_path):
    (tmp_path / FOLDER).mkdir()
    return Files(tmp_path)


@pytest.fixture
def ask(files):
    def run(name, values, locked=(), /, **options):
        request = Request(values=values, locked=locked, options=options | {"folder": FOLDER})
        return answer(UPLOAD if name == "upload" else TASKS[name], Call(request, files))

    return run


def test_every_scenario_key_has_a_field_with_help():
    documented = set(re.findall(r"`((?:cluster|training|plan|software|routing)\.[a-z_.]+)`", read("docs/scenario.md")))
    sections = {key.rpartition(".")[0] for key in fields()}
    assert documented - sections - {"training.phase"} <= fields().keys()
    assert {f"plan.{name}" for name in pangusim.Plan.model_fields} <= fields().keys()
    assert all(field.help for field in fields().values())


def read(name):
    return (ROOT / name).read_text(encoding="utf-8")


def test_published_runs_and_presets_survive_the_fields(files):
    sources = [run["scenario"] for run in opening.published_runs().values()][::4]
    sources += [pangusim.load_scenario(EXAMPLES / "small-moe.yaml", {"model": name}) for name in preset_names()]
    for source in [*sources, EXAMPLES / "programme" / "a3.yaml"]:
        scenario = pangusim.load_scenario(source)
        assert scenario_of(values_of(scenario, files), files).model_dump() == scenario.model_dump()


@pytest.mark.parametrize("name", ["bridge-pr3168-qwen3-next", "simumax-b200-008", "folding-mixtral-32k"])
def test_a_published_run_keeps_its_own_model(ask, files, name):
    shown = estimated(ask("published", {}, id=name)["values"], files).estimate
    assert shown.summary() == pangusim.estimate(opening.published_runs()[name]["scenario"]).summary()


def test_typing_a_default_changes_nothing(files, small):
    before = estimated(small, files).estimate
    assert estimated(values_in_effect(before.scenario, files), files).estimate.to_dict() == before.to_dict()


def test_it_opens_on_the_pangu_example_with_every_figure(tmp_path):
    files, first = opening.start(None, tmp_path)
    figures = estimated(first["values"], files)
    assert figures.estimate.step_time_s == pangusim.estimate(EXAMPLES / "pangu-ultra-moe.yaml").step_time_s
    assert figures.estimate.fits and figures.run.cost and figures.serving.cost_per_million_tokens


def test_the_command_lines_scenario_keeps_its_own_files(tmp_path):
    changes = {"cluster.hardware": str(EXAMPLES / "our-a2.yaml"), "plan.ep": 8}
    scenario = pangusim.load_scenario(EXAMPLES / "small-moe.yaml", changes)
    (path := tmp_path / "job.json").write_text(json.dumps(scenario.to_dict()))
    files, first = opening.start(path, tmp_path / "uploads")
    assert first["values"]["cluster.hardware"] == "our-a2.yaml"
    with files.confined():
        assert estimated(first["values"], files).estimate.step_time_s == pangusim.estimate(scenario).step_time_s


@pytest.mark.parametrize(
    ("key", "text", "is_stale"),
    [
        ("plan.tp", "[1", True),
        ("model.hidden_size", "wide", True),
        ("plan.tpp", "2", True),
        ("training.phases", "[{name: a}]", True),
        ("tokens", "lots", False),
        ("serving.tp", "7", False),
    ],
)
def test_a_bad_value_is_explained_at_its_key(ask, small, key, text, is_stale):
    reply = ask("estimate", small | {key: text})
    assert reply["problems"][0]["key"].startswith(key) and reply["problems"][0]["remedy"]
    assert ("html" not in reply) == is_stale


def test_a_config_replaces_only_the_model(ask, files, small):
    config = {"model_type": "llama", "num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
    config |= {"intermediate_size": 1024, "vocab_size": 1000}
    (files.uploads / FOLDER / "config.json").write_text(json.dumps(config), encoding="utf-16")
    values = ask("upload", small | {"model.n_group": "2", "plan.layout": "Et*13|t*14L", "plan.ep": "1"})["values"]
    scenario = scenario_of(values, files)
    assert (scenario.model.hidden_size, scenario.model.is_moe, scenario.cluster.devices) == (512, False, 16)
    assert scenario.plan.layout is None


def test_a_scenario_can_name_a_file_that_came_with_it(ask, files):
    text = read("examples/small-moe.yaml").replace("ascend-910b2", "our-a2.yaml")
    (files.uploads / FOLDER / "job.yaml").write_text(text)
    assert "together" in ask("upload", {})["problems"][-1]["message"]
    assert str(files.uploads) not in json.dumps(ask("upload", {}))
    shutil.copy(EXAMPLES / "our-a2.yaml", files.uploads / FOLDER)
    assert ask("upload", {})["values"]["cluster.hardware"] == f"{FOLDER}/our-a2.yaml"


def test_suggestions_leave_locked_keys_alone_and_rescue_a_plan_that_does_not_fit(ask, small):
    assert "Do not recompute" in ask("suggestions", small | {"plan.tp": "4"})["html"]["suggestions"]
    locked = ask("suggestions", small | {"plan.tp": "4"}, ["plan.recompute"])["html"]["suggestions"]
    assert "Do not recompute" not in locked
    too_large = ask("suggestions", small | {"plan.recompute": "none", "plan.micro_batch": "4"})["html"]["suggestions"]
    assert "Recompute <code>full</code>" in too_large


def test_a_sweep_says_why_a_value_has_no_estimate(ask, small):
    html = ask("sweep", small | {"plan.layout": "Et*13|t*14L"}, key="plan.pp", values="1,2,3")["html"]["sweep"]
    assert re.findall(r'aria-label="Apply: plan.pp (\d)"', html) == ["1", "2"] and "use " in html
    assert ask("sweep", small, key="routing.skew", values="none, typical")["html"]["sweep"].count("Apply:") == 2
    assert "thousands" in ask("sweep", small, key="cluster.devices", values="1,024")["problems"][0]["message"]


def test_a_sweep_with_best_plans_is_a_what_if(ask, files, small):
    values, locked = small | {"plan.tp": "1", "plan.cp": "1"}, ["plan.pp", "plan.ep", "plan.tp", "plan.cp"]
    html = ask("sweep", values, locked, key="cluster.devices", values="32", replan="on")
    (applied,) = re.findall(r"data-values='(.*?)'", html["html"]["sweep"])
    table = pangusim.what_if(scenario_of(values, files), {"cluster.devices": [32]}, replan="recompute", jobs=1)
    assert estimated(json.loads(applied), files).estimate.tokens_per_s == table.rows[0].estimate.tokens_per_s
