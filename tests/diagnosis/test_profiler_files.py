import pytest

from pangusim.measurements.profiler.communication import group_id
from pangusim.measurements.profiler.folders import read_ranks
from pangusim.measurements.profiler.records import Kernel
from pangusim.measurements.profiler.shapes import Product, product_of

# Compute runs from 0 to 40 and from 100 to 110, and a collective from 30 to 80.
TABLE = """Step Id,Name,Type,Accelerator Core,Start Time(us),Duration(us)
1,aclnnMm_MatMulCommon_MatMulV2,N/A,N/A,1000.0\t,40
1,hcom_allReduce__170_1_1,N/A,N/A,1030.0\t,50
1,Cast66,N/A,N/A,1100.0\t,10
"""


@pytest.mark.parametrize(
    "saved",
    [
        TABLE.encode(),
        TABLE.encode("utf-16"),
        (TABLE + "Total,,,,3130.0,100\n").encode(),
        TABLE.replace("(us)\n", "(us)\n,,,,us,us\n").encode(),
        TABLE.replace("\n", "\r\n").encode("utf-8-sig"),
        TABLE.replace(",", ";").replace(".0\t", ",0").encode(),
        TABLE.replace(",Duration", ",Task Duration").replace(",Name,Type", ",Op Name,OP Type").encode(),
    ],
)
def test_a_kernel_table_gives_the_step(tmp_path, saved):
    (file := tmp_path / "rank_5.csv").write_bytes(saved)
    (rank,) = read_ranks([file], print)
    assert rank.rank == 5
    assert rank.times[:4] == pytest.approx((50e-6, 40e-6, 20e-6, 10e-6))
    assert rank.traffic == [("all_reduce", "170", 1, pytest.approx(50e-6), pytest.approx(40e-6))]
    assert [total.kernel.type for total in rank.kernels] == ["MatMulV2", "Cast"]


@pytest.mark.parametrize(
    ("kernel_type", "inputs", "outputs", "product"),
    [
        ("GroupedMatmul", "800,64;8,64,32;;;8", "800,32", Product(100, 32, 64, 8)),
        ("GroupedMatmul", "800,64;64,32;64,32", "800,32", Product(400, 32, 64, 2)),
        ("GroupedMatmul", "64,800;800,32;;8", "8,64,32", Product(64, 32, 100, 8, weight_grad=True)),
        ("GroupedMatmulAdd", "800,64;800,32;8;512,32", "512,32", Product(64, 32, 100, 8, weight_grad=True)),
        ("MatMulV2", "9496,256,16,16;64,256,16,16", "64,9496,16,16", Product(151936, 1024, 4096)),
        ("MatMulV2", "64,128;99,32", "128,32", None),
    ],
)
def test_products(kernel_type, inputs, outputs, product):
    assert product_of(Kernel(kernel_type, inputs, "", outputs)) == product


def test_group_ids_are_those_of_a_real_profile():
    assert [group_id(f"group_name_{index}") for index in (0, 7, 19, 20)] == ["612", "691", "128", "170"]


def test_a_step_trace_follows_its_row_of_units(tmp_path):
    (file := tmp_path / "trace.csv").write_text("Computing,Communication(Not Overlapped),Free\nms,ms,s\n500,250,1\n")
    (rank,) = read_ranks([file], print)
    assert rank.times[:3] == pytest.approx((0.5, 0.25, 1))
