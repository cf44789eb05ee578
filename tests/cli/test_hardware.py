import pytest
from support import ROOT

import pangusim

NAMES = sorted(path.stem for path in (ROOT / "hardware").glob("*.yaml"))


def test_the_list_has_every_profile(cli):
    profiles = {row["name"]: row for row in cli("hardware", "--json").json()["profiles"]}
    assert list(profiles) == NAMES
    assert profiles["a100-80g"]["peak_tflops"] == 312
    out = cli("hardware").out
    assert all(name in out for name in NAMES) and "ascend-a3-560t *" in out


@pytest.mark.parametrize("name", NAMES)
def test_every_constant_has_a_kind_and_a_source(cli, name):
    constants = cli("hardware", name.upper(), "--json").json()["constants"]
    assert len(constants) > 40
    assert all(c["kind"] in ("datasheet", "measured", "fitted", "assumed") and c["source"] for c in constants)


def test_an_own_profile_shows_its_changes_over_the_base(cli, tmp_path):
    (path := tmp_path / "ours.yaml").write_text(
        "extends: ascend-910b2\nscale_out:\n  bandwidth: {value: 400 Gb/s, kind: measured, source: '[bold]our test'}\n"
    )
    constants = {c["key"]: c for c in cli("hardware", path, "--json").json()["constants"]}
    assert constants["scale_out.bandwidth"]["value"] == 50e9
    assert constants["chip.cores"]["value"] == 24
    (row,) = (line for line in cli("hardware", path).out.splitlines() if "scale_out.bandwidth" in line)
    assert row.split() == ["scale_out.bandwidth", "400", "Gb/s", "measured", "[bold]our", "test"]


def test_a_misspelt_name_gets_the_nearest(cli):
    run = cli("hardware", "cloudmatrix")
    assert run.status == 2 and "cloudmatrix384" in run.err


@pytest.mark.parametrize(
    ("arguments", "column", "cell"), [((), "name", "a100-80g"), (("ascend-910b2",), "key", "chip.cores")]
)
def test_the_function_gives_what_the_command_prints(cli, tmp_path, arguments, column, cell):
    result = pangusim.describe_hardware(*arguments)
    assert result.to_dict() == cli("hardware", *arguments, "--json").json()
    assert cell in result.to_frame()[column].tolist()
    assert result.summary() in repr(result) and len(repr(result)) < 200
    assert cell in result.write_report(tmp_path / "hardware.md")[0].read_text(encoding="utf-8")
