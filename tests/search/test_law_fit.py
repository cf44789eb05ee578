"""Fitting the laws to simulated runs, whose losses come from the published formulas as written out here."""

import math
import random
from itertools import product

import pytest
from support import ROOT

import pangusim
from pangusim.search.identity import differences, identity
from pangusim.search.runs_table import read_training_runs
from pangusim.search.space import load_space

TINY = ROOT / "tests" / "search" / "data" / "tiny.yaml"
HEADER = (
    "total_params,active_params,n_routed_experts,num_experts_per_tok,n_shared_experts,hidden_size,"
    "moe_intermediate_size,tokens,loss"
)
KNOWN = {
    "ludziejewski": {"a": 28, "alpha": -0.17, "delta": -0.26, "b": 45, "beta": -0.19, "omega": 0.5, "c": 1.5},
    "tian": {"a": 1.1, "d": -0.07, "beta": -0.1, "dense_alpha": 0.32, "dense_beta": 0.35, "dense_e": 1.6},
    "zhao": {"alpha": 0.22, "b": 15000, "beta": 0.44, "eps": 1.6},
}


def by_ludziejewski(total, active, experts, top_k, shared, granularity, tokens):
    e = 1 / (1 / (13 / 9 * (total / active - 1) + 1 / (1 / 2.0732 - 1 / 290.4521)) + 1 / 290.4521)
    by_size = 28 * e**-0.26 * active ** (-0.17 + 0.0098 * math.log(e))
    return by_size + 45 * e**0.5 * tokens ** (-0.19 - 0.0259 * math.log(e)) + 1.5


def by_tian(total, active, experts, top_k, shared, granularity, tokens):
    log = math.log2(granularity)
    power = 1.1 - 0.07 * math.log10(6 * active * tokens) + 0.0167 * log**2 - 0.1 * log
    leverage = ((top_k + shared) / (experts + shared) + 0.0163) ** power
    return 1.6 + 482.01 / (leverage * active) ** 0.32 + 2085.43 / tokens**0.35


def by_zhao(total, active, experts, top_k, shared, granularity, tokens):
    g, s = top_k + shared, shared / (top_k + shared)
    routing = 0.1577 * g + 7.2446 / g + 5.1395 * s**2 - 3.2363 * s
    routed = routing * (total**-0.22 + 0.0013 * active**-0.22 + 0.045 * active / total)
    return routed + 38.051 * total**-0.22 + 15000 * tokens**-0.44 + 31.0958 * active**-0.22 + 1.6


def simulated(path, law, noise=0.0):
    rng, lines = random.Random(0), [HEADER]
    for active, experts, _ in product([5e7, 2e8, 8e8, 3e9], [16, 64, 256], range(2)):
        top_k, shared, width = rng.choice([2, 4, 8]), rng.choice([0, 1, 2]), rng.choice([128, 256, 512, 1024])
        total = round(active * (0.3 + 0.7 * (experts + shared) / (top_k + shared)))
        for tokens in (2e9, 1e10, 8e10):
            loss = law(total, active, experts, top_k, shared, 2048 / width, tokens) * rng.lognormvariate(0, noise)
            lines.append(f"{total},{active:.0f},{experts},{top_k},{shared},1024,{width},{tokens / 1e9:g}B,{loss:.7f}")
    path.write_text("\n".join(lines) + "\n")
    return path


@pytest.mark.parametrize(("name", "law"), [("ludziejewski", by_ludziejewski), ("tian", by_tian), ("zhao", by_zhao)])
def test_a_fit_recovers_known_coefficients(tmp_path, name, law):
    space = load_space(TINY, {"loss.runs": simulated(tmp_path / "runs.csv", law), "loss.laws": [name]})
    fit = space.law_fits.fits[name]
    assert getattr(space.loss, name).model_dump(include=set(KNOWN[name])) == pytest.approx(KNOWN[name], rel=0.01)
    assert fit.held_out_error < 1e-4 < 0.01 < fit.published_error


def test_the_held_out_error_is_the_noise_for_the_true_law_and_more_for_the_others(tmp_path):
    fits = pangusim.fit_loss_laws(simulated(tmp_path / "runs.csv", by_tian, noise=0.002))
    errors = fits.to_frame().set_index("law")
    mean_noise = 0.002 * math.sqrt(2 / math.pi)
    assert errors["held_out_error"]["tian"] == pytest.approx(mean_noise, rel=0.35)
    assert errors["held_out_error"]["ludziejewski"] > 2 * mean_noise
    assert all(errors["fitted_error"] < errors["held_out_error"])
    pasted = load_space(TINY, {"loss": fits.to_dict()["loss"]})
    assert pasted.loss.tian == fits.coefficients["tian"]


def test_a_search_shows_the_errors_and_belongs_to_its_runs(tmp_path, search):
    runs = simulated(tmp_path / "runs.csv", by_ludziejewski)
    changes = {"loss.runs": runs, "loss.laws": "ludziejewski"}
    done = search("--trials", 1, "--json", *(f"--set={key}={value}" for key, value in changes.items()))
    assert done.json()["law_fits"]["laws"]["ludziejewski"]["runs"] == 72
    assert "Held out" in (search.folder / "report.html").read_text(encoding="utf-8")
    before = identity(load_space(TINY, changes), "nsga2", 0)
    simulated(runs, by_ludziejewski, noise=0.001)
    assert differences(before, identity(load_space(TINY, changes), "nsga2", 0)).chosen == ["space (loss.runs)"]


def test_sizes_can_come_from_named_models_and_a_spreadsheets_file(tmp_path):
    (tmp_path / "runs.csv").write_text("My runs\nModel;Tokens;Final loss\ndeepseek-v3;14.8T;1,85\nllama-2-7b;2T;2,1\n")
    runs = read_training_runs(tmp_path / "runs.csv")
    assert (list(runs.tokens), list(runs.loss)) == ([14.8e12, 2e12], [1.85, 2.1])
    assert list(runs.sizes.total_params) == pytest.approx([671e9, 6.74e9], rel=1e-3)


def test_a_law_whose_columns_are_missing_keeps_its_coefficients(tmp_path):
    rows = [line.split(",") for line in simulated(tmp_path / "runs.csv", by_ludziejewski).read_text().splitlines()]
    (tmp_path / "runs.csv").write_text("\n".join(",".join(row[:2] + row[-2:]) for row in rows))
    fits = pangusim.fit_loss_laws(tmp_path / "runs.csv")
    assert list(fits.fits) == ["ludziejewski"]
    assert "Zhao's law was not fitted, because the table has no column num_experts_per_tok" in fits.warnings[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("total_params,tokens,loss\n1B,20B,2.5", "no column active_params"),
        ("total_params,active_params,tokens,loss\n1.2,0.3,20B,2.5", r":2: column total_params: 1\.2 is out of range"),
        ("total_params,active_params,tokens,loss\n1B,2B,20B,2.5", "at most total_params"),
        ("total_params,active_params,tokens,loss\n2B,1B,20B,nan", "not a number"),
        ("total_params,active_params,tokens,loss\n2B,1B,20B,2.5", "needs 8 runs"),
        ("model,tokens,loss\ndeepsek-v3,20B,2.5", "did you mean 'deepseek-v3'"),
    ],
)
def test_a_bad_table_names_its_fault(tmp_path, text, message):
    (tmp_path / "runs.csv").write_text(text)
    with pytest.raises(pangusim.InputError, match=message):
        pangusim.fit_loss_laws(tmp_path / "runs.csv")
