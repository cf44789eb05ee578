import csv
import io
import re
import shlex

import pandas as pd
import pytest
from markdown_it import MarkdownIt
from PIL import Image

from pangusim import InputError, __version__
from pangusim.report.content.charts import Chart
from pangusim.report.content.document import Column, Report, Section, Table, command_line
from pangusim.report.content.palette import CAUSE_COLOURS
from pangusim.report.output import write_chart, write_report
from pangusim.report.render.tables import shown, to_csv
from pangusim.step.breakdown import CAUSES


@pytest.mark.parametrize("text", ["=1+1", "+1", "-a", "@SUM(A1)", " =1", "\t=1", "\r=1", "a;=1", ["x;=1"]])
@pytest.mark.parametrize("separator", [",", ";"])
def test_no_csv_cell_is_a_formula(text, separator):
    written = to_csv(pd.DataFrame({str(text): [text], "kind": pd.Categorical([str(text)])}))
    cells = [cell for row in csv.reader(io.StringIO(written, newline=None), delimiter=separator) for cell in row]
    assert cells and not any(cell.strip().startswith(tuple("=+-@")) for cell in cells)


def test_csv_keeps_numbers_and_plain_text():
    frame = pd.DataFrame({"a": [-1.5, None], "b": [-3, "qwen3-30b"], "c": [True, False]})
    assert to_csv(frame) == "a,b,c\n-1.5,-3,True\n,qwen3-30b,False\n"


def test_a_long_table_is_cut_on_the_page_and_says_so():
    frame = pd.DataFrame({"n": [1024, None, 3], "ok": [True, False, True], "other": 0})
    part = shown(Table("t", "T", frame, {"n": Column("N", ",d"), "ok": Column("OK")}, max_rows=2))
    assert part.rows == [["1,024", "yes"], ["\u2013", "no"]]
    assert part.kinds == ["number", "short"]
    assert "first 2 of 3 rows" in part.caption


def test_markdown_keeps_names_as_text_and_links_to_its_files(every_block, odd_name, tmp_path):
    files = write_report(every_block, tmp_path / "my report.MD")
    assert sorted(files) == sorted(tmp_path.iterdir())
    tokens = MarkdownIt("commonmark").enable("table").parse(files[0].read_text(encoding="utf-8"))
    inline = [child for token in tokens for child in token.children or []]
    assert not [token for token in tokens + inline if token.type.startswith(("html", "em_"))]
    texts = [token.content for token in inline if token.type == "text" and "A1" in token.content]
    assert len(texts) > 10 and all(odd_name in text for text in texts)
    assert f"name: {odd_name}\n```\n" in [token.content for token in tokens if token.type == "fence"]
    links = {token.attrs.get("src") or token.attrs.get("href") for token in inline} - {None}
    assert links == {file.name.replace(" ", "%20") for file in files[1:]}

    images = [file for file in files if file.suffix == ".png"]
    assert len(images) == 6
    for image in images:
        assert image.stat().st_size < 60_000 and len(Image.open(image).getcolors()) > 20


def test_html_is_one_file_with_each_table_as_csv_beside_it(every_block, odd_name, tmp_path):
    page, table = write_report(every_block, tmp_path / "r.html")
    assert table.name == "r-rows.csv"
    assert f"pangusim {__version__}" in (text := page.read_text(encoding="utf-8"))
    assert "<u>x" not in text and not re.search(r"<script [^>]*src=", text)
    frame = pd.read_csv(table)
    assert frame.iloc[0].tolist() == ["'" + odd_name, -0.25, 1]
    assert every_block.frames()["rows"].iloc[0, 0] == odd_name


@pytest.mark.parametrize(("name", "start"), [("a.PNG", b"\x89PNG"), ("a.svg", b"<?xml"), ("a.pdf", b"%PDF")])
def test_any_chart_is_saved_in_the_format_of_its_name(every_block, tmp_path, name, start):
    write_chart([block for block in every_block.blocks() if isinstance(block, Chart)], tmp_path / name)
    content = (tmp_path / name).read_bytes()
    assert content.startswith(start) and b"<u>x" not in content


def test_a_picture_of_an_unknown_format_is_refused(every_block, tmp_path):
    with pytest.raises(InputError, match=r"\.png, \.svg or \.pdf"):
        write_chart(list(every_block.blocks())[1], tmp_path / "a.doc")
    assert not list(tmp_path.iterdir())


def test_tables_cannot_overwrite_each_other():
    table = Table("same", "T", pd.DataFrame({"a": [1]}))
    with pytest.raises(ValueError, match="share a name"):
        Report(title="t", answer=[], sections=[Section("s", [table, table])]).frames()


def test_a_folder_is_refused(tmp_path):
    with pytest.raises(InputError, match="folder"):
        write_report(Report(title="t", answer=["a"]), tmp_path)


def test_the_command_line_survives_a_shell():
    line = command_line("plan", "my job.yaml", set=["plan.layout=Et|tL", "a=1"], seed=0, replan="", max_n=None)
    expected = ["my job.yaml", "--set", "plan.layout=Et|tL", "--set", "a=1", "--seed", "0"]
    assert shlex.split(line) == ["pangusim", "plan", *expected]


def test_each_cause_has_its_own_colour():
    assert len({CAUSE_COLOURS[cause] for cause in CAUSES}) == len(CAUSES)
