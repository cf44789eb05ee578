"""Each kind of report, opened from a file in headless Chromium."""

from contextlib import contextmanager

import pytest
from chromium import launched
from support import ROOT

from pangusim.report.output import write_report

SMALL = ROOT / "examples" / "small-moe.yaml"
FIXED = [f"--set=plan.{key}" for key in ("pp=2", "vpp=1", "cp=1", "ep=8", "etp=1", "schedule=1f1b")]
COMMANDS = {
    "estimate": [ROOT / "examples" / "pangu-ultra-moe.yaml"],
    "plan": [SMALL, *FIXED, "--top=3"],
    "search": ["small-moe", *FIXED, "--trials=4", "--jobs=1"],
    "whatif": [SMALL, *FIXED, "--vary=cluster.scale.compute=0.5,2"],
    "experts": [ROOT / "examples" / "expert_loads.csv", "--devices=8"],
    "fabric": [ROOT / "examples" / "fabric-incast.yaml"],
    "capacity": [SMALL, *FIXED, "--tokens=100B", "--deadline=20d", "--max-devices=128"],
}
DRAWN_MARKS = """chart => [...chart.querySelectorAll('.trace .point, .trace .js-line, .hm image')]
    .filter(mark => mark.getBoundingClientRect().width > 0).length"""


@pytest.fixture(scope="module")
def browser():
    with launched() as running:
        yield running


@contextmanager
def opened(browser, path):
    """The page, checked afterwards at phone width and in print."""
    page = browser.new_page(viewport={"width": 1100, "height": 800}, offline=True)
    problems = []
    page.on("console", lambda message: message.type == "error" and problems.append(message.text))
    page.on("pageerror", lambda error: problems.append(str(error)))
    page.on("request", lambda request: request.url == path.as_uri() or problems.append(request.url))
    page.goto(path.as_uri())
    yield page
    charts = page.locator(".chart").all()
    assert charts and all(chart.evaluate(DRAWN_MARKS) for chart in charts)
    page.set_viewport_size({"width": 375, "height": 800})
    page.wait_for_function("[...document.querySelectorAll('.main-svg')].every(svg => svg.clientWidth < 375)")
    assert page.evaluate("document.documentElement.scrollWidth") <= 375
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    page.wait_for_function("[...document.querySelectorAll('.main-svg')].every(svg => svg.clientWidth == 680)")
    page.close()
    assert problems == []


@pytest.mark.parametrize("kind", COMMANDS)
def test_report_opens_offline_with_every_chart_drawn(kind, browser, cli, tmp_path):
    path = tmp_path / "report.html"
    run = cli(kind, *COMMANDS[kind], *(["--out", tmp_path] if kind == "search" else ["--report", path]))
    assert run.status == 0, run.err
    with opened(browser, path) as page:
        assert page.locator(".answer").inner_text().strip()
        assert page.locator("pre").last.inner_text().startswith(f"pangusim {kind} ")


def test_names_stay_text_and_tables_download(browser, every_block, odd_name, tmp_path):
    path, table = write_report(every_block, tmp_path / "report.html")
    with opened(browser, path) as page:
        assert page.title() == page.locator("h1").inner_text() == odd_name
        assert page.locator("p code").all_inner_texts() == ["code"]
        page.evaluate("Plotly.Fx.hover(document.querySelector('.chart'), [{curveNumber: 0, pointNumber: 0}])")
        for text in (".hovertext", ".ytick", ".xtitle", ".annotation"):
            assert "<u>x</u>" in page.locator(text).first.text_content()
        assert page.locator("main u, .chart a").count() == 0
        with page.expect_download() as download:
            page.get_by_text("Download CSV").click()
        assert download.value.path().read_bytes() == table.read_bytes()
