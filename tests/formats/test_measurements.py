import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import RUNS, THIRD_PARTY, needs_third_party

from pangusim.errors import InputError
from pangusim.io.files import shipped
from pangusim.measurements.reader import read_measurements
from pangusim.spec.measurements import CollectiveTiming, GemmTiming, VectorTiming

SAMPLES = THIRD_PARTY / "samples"
SCENARIO = RUNS["msl-llama2-7b-4k"]["scenario"]
RUN = json.dumps({"scenario": SCENARIO, "measured": {"step_time_s": 30}})
NCCL = """# Collective test starting: all_gather_perf
#  Rank  0 Group  0 Pid 1 on a device  0 [0x03] GPU
#  Rank  1 Group  0 Pid 1 on b device  0 [0x03] GPU
#   size   count   type   redop   root   time   algbw   busbw #wrong   time   algbw   busbw #wrong
   0   0   float   none   -1   0.30   0.00   0.00   0   0.30   0.00   0.00   0
a:1:1 [0] NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE
   1000000   125000   float   none   -1   100.0   10.00   5.00   0   100.0   10.00   5.00   N/A
   2000000   250000   float   none   -1   100.0   20.00   10.00   7   100.0   20.00   10.00   N/A
# Collective test concluded: all_gather_perf
"""
HCCL = """the minbytes is 8192, maxbytes is 67108864, iters is 20, warmup_iters is 5
data_size(Bytes): | aveg_time(us): | alg_bandwidth(GB/s): | check_result:
1000000 | 500.00 | 16.0 | success
2000000 | 800.00 | 20.0 | NULL
4000000 | 900.00 | 35.5 | failed
"""
KERNELS = '''Name,Type,Duration(us),Input Shapes,Input Data Types,Output Shapes,Output Data Types
a,MatMulV2,10,"""64,128;64,32""",DT_BF16;DT_BF16,"""128,32""",DT_BF16
b,MatMulV2,12,"""64,128;64,32""",DT_BF16;DT_BF16,"""128,32""",DT_BF16
c,MatMulV2,90,"""64,128;64,32""",DT_BF16;DT_BF16,"""128,32""",DT_BF16
d,MatMulV2,10,"""64,128;99,32""",DT_BF16;DT_BF16,"""128,32""",DT_BF16
e,Cast,4,"""1000""",FLOAT,"""1000""",DT_BF16
f,GatherV2,4,"""1000,8;4""",FLOAT;INT32,"""4,8""",FLOAT
'''


@pytest.fixture
def read(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps(SCENARIO))

    def run(text, name="result.txt", **options):
        (tmp_path / name).write_text(text)
        return read_measurements(tmp_path / name, **options)

    return run


def test_shipped_runs():
    runs = read_measurements(shipped("runs.jsonl"))
    assert {run.id: run.step_time_s for run in runs} == {k: r["measured"]["step_time_s"] for k, r in RUNS.items()}
    assert sum(run.peer_step_time_s is not None for run in runs) == sum("peer" in run for run in RUNS.values())


def test_a_run_needs_only_a_scenario_and_a_time(read):
    [run] = read(RUN, "mine.jsonl")
    assert (run.id, run.family, run.set) == ("mine-1", "mine-1", "ascend-dense")
    assert read(f"// last week\n{RUN}\n", hardware="h100")[0].set == "gpu-dense"
    assert len(read(json.dumps([json.loads(RUN)] * 2, indent=2))) == 2


def test_every_bad_run_is_reported_with_its_line(read):
    with pytest.raises(InputError) as error:
        read("\n".join([RUN.replace("step_time_s", "step_time"), "", RUN[:-9], RUN.replace('"pp": 2', '"pp": 0')]))
    for text in (":1: measured.step_time: unknown key", ":3: not valid JSON", ":4: scenario.plan.pp"):
        assert text in str(error.value)


@pytest.mark.parametrize(
    "text",
    [
        "scenario,step_time_s\na.json,1.5\n",
        "My runs\n\nScenario;Step time (s)\na.json;1,5\n",
        "file\tstep_time_ms\na.json\t1500\n",
        "scenario,step_time\na.json,1500 ms\n",
    ],
)
def test_run_tables(read, text):
    [run] = read(text)
    assert (run.step_time_s, run.scenario.plan.pp) == (1.5, 2)


def test_nccl_tests(read):
    notes = []
    found = read(NCCL + NCCL.replace("all_gather", "sendrecv"), notify=notes.append)
    assert found == [CollectiveTiming(name, 2, 2, 1e6, pytest.approx(1e-4)) for name in ("all_gather", "send_recv")]
    assert "failed their check" in notes[0]


def test_hccl_test_must_be_told_what_it_measured(read):
    with pytest.raises(InputError, match=r"(?s)`collective`.*`ranks`"):
        read(HCCL)
    # 16 GB/s for 500 us is 8 MB, so the size column holds the shard.
    assert [timing.size_bytes for timing in read(HCCL, ranks=8, collective="AllGather")] == [8e6, 16e6]
    [timing, _] = read("mpirun -n 16 ./bin/all_reduce_test -b 8K -e 64M -p 8\n" + HCCL)
    assert (timing.collective, timing.ranks, timing.nodes, timing.size_bytes) == ("all_reduce", 16, 2, 1e6)


def test_kernel_details(read):
    assert read(KERNELS) == [GemmTiming(128, 32, 64, pytest.approx(12e-6)), VectorTiming(6000, 4e-6)]


@needs_third_party
@pytest.mark.parametrize(
    ("name", "rows", "last"),
    [
        ("nccl_all_reduce_8xH100.txt", 32, ("all_reduce", 8, 1, 2**34, 62648e-6)),
        ("nccl_alltoall_8xH20_excerpt.txt", 3, ("all_to_all", 8, 1, 2**22, 59.35e-6)),
        ("nccl_alltoall_old_format_64xV100.txt", 2, ("all_to_all", 64, None, 2**29, 1.041974)),
        ("hccl_all_reduce_8npu.txt", 13, ("all_reduce", 8, None, 2**25, 1714.85e-6)),
    ],
)
def test_real_benchmark_output(name, rows, last):
    timings = read_measurements(SAMPLES / name)
    assert (len(timings), timings[-1]) == (rows, CollectiveTiming(*last[:4], pytest.approx(last[4])))


@needs_third_party
def test_real_profiles():
    timings = read_measurements(SAMPLES / "ascend_kernel_details_2023.csv")
    assert GemmTiming(4096, 4608, 12288, pytest.approx(1478.18e-6)) in timings
    assert read_measurements(SAMPLES / "ascend_kernel_details.csv") == [
        VectorTiming(3 * 512 * 2 * 4096 * 2, pytest.approx(26.78e-6))
    ]


@needs_third_party
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("hccl_simulator_stub.txt", "not a measurement"),
        ("ascend_kernel_details_level0.csv", "Level1"),
        ("ascend_step_trace_time.csv", "scenario and step_time_s"),
    ],
)
def test_real_files_that_cannot_be_used(name, cause):
    with pytest.raises(InputError, match=cause):
        read_measurements(SAMPLES / name)


@settings(max_examples=300)
@given(
    st.sampled_from([RUN, NCCL, HCCL, KERNELS, "scenario,step_time_s\na.json,1.5\n"]),
    st.floats(0, 1),
    st.integers(0, 9),
    st.sampled_from(["", "0", "-1", "9" * 400, "1e999", "nan", '"', "[", "|", ";", "\n", "null", "\u0663"]),
)
def test_damaged_files_raise_only_input_errors(tmp_path_factory, text, share, cut, extra):
    at, path = int(share * len(text)), tmp_path_factory.getbasetemp() / "all_gather_8npu.txt"
    path.write_text(text[:at] + extra + text[at + cut :], encoding="utf-8")
    with contextlib.suppress(InputError):
        assert read_measurements(path, notify=lambda note: None)
