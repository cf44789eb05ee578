import json
import re

import pytest

from pangusim import Infeasible, InputError, compare_clusters, load_scenario
from pangusim.report.compare import sentences

NARROWER = {"tp": 1, "ep": 8}
MOST = 64


@pytest.fixture
def clusters(job):
    path = job(NARROWER, training={"seq_len": 2048, "global_batch": 384})
    return [
        load_scenario(path, {"cluster.hardware": name, "cluster.price": price})
        for name, price in (("ascend-910b2", 1), ("h800", 4))
    ]


def compare(scenarios, **options):
    return compare_clusters(scenarios, "200B", max_devices=MOST, **options)


def every_size(scenario):
    sized = [load_scenario(scenario, {"cluster.devices": devices}) for devices in range(8, MOST + 1, 8)]
    return [row.run for row in compare(sized).rows if row.run]


def priced(scenarios, place, price):
    return [load_scenario(s, {"cluster.price": price}) if at == place else s for at, s in enumerate(scenarios)]


def test_each_row_is_what_trying_every_size_finds(clusters):
    runs = [every_size(scenario) for scenario in clusters]
    budget = 1.001 * max(sorted(run.cost for run in own)[1] for own in runs)
    for row, own in zip(compare(clusters, budget=budget).to_dict()["rows"], runs, strict=True):
        assert row["days"] == min(run.days for run in own if run.cost <= budget) and row["cost"] <= budget
        hours = (row["devices"] + row["spare_devices"]) * row["days"] * 24
        assert row["cost"] == pytest.approx(hours * row["price"])
    days = 1.001 * runs[0][2].days
    for row, own in zip(compare(clusters, deadline=f"{days} d").rows, runs, strict=True):
        assert row.run.cost == min(run.cost for run in own if run.days <= days)


@pytest.mark.parametrize("goal", [{}, {"deadline": "60d"}, {"budget": "1M"}])
def test_the_choice_flips_at_the_flip_price(clusters, goal):
    result = compare(clusters, **goal)
    flips = {place: row.flip_price for place, row in enumerate(result.rows) if row.flip_price}
    assert result.rows.index(result.best) in flips
    for place, price in flips.items():
        below, above = (compare(priced(clusters, place, price * x), **goal).best.name for x in (0.99, 1.01))
        assert below == result.rows[place].name != above


def test_a_small_difference_is_too_close_to_call(clusters):
    level = compare(clusters).rows[1].flip_price
    for factor, close in ((1.03, True), (3, False)):
        assert compare(priced(clusters, 1, level * factor)).rows[1].too_close_to_call is close


def test_the_price_argument_wins_and_a_budget_needs_one(clusters):
    assert [row.run.request.price for row in compare(clusters, price=7).rows] == [7, 7]
    with pytest.raises(InputError, match=r"h800 has none; .* cluster\.price: 2"):
        compare(priced(clusters, 1, None), budget="1M")


def test_a_budget_that_buys_nothing_is_told_one_that_does(clusters):
    with pytest.raises(Infeasible) as raised:
        compare(clusters[:1], budget=1)
    (enough,) = re.findall(r"`budget=(\S+)`", raised.value.reason)
    assert compare(clusters[:1], budget=enough).best.run


def test_the_command_keeps_a_scenario_with_no_answer_as_a_row(cli, clusters, tmp_path):
    clusters.insert(1, load_scenario(clusters[0], {"cluster.scale.memory_capacity": 0.001}))
    paths = [tmp_path / f"{name}.json" for name in ("a2", "tiny", "h800")]
    for path, scenario in zip(paths, clusters, strict=True):
        path.write_text(json.dumps(scenario.to_dict()))
    arguments = ["compare", *paths, "--tokens", "200B", "--max-devices", MOST, "--deadline", "60d"]
    answer = cli(*arguments, "--json").json()
    assert answer == compare(paths, deadline="60d").to_dict()
    assert [(row["name"], row["devices"] is None, row["reason"] is None) for row in answer["rows"]] == [
        ("a2", False, True),
        ("tiny", True, False),
        ("h800", False, True),
    ]
    result = cli(*arguments, "--report", tmp_path / "compare.html")
    assert result.status == 0 and "tiny has no answer" in result.out and "up to a price of" in result.out
    assert "Cost against days" in (tmp_path / "compare.html").read_text()
    late = cli(*arguments, "--deadline", "1min", "--json", "--report", tmp_path / "late.html")
    assert late.status == 1 and len(late.json()["rows"]) == 3 and "No size meets the deadline" in late.err


@pytest.mark.parametrize(
    ("scenarios", "options", "key"),
    [("a2.yaml", {}, "scenarios"), ([], {}, "scenarios"), (["x"], {"prize": 1}, "prize")],
)
def test_bad_arguments_are_named(scenarios, options, key):
    with pytest.raises(InputError) as raised:
        compare_clusters(scenarios, "1T", **options)
    assert raised.value.problems[0].key == key


def test_each_row_says_what_any_framework_would_gain(job):
    path = job(NARROWER | {"pp": 2})
    path.write_text(path.read_text().replace('"schedule": "1f1b", "vpp": 1, ', ""))
    own, unlimited = (load_scenario(path, {"software.framework": name}) for name in ("auto", "any"))
    result = compare([own, unlimited])
    limited, free = result.rows
    gain = free.run.tokens_per_s / limited.run.tokens_per_s - 1
    assert result.to_dict()["rows"][0]["any_framework"]["gain"] == pytest.approx(gain) and gain > 0
    assert free.any_framework is None
    assert f"throughput would be {gain:.1%} higher" in sentences(result)[-1]


@pytest.mark.parametrize(("price", "said"), [(1.5, "50% more"), (10, "10.0 times as much")])
def test_a_large_difference_is_given_as_a_factor(clusters, price, said):
    assert said in sentences(compare(priced(clusters[:1] * 2, 1, price)))[1]
