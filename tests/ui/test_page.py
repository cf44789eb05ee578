"""The page in Chromium, against the real server. A console error or a request to anywhere else fails a test."""

import json
import subprocess
from urllib.parse import urlencode

import pytest
from chromium import launched
from support import ROOT

import pangusim

EXAMPLES = ROOT / "examples"


@pytest.fixture(scope="module")
def browser():
    with launched() as running:
        yield running


@pytest.fixture(scope="module")
def context(browser):
    shared = browser.new_context(viewport={"width": 1400, "height": 900})
    shared.set_default_timeout(60_000)
    return shared


@pytest.fixture
def open_tab(context, address):
    faults = []

    def opened(values=None):
        page = context.new_page()
        page.on("console", lambda message: message.type == "error" and faults.append(message.text))
        page.on("pageerror", lambda error: faults.append(str(error)))
        page.on("request", lambda request: request.url.startswith(address) or faults.append(request.url))
        page.goto(f"{address}#{urlencode(values)}" if values else address)
        return settled(page)

    yield opened
    for page in context.pages:
        page.close()
    assert faults == []


def settled(page):
    page.wait_for_selector("body:not(.is-waiting) :is([data-measure], #stale:not([hidden]))")
    return page


def field(page, key):
    return page.locator(f'[id="field-{key}"]')


def figure(page, name="tokens_per_s"):
    return float(settled(page).locator(f'[data-measure="{name}"]').get_attribute("data-value"))


def downloaded(page, label, folder):
    page.get_by_text("Download", exact=True).click()
    with page.expect_download() as download:
        page.get_by_role("button", name=label).first.click()
    download.value.save_as(path := folder / download.value.suggested_filename)
    return path


def test_figures_and_downloads_equal_the_command_line(open_tab, small, cli, tmp_path):
    page = open_tab(small | {"serving.input_len": "2048", "serving.output_len": "256"})
    field(page, "training.global_batch").fill("128")
    scenario = downloaded(settled(page), "Scenario", tmp_path)
    assert pangusim.load_scenario(scenario).training.global_batch == 128
    step = cli("estimate", scenario, "--json").json()
    run = cli("capacity", scenario, "--tokens=100B", "--max-devices=16", "--jobs=1", "--json").json()["recommended"]
    serving = cli("serving", scenario, "--json").json()
    names = {"tokens_per_s": step, "mfu": step, "peak_memory_gib": step, "days": run, "cost": run}
    for name, printed in (names | {"cost_per_million_tokens": serving}).items():
        assert figure(page, name) == pytest.approx(printed[name], rel=1e-12), name
    assert page.locator('[data-measure="mfu"] .value').inner_text() == f"{step['mfu']:.1%}"
    peaks = [f"{stage['peak_memory_gib']:.0f}" for stage in step["stages"]]
    assert page.locator(".bar-columns b").all_inner_texts() == peaks
    bubble = page.locator(".bar-rows li", has_text="Pipeline bubble").locator("b").inner_text()
    assert bubble == f"{step['breakdown_s']['bubble'] / step['step_time_s']:.1%}"
    page.locator("canvas").scroll_into_view_if_needed()
    page.wait_for_selector("canvas[width]")
    # Charts are drawn as they scroll into view, which can move the canvas from under a real pointer.
    readout = page.locator("canvas").evaluate(
        """(canvas) => {
          const { left, top } = canvas.getBoundingClientRect();
          canvas.dispatchEvent(new PointerEvent("pointermove", { clientX: left + 29, clientY: top + 5 }));
          return document.querySelector("#timeline .controls span").textContent;
        }"""
    )
    assert "Rank 0" in readout and "Forward F0" in readout

    script = downloaded(page, "MindSpeed launch script", tmp_path)
    assert script.read_text() == cli("export", scenario, "--to=mindspeed").out
    assert subprocess.run(["bash", "-n", script]).returncode == 0
    assert (
        json.loads(downloaded(page, "Trace", tmp_path).read_text())["otherData"]["step_time_s"] == step["step_time_s"]
    )
    assert f"{step['mfu']:.1%} MFU" in downloaded(page, "Report", tmp_path).read_text(encoding="utf-8")


def test_bad_value_undo_reload_and_text_that_stays_text(open_tab, small):
    name = '<img src="x"><u>盘古</u> & #1'
    page = open_tab(small | {"model.name": name})
    assert page.locator("h1").inner_text().startswith(name)
    good = figure(page)
    field(page, "plan.ep").fill("7")
    assert "use plan.ep" in settled(page).locator('[id="problem-plan.ep"]').inner_text()
    assert page.locator("#stale b").inner_text().startswith("Stale") and figure(page) == good
    field(page, "plan.tp").fill(name)
    assert "<img" in settled(page).locator('[id="problem-plan.tp"]').inner_text()
    assert page.locator("img, u").count() == 0

    page.keyboard.press("Control+z")
    page.get_by_role("button", name="Undo").click()
    assert settled(page).locator("#stale").is_hidden() and field(page, "plan.ep").input_value() == "8"
    field(page, "plan.micro_batch").press("ArrowUp")
    doubled = figure(page)
    assert doubled != good and page.locator('[data-measure="tokens_per_s"] .change').inner_text().endswith("%")
    page.wait_for_url("**plan.micro_batch=2**")
    page.reload()
    assert figure(page) == doubled and field(page, "model.name").input_value() == name


def test_slow_answer_never_replaces_a_newer_one(open_tab, small):
    page, held = open_tab(small), []
    page.route("**/api/estimate", lambda route: held.append((route, route.fetch())), times=1)
    field(page, "training.global_batch").fill("256")
    while not held:
        page.wait_for_timeout(20)
    field(page, "training.global_batch").fill("32")
    newer = figure(page)
    route, response = held[0]
    route.fulfill(response=response)
    page.wait_for_timeout(200)
    assert figure(page) == newer and "32 sequences" in page.locator(".subtitle").inner_text()


def test_best_plan_keeps_locks_and_suggestions_deliver(open_tab, small):
    page = open_tab(small)
    before = figure(page)
    first = page.locator("#suggestions:not(.outdated) li").first
    promised = float(first.get_attribute("data-tokens-per-s"))
    first.get_by_role("button").click()
    assert figure(page) == promised > before
    page.get_by_role("button", name="Undo").click()

    for key in ("pp", "ep", "tp", "cp"):
        page.get_by_role("button", name=f"Lock plan.{key}", exact=True).click()
    page.get_by_role("button", name="Find the best plan").click()
    page.wait_for_selector("#plan-applied")
    job = {"model": "deepseek-v2-lite", "plan": {"pp": 2, "ep": 8, "tp": 1, "cp": 1}}
    job |= {"cluster": {"hardware": "ascend-910b2", "devices": 16}, "training": {"seq_len": 4096, "global_batch": 64}}
    assert figure(page) == pangusim.search_plans(job, top=4).best.tokens_per_s > before
    changed = page.locator(".changes code").all_inner_texts()
    assert "plan.recompute" in changed and not {"plan.pp", "plan.ep", "plan.tp", "plan.cp"} & set(changed)


def test_a_search_in_one_tab_can_be_cancelled_and_leaves_another_alone(open_tab, small):
    searching, other = open_tab(small), open_tab(small | {"cluster.devices": "32"})
    own = figure(searching)
    searching.get_by_role("button", name="Sweep").first.click()
    searching.get_by_label("Best plan for each").check()
    searching.get_by_label("Values").fill(", ".join(str(64 * n) for n in range(1, 41)))
    searching.get_by_label("Values").press("Enter")
    field(other, "training.global_batch").fill("128")
    assert "128 sequences" in settled(other).locator(".subtitle").inner_text()
    searching.locator("#sweep-job").get_by_role("button", name="Cancel").click()
    searching.wait_for_selector("#sweep-job", state="hidden")
    assert figure(searching) == own != figure(other)
    assert field(searching, "training.global_batch").input_value() == "64"


def test_sweep_and_compare_also_at_phone_width(open_tab, small):
    page = open_tab(small)
    page.get_by_role("button", name="Pin to compare").click()
    page.get_by_role("button", name="Sweep").first.click()
    page.get_by_role("button", name="Apply: training.global_batch 256").click()
    assert field(page, "training.global_batch").input_value() == "256"
    page.wait_for_selector("#sweep .point")
    assert page.locator("#sweep .chart").first.locator(".point").count() == 5
    page.get_by_role("button", name="Compare 1").click()
    page.wait_for_selector("#compare table")
    assert page.locator("#compare tr", has_text="training.global_batch").locator("td").all_inner_texts() == [
        "64",
        "256",
    ]
    page.set_viewport_size({"width": 375, "height": 700})
    for view in ("inputs", "estimate", "sweep", "compare", "search"):
        page.locator(f'[data-show="{view}"]').click()
        assert page.evaluate("document.documentElement.scrollWidth") <= 375, view


def test_published_run_and_dropped_script(open_tab, small):
    page = open_tab(small)
    page.get_by_text("Published runs", exact=True).press("Enter")
    page.get_by_label("Find a published run").fill("pangu-ultra-moe-6k")
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    page.wait_for_selector("#notice >> text=measured at 17.2 s")
    assert figure(page) == pangusim.estimate(EXAMPLES / "pangu-ultra-moe.yaml").tokens_per_s

    script = EXAMPLES / "megatron-mixtral.sh"
    drop = """text => {
        const dataTransfer = new DataTransfer();
        dataTransfer.items.add(new File([text], "run.sh"));
        dispatchEvent(new DragEvent("drop", {dataTransfer}));
    }"""
    page.evaluate(drop, script.read_text())
    page.wait_for_selector("#notice >> text=Opened run.sh")
    assert figure(page) == pangusim.estimate(pangusim.import_scenario(script).scenario).tokens_per_s


def test_a_script_without_devices_is_asked_about(open_tab, small):
    page = open_tab(small)
    preset = figure(page)
    field(page, "model").select_option("")
    assert figure(page) == preset and field(page, "model.num_hidden_layers").input_value() == "27"
    script = (
        "torchrun --nproc_per_node $N pretrain_gpt.py --num-layers 4 --hidden-size 512 --num-attention-heads 8 "
        "--seq-length 1024 --micro-batch-size 1 --global-batch-size 8 --vocab-size 1024 --bf16"
    )
    page.set_input_files("#file", {"name": "run.sh", "mimeType": "text/plain", "buffer": script.encode()})
    page.fill("#import-again [name=devices]", "8")
    assert figure(page) == preset
    page.select_option("#import-again [name=hardware]", "h800")
    page.click("#import-again button")
    page.wait_for_selector("h1 >> text=8 \u00d7 h800")
    assert field(page, "model.num_hidden_layers").input_value() == "4"


def test_search_folder_is_filtered_and_a_point_loads(open_tab):
    trials = pangusim.open_search(ROOT / "tests/data/stored/search/finished").to_frame()
    page = open_tab()
    assert page.locator("#front [data-trial]").first.is_enabled()
    assert page.locator("#front [data-trial]").count() == trials["pareto"].sum()
    page.get_by_label("Hidden, to").fill("768")
    narrow = trials[trials["hidden_size"] <= 768]
    page.wait_for_selector(f"#front h3 >> text={len(narrow)} of the {len(trials)}")
    page.wait_for_selector("#front .point")
    page.locator("#front .point").last.click(force=True)
    page.wait_for_selector("#notice >> text=Loaded an architecture")
    assert field(page, "model.hidden_size").input_value() == "768"
    assert int(field(page, "model.num_hidden_layers").input_value()) in set(narrow["num_hidden_layers"])
    assert settled(page).locator("#stale").is_hidden()
