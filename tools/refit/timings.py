"""The public kernel and link timings behind the shipped constants. docs/accuracy.md lists the files."""

import dataclasses
import io
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pangusim.accuracy.observations import Observation, Predictor, collective_predictor, on_profile
from pangusim.cost.kernels import attention_cost, matmul_time_s, memory_time_s
from pangusim.cost.ops import BF16_BYTES, Attention
from pangusim.errors import InputError, Problem
from pangusim.io.files import read_text
from pangusim.io.units import GIB
from pangusim.spec.measurements import Collective, CollectiveTiming

TABLE_NOISE = 0.03  # a whole table weighs as much as one measurement this good
CAST_EFFICIENCY = 0.65  # assumed, so that GEMM timings say nothing of the vector kernels
MIN_COLLECTIVE_BYTES = 2**24  # training sends large buffers
_PROFILES = {"a100-sxm-80g": "a100-80g", "a100-pcie": "a100-80g", "h100-sxm": "h100"}
_COLLECTIVES: dict[str, Collective] = {
    "all_gather": "all_gather",
    "reduce_scatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "all_to_all": "all_to_all",
}
# The two profiled chips are in no shipped profile. Their clocks come from the profiles' cycle counters.
_ASCEND_PARTS: dict[str, dict[str, object]] = {
    "kernels_24core_gpt3_fp16.csv": {"chip.matmul_flops": 363.7e12},
    "kernels_20core_small_llm_bf16.csv": {
        "chip.matmul_flops": 270e12,
        "chip.vector_flops": 8.4e12,
        "chip.cores": 20,
        "chip.memory_bandwidth": 0.8e12,
    },
}


def read_table(folder: Path, name: str) -> Any:
    """One CSV file of the folder, as a DataFrame."""
    return pd.read_csv(io.StringIO(read_text(folder / name)))


def _table(name: str, hardware: object, times_s: Any, predict: Predictor) -> Observation:
    profile = _PROFILES.get(str(hardware), str(hardware))
    return on_profile(f"{name} ({profile})", profile, times_s, predict, TABLE_NOISE * math.sqrt(np.size(times_s)))


def _matmuls(
    m: Any, n: Any, k: Any, groups: Any = 1, result_bytes: Any = BF16_BYTES, eight_bit: bool = False
) -> Predictor:
    m, n, k, groups, result_bytes = (np.asarray(column, dtype=float) for column in (m, n, k, groups, result_bytes))
    cast_bytes = 3 * m * k * eight_bit  # these 8-bit timings include quantising the input
    return lambda hardware: (
        matmul_time_s(hardware, m, n, k, groups, eight_bit=eight_bit, result_bytes=result_bytes)
        + cast_bytes / (CAST_EFFICIENCY * hardware.chip.memory_bandwidth)
    )


def _attention(queries: Any, seq_len: Any, qk_dim: Any, v_dim: Any, backward: bool) -> Predictor:
    queries, seq_len, qk_dim, v_dim = (np.asarray(size, dtype=float) for size in (queries, seq_len, qk_dim, v_dim))
    work = Attention(queries, seq_len / 2, seq_len, qk_dim, v_dim)
    return lambda hardware: attention_cost(work, hardware)[0][backward]


def _gpu_gemms(folder: Path) -> Iterator[Observation]:
    # B200's short runs miss the throttling that its training GEMMs show, so only those are used.
    for hardware in ("a100-sxm-80g", "h100-sxm", "h200", "gb200-nvl72"):
        rows = read_table(folder, f"gemm_{hardware}.csv").query("m >= 1024 and n >= 1024 and k >= 512")
        for dtype, t in rows[rows.dtype.isin(["bfloat16", "fp8"])].groupby("dtype"):
            yield _table(f"{dtype} GEMM", hardware, t.ms / 1e3, _matmuls(t.m, t.n, t.k, eight_bit=dtype == "fp8"))
    for hardware, t in read_table(folder, "train_gemm.csv").groupby("hardware"):
        result_bytes = np.where(t.out_dtype == "fp32", 4, 2) * (1 + t.accumulate)
        times_s = 2.0 * t.b * t.m * t.n * t.k / t.tflops / 1e12
        yield _table("training GEMM", hardware, times_s, _matmuls(t.m, t.n, t.k, t.b, result_bytes))
    t = read_table(folder, "train_grouped_gemm.csv").query("hardware == 'b200'")
    weight = t.stage == "bwd_grad_w"
    shape = (np.where(weight, t.K, t.M), t.N, np.where(weight, t.M, t.K), t.ng, np.where(weight, 8, 2))
    yield _table("grouped GEMM", "b200", 2.0 * t.ng * t.M * t.N * t.K / t.tflops / 1e12, _matmuls(*shape))


def _gpu_attention(folder: Path) -> Iterator[Observation]:
    rows = read_table(folder, "train_attention.csv").query(
        "head_num >= 16 or seq_len > 4096"
    )  # the rest are launch-bound
    for (hardware, op), t in rows.groupby(["hardware", "op"]):
        backward, queries = op == "sdp_bwd", 1.0 * t.batch * t.seq_len * t.head_num
        flops = (5 if backward else 2) * queries * t.seq_len * (t.qk_head_dim + t.v_head_dim)
        yield _table(
            op,
            hardware,
            flops / t.tflops / 1e12,
            _attention(queries, t.seq_len, t.qk_head_dim, t.v_head_dim, backward),
        )
    t = read_table(folder, "attention_fwd.csv").query("hardware == 'h100-sxm' and seq_len >= 2048 and ms > 0.2")
    yield _table(
        "sdp_fwd",
        "h100",
        t.ms / 1e3,
        _attention(t.batch_size * t.seq_len * t.num_heads, t.seq_len, 128, 128, False),
    )
    trace = read_table(folder, "deepseek_v3_dualpipe_trace_h800.csv")
    for backward, kernel in enumerate(("flash::compute_attn_ws", "flash::FlashAttnBwd")):
        time_s = trace[trace.kernel == kernel].dur_us.mean() / 1e6 * 112 / 132  # it left 20 SMs to communication
        yield _table(kernel, "h800", time_s, _attention(4096 * 128, 4096, 192, 128, bool(backward)))


def _gpu_vectors(folder: Path) -> Iterator[Observation]:
    for hardware, t in read_table(folder, "layer_ops_llama2_70b_fwd.csv").query("tokens >= 2048").groupby("hardware"):
        moved_bytes = 3 * BF16_BYTES * np.concatenate([t.tokens * 8192, t.tokens * 28672 / t.tp])
        times_s = np.concatenate([t.add_ms, t.mlp_act_ms]) / 1e3
        yield _table("add and SwiGLU", hardware, times_s, _vectors(moved_bytes))


def _vectors(moved_bytes: Any) -> Predictor:
    return lambda hardware: memory_time_s(hardware, np.asarray(moved_bytes)) + hardware.kernels.latency_s


def _collectives(name: str, hardware: object, op: str, ranks: Any, sizes: Any, times_s: Any) -> Observation:
    rows = zip(*np.broadcast_arrays(ranks, sizes, times_s), strict=True)
    timings = [CollectiveTiming(_COLLECTIVES[op], int(n), None, float(size), float(s)) for n, size, s in rows]
    return _table(f"{name} {op}", hardware, times_s, collective_predictor(timings))


def _gpu_links(folder: Path) -> Iterator[Observation]:
    rows = read_table(folder, "nccl_intranode.csv")
    rows = rows[rows.op.isin(_COLLECTIVES) & (rows.bytes >= MIN_COLLECTIVE_BYTES)]
    for (hardware, op), t in rows.groupby(["hardware", "op"]):
        yield _collectives("NCCL", hardware, op, t.num_gpus, t.bytes, t.ms / 1e3)
    t = read_table(folder, "ep_dispatch_mcore.csv").query(
        "dispatcher == 'alltoall' and hardware == 'h100-sxm' and ep > 16"
    )
    yield _collectives("dispatch", "h100", "alltoall", t.ep, 4096 * 8 * 7168 * BF16_BYTES, t.us / 1e6)


def _elements(shapes: str) -> int:
    return math.prod(int(size) for size in shapes.split(";")[0].split(","))


def _ascend_kernels(folder: Path) -> Iterator[Observation]:
    for name, chip in _ASCEND_PARTS.items():
        rows = read_table(folder, name)
        t = rows[rows.matmul_m.notna() & (rows.matmul_k < 2**17)]  # one vocabulary-deep GEMM is an outlier
        found = [_table("GEMM", "ascend-910b2", t.median_us / 1e6, _matmuls(t.matmul_m, t.matmul_n, t.matmul_k))]
        t = rows[rows.op_type.str.startswith("ApplyAdamW") & (rows.median_us > 150)]
        found.append(_table("Adam", "ascend-910b2", t.median_us / 1e6, _vectors(28.0 * t.input_shapes.map(_elements))))
        for backward, kernel in enumerate(("FlashAttentionScore", "FlashAttentionScoreGrad")):
            if len(t := rows[(rows.op_type == kernel) & rows.input_shapes.str.startswith("4096,1,2048")]):
                found.append(
                    _table(
                        kernel,
                        "ascend-910b2",
                        t.median_us / 1e6,
                        _attention(4096 * 16, 4096, 128, 128, bool(backward)),
                    )
                )
        for item in found:
            yield dataclasses.replace(item, name=f"{item.name} in {name}", profile=item.profile.replaced(chip))


def _ascend_links(folder: Path) -> Iterator[Observation]:
    for op, t in (
        read_table(folder, "collective_throughput_mindspeed.csv").query("platform == 'A2'").groupby("collective")
    ):
        yield _collectives("HCCL", "ascend-910b2", op, t.group_size, GIB, 1 / t.throughput_gib_s)
    # DeepEP states the rate of all the bytes that a rank's tokens make, and its combine sends 16 bits.
    t = read_table(folder, "deepep_a3.csv").query("kernel == 'normal'")
    yield _collectives("DeepEP", "cloudmatrix384", "all_to_all", t.ep, 1e9, 1 / t.combine_gb_s)


def _a3_links(folder: Path) -> Iterator[Observation]:
    rows = read_table(folder, "hccl_a3.csv")  # it is not known whether its groups of two share a card
    rows = rows[rows.collective.isin(_COLLECTIVES) & (rows.whole_buffer_bytes >= 2**26) & (rows.ranks > 2)]
    for op, t in rows.groupby("collective"):
        yield _collectives("HCCL", "cloudmatrix384", op, t.ranks, t.whole_buffer_bytes, t.time_us / 1e6)


def _expert_mlps(t: Any) -> Predictor:
    """The forward of two grouped GEMMs, SwiGLU and the unpermutation."""
    columns = (t.mean_rows_per_expert, t.local_experts, t.hidden, t.expert_width)
    rows, groups, hidden, width = (np.asarray(column, dtype=float) for column in columns)
    vector_bytes = groups * rows * (3 * width + 2 * hidden) * BF16_BYTES
    return lambda hardware: (
        matmul_time_s(hardware, rows, 2 * width, hidden, groups, of_experts=True)
        + matmul_time_s(hardware, rows, hidden, width, groups, of_experts=True)
        + memory_time_s(hardware, vector_bytes)
    )


def _newer_ascend_kernels(folder: Path) -> Iterator[Observation]:
    t = read_table(folder, "gemm_bf16_24core.csv").query("m >= 1024")
    yield _table("BF16 GEMM", "ascend-910b2", t.time_us / 1e6, _matmuls(t.m, t.n, t.k))
    # Training gives an expert hundreds of rows. The other rows also fill a buffer for tokens of other ranks.
    t = read_table(folder, "expert_mlp_fwd_bf16_24core.csv").query(
        "experts == local_experts and mean_rows_per_expert > 150"
    )
    yield _table("expert MLP", "ascend-910b2", t.time_us / 1e6, _expert_mlps(t))
    t = read_table(folder, "attention_fwd_causal_bf16_24core.csv").query("seq_len >= 2048")
    attention = _attention(t.seq_len * t.heads, t.seq_len, t.head_dim, t.head_dim, False)
    yield _table("causal attention", "ascend-910b2", t.time_us / 1e6, attention)
    t = read_table(folder, "gemm_950dt.csv").query("operands == 'bf16 x bf16'")
    yield _table("BF16 GEMM", "ascend-950dt", t.time_us / 1e6, _matmuls(t.m_per_group, t.n, t.k))


def timing_observations(folder: Path) -> list[Observation]:
    """One observation for each table of kernel or link timings under `folder`."""
    readers = {
        "gpu_kernels": (_gpu_gemms, _gpu_attention, _gpu_vectors, _gpu_links),
        "ascend": (_ascend_kernels, _ascend_links),
        "ascend_moe": (_newer_ascend_kernels, _a3_links),
    }
    try:
        return [item for name, group in readers.items() for read in group for item in read(folder / name)]
    except InputError:
        raise
    except (ValueError, KeyError, AttributeError, NameError, TypeError) as error:
        message = f"a timing table lacks a column or a number ({error})"
        raise InputError(Problem(message, "see docs/accuracy.md", place=str(folder))) from None
