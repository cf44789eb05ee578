import contextlib
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from pangusim.errors import InputError
from pangusim.io.documents import read_document
from pangusim.search.designs import Design
from pangusim.search.grid import NOT_A_MODEL, Grid
from pangusim.search.sizes import SizeCounter, sizes_of
from pangusim.search.space import load_space, space_names
from pangusim.spec.loading import load_scenario
from pangusim.spec.model_sources import load_model, preset_names

TINY_DATA = read_document(ROOT / "tests" / "search" / "data" / "tiny.yaml").data
# arXiv 2505.04519: layers, hidden size and experts of the best eight, with totals worked out from them.
PAPERS_EIGHT = [
    (61, 7168, 256, 671),
    (62, 7168, 256, 683),
    (66, 7168, 240, 685),
    (70, 6144, 256, 665),
    (70, 7168, 240, 728),
    (70, 7168, 256, 775),
    (61, 7680, 256, 719),
    (66, 7680, 256, 781),
]


@pytest.fixture(scope="module")
def pangu():
    return Grid(load_space("pangu-ultra-moe"))


@pytest.mark.parametrize(("layers", "hidden", "experts", "total_b"), PAPERS_EIGHT)
def test_the_papers_eight_are_in_the_pangu_space(pangu, layers, hidden, experts, total_b):
    values = dict(zip(pangu.space.axes, (layers, hidden, experts, 2048, 8, 1), strict=True))
    assert all(value in pangu.space.axes[key] for key, value in values.items())
    assert pangu.broken_limits(values) == []
    assert pangu.architecture(values).sizes.total_params / 1e9 == pytest.approx(total_b, abs=1)


def test_the_pangu_space_holds_well_over_10000(pangu):
    within = filter(pangu.admits, map(pangu.values, map(pangu.point, range(pangu.size))))
    assert len(list(islice(within, 12_000))) == 12_000


def test_the_pangu_space_has_the_pangu_job(pangu):
    job = load_scenario(ROOT / "examples" / "pangu-job.yaml")
    assert pangu.space.base.model_copy(update={"serving": None, "software": job.software}) == job
    assert pangu.space.reference.name == "deepseek-v3"


@pytest.mark.parametrize("name", space_names())
def test_shipped_spaces_fix_attention_and_hold_only_valid_models(name):
    grid = Grid(load_space(name))
    assert not {"num_attention_heads", "q_lora_rank", "kv_lora_rank"} & set(grid.space.axes)
    assert sum(grid.admits(grid.values(grid.point(i))) for i in range(0, grid.size, grid.size // 200 | 1)) > 5
    assert NOT_A_MODEL not in grid.removed


@pytest.mark.parametrize("layers", [3, 4, 5, 61])
def test_sizes_scaled_by_depth_equal_a_direct_count(pangu, layers):
    values = {"num_hidden_layers": layers, "hidden_size": 6144, "n_shared_experts": 2}
    assert pangu.architecture(values).sizes == pytest.approx(sizes_of(pangu.model(values), 4096), rel=1e-12)


@pytest.mark.parametrize("name", preset_names())
def test_the_quick_count_equals_a_direct_count_for_every_preset(name):
    model = load_model(name)
    assert SizeCounter(Design.of(model, {}), 4096).sizes({}) == pytest.approx(sizes_of(model, 4096), rel=1e-13)


def test_ranges_lists_and_single_values(tiny):
    vary = {
        "hidden_size": {"min": "1k", "max": "2k", "step": 512},
        "devices": [16, 8, 16],
        "n_shared_experts": 0,
    }
    axes = load_space(tiny, {"vary": vary}).axes
    assert axes == {"hidden_size": (1024, 1536, 2048), "n_shared_experts": (0,), "devices": (8, 16)}


def test_every_key_reaches_the_scenario():
    values = {"intermediate_size": 4096, "num_attention_heads": 32, "q_lora_rank": 768, "kv_lora_rank": 256}
    values |= {"num_experts_per_tok": 4, "n_shared_experts": 3, "devices": 64, "global_batch": 512}
    scenario = Grid(load_space("small-moe", {"vary": values})).scenario(values).to_dict()
    assert (scenario["model"] | scenario["cluster"] | scenario["training"]).items() >= values.items()
    assert scenario["model"]["num_key_value_heads"] == 32


def test_a_dense_space_uses_the_law_that_holds_for_it(tiny):
    space = load_space(tiny, {"model": "llama-2-7b", "vary": {"num_hidden_layers": [8, 16]}, "plan": {}})
    assert space.loss.laws == ("ludziejewski",)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vary.hiden_size": [1]}, "did you mean 'hidden_size'"),
        ({"vary.hidden_size": {"min": 1024, "max": 2000, "step": 256}}, "use max: 1792"),
        ({"vary.hidden_size": {"low": 1, "high": 2}}, "min, max and step"),
        ({"vary.hidden_size": {"min": 1, "max": 10**15}}, "1,024 values"),
        ({"vary.hidden_size": []}, "1,024 values"),
        ({"vary.num_hidden_layers": [6.5]}, "not a whole number"),
        ({"vary.kv_lora_rank": [256], "model": "qwen3-30b-a3b"}, "needs a base model with MLA"),
        ({"vary": {}}, "vary: is empty"),
        ({"limits.total_params.min": "1T"}, "min is above max"),
        ({"limits.total_params": [1, 2]}, "use min, max"),
        ({"limits.total_params.mx": 2}, "did you mean 'max'"),
        ({"limits.active_share.min": 3}, "use at most 1"),
        ({"objectives": ["loss"]}, "must include throughput or mfu"),
        ({"objectives": ["througput"]}, "did you mean 'throughput'"),
        ({"format": 2}, "reads format 1"),
        ({"reference": "deepsek-v3"}, "did you mean 'deepseek-v3'"),
        ({"reference": "llama-2-7b", "loss.laws": ["zhao"]}, "does not hold for dense"),
        ({"model.hidden_size": 2048}, "set vary.hidden_size instead"),
        ({"training.precision": "fp8"}, "training.precision"),
    ],
)
def test_bad_input_names_a_remedy(tiny, changes, message):
    with pytest.raises(InputError, match=message):
        load_space(tiny, changes)


def test_all_problems_come_at_once_with_their_lines(tiny, tmp_path):
    path = tmp_path / "space.yaml"
    path.write_text(tiny.read_text().replace("seq_len", "seqlen").replace("tokens:", "token:") + "trials: 3\n")
    with pytest.raises(InputError) as failure:
        load_space(path)
    for expected in (
        ":29: training.seqlen: unknown",
        ":24: loss.token: unknown",
        ":33: trials: repeats line 32",
    ):
        assert str(failure.value).count(expected) == 1


def test_an_unknown_space_suggests_a_shipped_one():
    with pytest.raises(InputError, match="did you mean 'pangu-ultra-moe'"):
        load_space("pangu-ultra")


def test_a_windows_file_reads_the_same(tiny, tmp_path):
    path = tmp_path / "tiny.yaml"
    path.write_bytes(tiny.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert load_space(path) == load_space(tiny)


JUNK = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["", "1k", "7B", "3%", "mfu"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["min", "max", "step"]), inner),
    max_leaves=4,
)
KEYS = (
    "format model vary vary.hidden_size vary.devices vary.num_experts_per_tok limits limits.granularity "
    "cluster limits.total_params.max objectives loss loss.laws loss.tokens loss.zhao.alpha "
    "loss.ludziejewski.e_start loss.ludziejewski.gamma reference landmarks trials deadline vary.attention "
    "vary.attention.a vary.attention.a.layer_types vary.attention.a.num_attention_heads loss.tian.a loss.max_tokens "
    "loss.runs limits.serving_device_s serving reliability"
)


@settings(max_examples=300)
@given(changes=st.dictionaries(st.sampled_from(KEYS.split()), JUNK, min_size=1, max_size=2))
def test_damaged_spaces_raise_only_input_errors(changes):
    with contextlib.suppress(InputError):
        grid = Grid(load_space(TINY_DATA, changes))
        if grid.admits(last := grid.values(grid.point(grid.size - 1))):
            assert grid.architecture(last).loss_gap > -1
