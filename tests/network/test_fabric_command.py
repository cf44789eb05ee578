"""`pangusim fabric`, and the case files that it reads."""

import json
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ROOT

from pangusim.errors import InputError
from pangusim.fabric.case import Case, load_case, read_case_document
from pangusim.io.documents import Document, to_yaml

EXAMPLES = ROOT / "examples"
CASE = {"hosts_per_leaf": 1, "spines": 2, "link_gbps": 400, "demand_packets": [[0, 1000], [500, 0]]}
PACKET_US = 4160 / 50e3
ECMP = {"load_balancing": "ecmp"}


@pytest.fixture
def fabric(cli, tmp_path):
    def run(content, *options, encoding="utf-8"):
        path = tmp_path / "case.json"
        path.write_bytes((content if isinstance(content, str) else json.dumps(content)).encode(encoding))
        return cli("fabric", path, *options)

    return run


def test_one_flow_takes_its_packets_and_its_hops(fabric):
    across, inside = (fabric(CASE | {"hosts_per_leaf": n}, "--json").json() for n in (1, 2))
    assert across["completion_us"] == pytest.approx(1003 * PACKET_US + 4)
    assert inside["completion_us"] == pytest.approx(1001 * PACKET_US + 2)
    assert across["lower_bound_us"] == pytest.approx(1000 * 4096 / 50e3)
    assert across["peak_queue_bytes"] == 4160


def test_a_slow_host_sets_the_time(fabric):
    result = fabric(CASE, "--json", "--set", "host_gbps=[400, 100]").json()
    assert result["breakdown_us"]["transfer"] == pytest.approx(4000 * PACKET_US)


def test_given_flows_collide_where_they_say(fabric):
    case = CASE | ECMP | {"hosts_per_leaf": 2, "demand_packets": [[0, 0, 9, 0], [0, 0, 0, 9], [0] * 4, [0] * 4]}
    for spine, packets in ((0, 18), (1, 9)):
        result = fabric(case | {"flows": [[0, 2, 9, 0], [1, 3, 9, spine]]}, "--json")
        assert result.json()["breakdown_us"]["transfer"] == pytest.approx(packets * PACKET_US)
        assert not result.err
    assert "ignored under spray" in fabric(case | {"load_balancing": "spray", "flows": [[0, 2, 9, 0]]}).err
    assert "do not add up" in fabric(case | {"flows": [[0, 2, 9, 0]]}).err
    assert "qps has no effect" in fabric(case | {"qps": 2, "flows": [[0, 2, 9, 0], [1, 3, 9, 0]]}).err


def test_no_traffic_takes_no_time(fabric):
    assert fabric(CASE | ECMP | {"demand_packets": [[5, 0], [0, 5]]}, "--json").json()["completion_us"] == 0


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        ({"id": "row", "case": CASE, "htsim": {}}, "utf-8"),
        (CASE | {"scheduler": "Round-Robin", "buffer_bytes": "1 MiB"}, "utf-8-sig"),
        (to_yaml(CASE).replace("\n", "\r\n"), "utf-16"),
        (to_yaml({"case": CASE}), "gbk"),
    ],
)
def test_other_ways_to_save_a_case(fabric, content, encoding):
    assert fabric(content, "--json", encoding=encoding).json() == fabric(CASE, "--json").json()


def test_a_json_matrix_beyond_the_yaml_limit(fabric):
    case = CASE | {"hosts_per_leaf": 320, "demand_packets": [[1] * 320] * 320}
    assert fabric(case, "--json").json()["breakdown_us"]["transfer"] == pytest.approx(319 * PACKET_US)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CASE | {"spine": 2, "link_gbps": 0}, ["did you mean 'spines'", "link_gbps"]),
        ({"spines": 2}, ["demand_packets: is missing"]),
        (CASE | {"demand_packets": [[0, 1], [1]]}, ["row 1 has 1 values"]),
        (CASE | {"demand_packets": [[0, -1], [1, 0]]}, ["row 0 holds a negative"]),
        (CASE | {"demand_packets": [[0, 1], [1.5, 0]]}, ["row 1 holds 1.5"]),
        (CASE | {"demand_packets": [[0, "x"], [1, 0]]}, ["not a number"]),
        (CASE | {"demand_packets": [[0, math.nan], [1, 0]]}, ["row 0"]),
        (CASE | {"demand_packets": [[]] * 1025}, ["1,024"]),
        (CASE | {"host_gbps": [400]}, ["each of the 2 hosts"]),
        (
            CASE | ECMP | {"flows": [[0, 2, 1, 0], [0, 1, 1, -1]]},
            ["flows.0: names no host", "flows.1: leaves"],
        ),
        (CASE | ECMP | {"qps": 4096, "demand_packets": [[9999] * 32] * 32}, ["over the limit"]),
        (json.dumps(CASE)[:-1] + ', "spines": 3}', ["spines: is repeated"]),
        (f"{json.dumps(CASE)}\n{json.dumps(CASE)}", ["case.json:2: a second case"]),
        (to_yaml(CASE) + "scheduler: paced\n", ["case.json:5: scheduler", "rate_paced"]),
    ],
)
def test_bad_cases(fabric, content, words):
    result = fabric(content)
    assert result.status == 2
    assert all(word in result.err for word in words), result.err


NUMBERS = st.sampled_from([0, 1, 2, -1, 0.5, 256, 1e-9, 1e6, 1e12, 10**400, math.inf, math.nan])
WORDS = st.sampled_from([None, True, "", "none", "ecmp", "drop", "rate_paced", "1 MB"])
VALUES = st.recursive(NUMBERS | WORDS, lambda inner: st.lists(inner, max_size=4), max_leaves=8)
TABLES = st.lists(st.lists(NUMBERS, min_size=2, max_size=4), max_size=3)


@settings(max_examples=300)
@given(st.dictionaries(st.sampled_from(list(Case.model_fields)), NUMBERS | WORDS | VALUES | TABLES, max_size=3))
def test_any_values_give_an_answer_or_an_input_error(changes):
    busy = {"buffer_bytes": 1e5, "demand_packets": [[0, 900, 1], [5, 0, 0], [0, 900, 0]]}
    try:
        result = load_case(Document(CASE | busy | changes)).simulate().to_dict()
    except InputError:
        return
    json.dumps(result, allow_nan=False)
    assert result["completion_us"] >= result["lower_bound_us"] * 0.999999


@settings(max_examples=150)
@given(
    st.sampled_from([json.dumps(CASE), to_yaml(CASE)]),
    st.integers(0, 99),
    st.integers(0, 9),
    st.binary(max_size=4),
)
def test_damaged_files_give_only_input_errors(tmp_path_factory, text, start, length, junk):
    path = tmp_path_factory.getbasetemp() / "damaged.json"
    path.write_bytes(text.encode()[:start] + junk + text.encode()[start + length :])
    try:
        assert load_case(read_case_document(path)).hosts == 2
    except InputError as error:
        assert "damaged.json" in str(error)


def test_the_examples_show_what_they_say(cli):
    def result(name, *settings):
        options = [word for setting in settings for word in ("--set", setting)]
        return cli("fabric", EXAMPLES / f"fabric-{name}.yaml", "--json", *options).json()

    assert result("incast", "scheduler=rate_paced")["peak_queue_bytes"] < result("incast")["peak_queue_bytes"] / 6
    times = [result("ecmp", change)["completion_us"] for change in ("qps=1", "qps=8", "load_balancing=spray")]
    assert times[0] > 1.5 * times[1] > 2 * times[2]
    thin = result("dispatch", "cluster.network.oversubscription=8")
    assert thin["completion_us"] > 1.5 * result("dispatch")["completion_us"]


def test_plots(cli, tmp_path):
    shown = cli("fabric", EXAMPLES / "fabric-incast.yaml", "--plot", tmp_path / "incast.PNG")
    assert "busiest link: receiver port" in shown.out
    assert (tmp_path / "incast.PNG").read_bytes().startswith(b"\x89PNG")
    assert cli("fabric", EXAMPLES / "fabric-incast.yaml", "--plot", tmp_path / "incast.doc").status == 2
    inside = cli("fabric", EXAMPLES / "fabric-dispatch.yaml", "--set", "plan.ep=8", "--plot", tmp_path / "no.png")
    assert inside.status == 0
    assert "inside one scale-up domain" in inside.out
    assert "was not written" in inside.err
