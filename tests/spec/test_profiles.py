"""Shipped profiles, and those that users copy or extend."""

import json
import shutil
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scenarios import run, scenario
from support import DATA, ROOT

import pangusim
from pangusim import InputError, load_scenario
from pangusim.spec.profiles import load_profile, profile_names

STORED = DATA / "stored"


def own_profile(folder, text):
    (folder / "own.yaml").write_text(text)
    return load_profile(str(folder / "own.yaml"))


@pytest.mark.parametrize("name", profile_names())
def test_every_shipped_constant_has_a_source_and_a_copy_loads_anywhere(name, tmp_path):
    profile = load_profile(name.upper())
    assert profile.hardware.description
    for constant in profile.constants.values():
        assert constant.provenance.model_fields_set == {"kind", "source"}, constant.key
    assert load_profile(shutil.copy(profile.path, tmp_path)).hardware == profile.hardware


def test_peaks_are_dense():
    """https://github.com/allenai/OLMo-core/pull/614"""
    peaks = {name: load_profile(name).hardware.chip.matmul_flops for name in ("a100-80g", "h100", "h200")}
    assert peaks == {"a100-80g": 312e12, "h100": 989e12, "h200": 989e12}


def test_an_extension_changes_only_what_it_names(tmp_path):
    own = own_profile(tmp_path, "extends: Ascend-910B2\nscale_out:\n  bandwidth: 400 Gb/s\nhost:\n")
    base = load_profile("ascend-910b2").hardware
    assert own.hardware == base.replaced({"scale_out.bandwidth": 50e9}).model_copy(update={"name": "own"})
    assert own.constants["scale_out.bandwidth"].provenance.kind == "assumed"
    assert own.constants["chip.cores"].provenance.kind == "datasheet"


def test_a_profiles_errors_come_at_once_with_their_lines(tmp_path):
    with pytest.raises(InputError) as caught:
        own_profile(
            tmp_path,
            "extends: h100\nchip:\n  memory_bytes: 80\n  core: 100\n"
            "scale_out:\n  bandwidth: 400 gb/s\n  qps: {value: 2, kind: guessed}\n  efficiency: 95\n",
        )
    for part in (
        "own.yaml:3: chip.memory_bytes: '80' needs a unit",
        "own.yaml:4: chip.core: unknown key; did you mean 'cores'",
        "own.yaml:6: scale_out.bandwidth: '400 gb/s' could mean bits or bytes",
        "own.yaml:7: scale_out.qps.kind: 'guessed' is not known",
        "own.yaml:8: scale_out.efficiency: 95 is over the limit; use at most 1",
    ):
        assert part in str(caught.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: own.yaml", "in a circle"),
        ("extends: h1000", "own.yaml:1: extends: .*did you mean 'h100'"),
        ("extend: h100", "own.yaml:1: extend: unknown key; did you mean 'extends'"),
        ("chip:\n  cores: 20", "own.yaml:1: .*add extends"),
        ("extends: h100\nformat: 2", "own.yaml:2: format: .*at most 1"),
        ("extends: h100\nchip: fast", "own.yaml:2: chip: must hold keys"),
        (
            "extends: h100\nscale_up:\n  domain_devices: 12",
            "own.yaml:3: scale_up.domain_devices: must be whole",
        ),
    ],
)
def test_a_profile_that_cannot_be_used_says_why(text, message, tmp_path):
    with pytest.raises(InputError, match=message):
        own_profile(tmp_path, text)


def test_scale_and_network_change_the_scenarios_copy_only():
    changes = {"cluster.scale.scale_up_bandwidth": "2x", "cluster.network.load_balancing": "Spray"}
    hardware, base = (
        scenario(hardware="cloudmatrix384", changes=changes).hardware,
        load_profile("cloudmatrix384"),
    )
    assert (hardware.scale_up.bandwidth, hardware.scale_up.die_bandwidth) == (2 * 196e9, 2 * 270e9)
    assert (hardware.scale_out.load_balancing, base.hardware.scale_out.load_balancing) == ("spray", "ecmp")


def test_paths_in_a_file_start_at_the_file_and_paths_in_set_at_the_working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    own_profile(tmp_path, "extends: ascend-910b3")
    stored = load_scenario(STORED / "scenario.yaml")
    assert load_scenario(stored.to_dict()).hardware.name == "our-a2"
    assert load_scenario(STORED / "scenario.yaml", {"cluster.hardware": "own.yaml"}).hardware.name == "own"


def test_files_stored_by_the_first_release_still_open():
    stored = load_scenario(STORED / "scenario.yaml")
    assert (stored.training.seq_len, stored.hardware.scale_out.bandwidth) == (8192, 100e9)
    assert (stored.hardware.chip.memory_bytes, stored.hardware.scale_up.efficiency) == pytest.approx((60 * 2**30, 0.7))
    assert [stage.layers for stage in pangusim.estimate(stored).stages] == [5, 4, 4, 3]


@pytest.mark.parametrize("name", ["pangu-ultra-moe", "pangu-job", "small-moe"])
def test_the_example_scenarios_open(name):
    assert load_scenario(ROOT / "examples" / f"{name}.yaml").model.is_moe


def extremes(written):
    """The ends of a constant's range, in its own unit."""
    unit = str(written).partition(" ")[2]
    return [f"{number} {unit}" for number in (0, 1e-3, 1, 3, 1e6, 1e9)]


CONSTANTS = load_profile("cloudmatrix384").constants
NUMBERS = [(key, v) for key, c in CONSTANTS.items() if str(c.written)[0].isdigit() for v in extremes(c.written)]


@settings(max_examples=40)
@given(base=st.sampled_from(["ascend-910b2", "h100"]), values=st.lists(st.sampled_from(NUMBERS), max_size=3))
def test_extreme_constants_give_finite_numbers_or_an_input_error(base, values, tmp_path):
    data = {"extends": base}
    for key, value in values:
        data.setdefault(key.split(".")[0], {})[key.split(".")[1]] = value
    (tmp_path / "own.json").write_text(json.dumps(data))
    with suppress(InputError):
        result = run(hardware=str(tmp_path / "own.json"), changes={"routing.skew": "typical"}, tp=2, pp=2, ep=16)
        json.dumps(result.to_dict(), allow_nan=False)
        assert sum(result.breakdown_s.values()) == pytest.approx(result.step_time_s)
