import contextlib
import io
import json
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import THIRD_PARTY, needs_third_party

from pangusim.errors import InputError
from pangusim.experts.loads import read_loads
from pangusim.io.tables import parse_table

COUNTS = [[1200, 5, 7], [4, 0, 2]]
WIDE = "layer,e0,e1,e2\n0,1200,5,7\n1,4,0,2\n"
LONG = "layer_id,expert_id,count\n0,0,1200\n0,1,5\n0,2,7\n1,2,2\n1,0,4\n"


def binary(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


FORMS = {
    "npy": binary(np.save, np.array(COUNTS, dtype=np.uint16)),
    "fortran order": binary(np.save, np.asfortranarray(COUNTS)),
    "npz": binary(np.savez_compressed, COUNTS),
    "sglang": json.dumps({"logical_count": [[0.0, 0.0, 0.0], *COUNTS], "rank": 0}),
    "bare json in utf-16": json.dumps(COUNTS).encode("utf-16"),
    "wide": WIDE,
    "long": LONG,
    "long by rank": "rank,layer,expert,count\n0,0,0,700\n1,0,0,500\n0,0,1,5\n0,0,2,7\n0,1,0,4\n0,1,2,2\n",
    "omni-infer": ",ep_0,ep_1,ep_2\nlayer_0,1200,5,7\nlayer_1,4,0,2\n",
    "pandas": ",0,1,2\n0,1200,5,7\n1,4,0,2\n",
    "pandas without index": "0,1,2\n1200,5,7\n4,0,2\n",
    "tabs without header": "1200\t5\t7\n4\t0\t2\n",
    "savetxt": binary(np.savetxt, COUNTS),
    "text labels": "domain,layer,e0,e1,e2\narxiv,0,1200,5,7\nbook,0,4,0,2\n",
    "columns out of order": "Expert 3,Expert 1,Expert 2,Layer\n2,4,0,1\n7,1200,5,0\n",
    "chinese excel": ("专家负载,,,\r\n,,,\r\n" + WIDE.upper().replace("\n", "\r\n")).encode("gbk"),
    "german excel": "\ufeffsep=;\nLoads, May\n\nlayer;e0;e1;e2\n0;1.200,0;5,0;7\n\n1;4;0;2\n",
    "quoted thousands": WIDE.replace("1200", '"1,200"'),
}


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("loads") / "loads"

    def run(content):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_loads(path)

    return run


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_counts(read, form):
    assert read(FORMS[form]).counts.tolist() == [COUNTS]


@pytest.mark.parametrize(
    "content",
    [
        binary(np.savez, counts=[[[0, 0], [1, 2]], [[0, 0], [3, 4]]], iteration=[1, 11]),
        "step,layer,e0,e1\n11,1,3,4\n1,1,1,2\n",
        "Iteration;Layer;Expert;Tokens\n1;1;0;1\n1;1;1;2\n11;1;0;3\n11;1;1;4\n",
    ],
)
def test_a_step_axis_keeps_its_numbers(read, content):
    loads = read(content)
    assert (loads.counts.tolist(), list(loads.steps), list(loads.layers)) == (
        [[[1, 2]], [[3, 4]]],
        [1, 11],
        [1],
    )


def oversized():
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    return binary(np.lib.format.write_array_header_1_0, header)


REFUSED = {
    "pickle, which is never loaded": pickle.dumps(COUNTS),
    "object values": binary(np.save, np.array([{}], dtype=object)),
    "over the limit": oversized(),
    "damaged NumPy file": FORMS["npy"][:-3],
    "summed over ranks": binary(np.save, np.ones((2, 2, 2, 2))),
    "name exactly one": binary(np.savez, a=COUNTS, b=COUNTS),
    "rising whole numbers": binary(np.savez, counts=[COUNTS, COUNTS], step=[5, 5]),
    "layer 0, expert 1: nan": "[[1, NaN]]",
    "differ in length": "[[1, 2], [3]]",
    "counts: is repeated": '{"counts": [1], "counts": [2]}',
    "every count is zero": "[[0, 0]]",
    "layer 1 has no load at step 1": "[[[1], [1]], [[1], [0]]]",
    r"(?s):2: column e1: 'x'.*:3: column e0: -4": WIDE.replace("5", "x").replace("4", "-4"),
    ":7: same layer and expert as line 2": LONG + "0,0,9\n",
    "expert 1 is missing": "layer,e0,e2\n0,1,1\n",
    "did you mean 'step'": "stpe,layer,e0,e1\n1,0,1,1\n2,0,1,1\n",
    ":3: has 5 cells": WIDE.replace("4,", "4,4,"),
    "decimal mark or a thousands mark": "layer;e0;e1\n0;1.200;5\n",
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_files_are_refused_with_the_cause(read, message):
    with pytest.raises(InputError, match=message):
        read(REFUSED[message])


PIECES = [b",", b";", b"\n", b'"', b"\t", b" ", b"-", b"[", b"1e999", b"99999999999", b"\0", b"\xff", b"e1"]


@settings(max_examples=600)
@given(
    st.sampled_from(list(FORMS.values())),
    st.lists(
        st.tuples(st.integers(0, 400), st.integers(0, 8), st.sampled_from(PIECES) | st.binary(max_size=3)),
        max_size=4,
    ),
)
def test_damaged_files_only_raise_input_errors(read, content, edits):
    raw = content.encode() if isinstance(content, str) else content
    for place, cut, piece in edits:
        place %= len(raw) + 1
        raw = raw[:place] + piece + raw[place + cut :]
    with contextlib.suppress(InputError):
        assert (read(raw).counts.sum(axis=2) > 0).all()


@settings(max_examples=400)
@given(st.text(',;\t|" \n.1a#', max_size=40))
def test_any_text_is_a_rectangular_table_or_an_input_error(text):
    with contextlib.suppress(InputError):
        table = parse_table(text, "table.csv")
        assert all(len(row.cells) == len(table.names) for row in table.rows)
        assert all(np.isfinite(table.number(row, 0)) for row in table.rows)


def test_a_table_keeps_line_numbers_and_finds_columns_by_name():
    table = parse_table('Kernels, rank 0\n\nOp Name;Duration (us);Note\n"a;\nb";1,5;\n\nc;2,25;slow\n', "t.csv")
    duration = table.column("time", "duration_us")
    assert [(row.line, row.cells[0], table.number(row, duration)) for row in table.rows] == [
        (4, "a;\nb", 1.5),
        (7, "c", 2.25),
    ]


def test_tabs_and_semicolons_inside_cells_are_not_delimiters():
    table = parse_table("Name,Start,Shapes\n" + 'MatMul,17.5\t,"""8,4;4,2"""\n' * 30, "kernel_details.csv")
    assert table.rows[0].cells == ("MatMul", "17.5", '"8,4;4,2"')


@needs_third_party
def test_sglang_json_equals_the_same_workload_in_numpy():
    folder = THIRD_PARTY / "expert_loads"
    loads = read_loads(folder / "original" / "sglang_prefill_in4096.json")
    assert (loads.counts[0] == np.load(folder / "deepseek_v3_sglang_12x58x256.npy")[9]).all()
    assert list(loads.layers) == list(range(3, 61))
