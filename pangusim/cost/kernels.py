"""How long a kernel takes on one device."""

from typing import NamedTuple

from pangusim.cost.columns import maximum, minimum, round_up
from pangusim.cost.ops import BF16_BYTES, Attention, Column, Gemm, KeyGather, Vector
from pangusim.spec.hardware import Hardware
from pangusim.spec.software import Software

FRACTAL = 16  # the smallest step of an Ascend cube unit, or of a tensor core, along any dimension
SOFTMAX_FLOPS = 5  # scale, maximum, exponent, sum and rescale, for each score
VECTOR_FLOPS_PER_BYTE = 1.5  # assumed: about six operations on an element that is read and written
ATTENTION_BACKWARD_FLOPS = 2.5  # times the forward, because the scores are made again
CAST_BYTES = 4  # read BF16, write 8 bits in both layouts
ATTENTION_LAUNCHES = 3  # assumed: kernels for each call, in each of the forward and the backward
KEY_GATHER_BACKWARD = 4  # times the forward: fetch each key again, write its FP32 gradient, and add that up by index
RING_MERGE_LAUNCHES = 12  # assumed: the slices and the softmax correction around each further call
EAGER_VECTOR_LAUNCHES = 2.5  # measured: 26 vector kernels in a layer's forward on Ascend, where 11 are essential
RING_MERGE_BYTES = 10  # for each output value: read it in BF16, and read and write the running FP32 sum


class Passes(NamedTuple):
    """One value for each pass of an operator."""

    forward: Column = 0.0
    input_grad: Column = 0.0
    weight_grad: Column = 0.0


def memory_time_s(hardware: Hardware, moved_bytes: Column) -> Column:
    """The time that a memory-bound kernel needs to read and write `moved_bytes` of device memory."""
    return moved_bytes / (hardware.chip.memory_bandwidth * hardware.kernels.vector_efficiency)


def matmul_time_s(
    hardware: Hardware,
    m: Column,
    n: Column,
    k: Column,
    groups: Column = 1,
    *,
    eight_bit: bool = False,
    result_bytes: float = BF16_BYTES,
    restarts: bool = True,
    of_experts: bool = False,
) -> Column:
    """The time of one kernel that computes `groups` products of an [m, k] and a [k, n] matrix.

    Cores take whole output tiles, in waves. Libraries pick a tile shape that suits the problem, so an edge wastes at
    most half of a tile's side, and the last wave at most a quarter of a tile on each core. Memory time is added to
    compute time, because the maximum of the two underestimates small grouped GEMMs. If `restarts` is true, each group
    pays the kernel latency, as experts do and the matrices of a batched GEMM do not.
    """
    chip, kernels = hardware.chip, hardware.kernels
    outputs = groups * round_up(m, chip.tile_rows / 2) * round_up(n, chip.tile_columns / 2)
    outputs = minimum(round_up(outputs, chip.cores * chip.tile_rows * chip.tile_columns / 4), 2 * outputs)
    rate = chip.matmul_flops * kernels.gemm_efficiency
    if of_experts:
        rate *= kernels.grouped_gemm_efficiency
    if eight_bit:
        rate *= chip.fp8_speedup * kernels.fp8_efficiency
    moved_bytes = groups * ((m + n) * k * (1 if eight_bit else BF16_BYTES) + m * n * result_bytes)
    return (
        outputs * round_up(k, FRACTAL) * (2 / rate)
        + moved_bytes * (kernels.gemm_memory_share / chip.memory_bandwidth)
        + kernels.latency_s * (groups if restarts else 1)
    )


def gemm_cost(work: Gemm, hardware: Hardware, software: Software, precision: str) -> tuple[Passes, Passes]:
    """The seconds that a GEMM takes in each pass, and the kernels that it launches in each."""
    calls, groups = (work.groups, 1) if work.looped else (1, work.groups)
    rows, inputs, outputs = work.rows, work.inputs, work.outputs

    def run(m: Column, n: Column, k: Column, result_bytes: float = BF16_BYTES) -> Column:
        return calls * matmul_time_s(
            hardware,
            m,
            n,
            k,
            groups,
            eight_bit=work.eight_bit,
            result_bytes=result_bytes,
            restarts=work.has_weights,
            of_experts=work.of_experts,
        )

    forward, input_grad = run(rows, outputs, inputs), run(rows, inputs, outputs)
    if not work.has_weights:
        return Passes(forward, input_grad + run(inputs, outputs, rows)), Passes(1, 2)
    launches = weight_launches = calls + (groups - 1) * hardware.host.expert_launch_share
    accumulated_bytes = 2 * software.grad_bytes  # the stored gradient is read and written
    if not work.of_experts or hardware.stack.fused_gradient_accumulation or software.fuses_vector_work:
        weight_grad = run(inputs, outputs, rows, accumulated_bytes)
    else:
        added_s = memory_time_s(hardware, work.groups * inputs * outputs * (BF16_BYTES + accumulated_bytes))
        weight_grad, weight_launches = run(inputs, outputs, rows) + added_s, launches + calls
    if not work.eight_bit:
        return Passes(forward, input_grad, weight_grad), Passes(launches, launches, weight_launches)
    # With one scale for a whole tensor, the previous operator casts as it writes, so only the transpose is extra.
    fused = precision == "fp8" and not work.of_experts
    cast_s = memory_time_s(hardware, (CAST_BYTES / 2 if fused else CAST_BYTES) * work.groups * rows)
    times = Passes(forward + cast_s * inputs, input_grad + cast_s * outputs, weight_grad)
    return times, Passes(2 * launches, 2 * launches, weight_launches)


def _sparse_attention_s(work: Attention, gather: KeyGather, hardware: Hardware) -> tuple[Column, Column]:
    """One token's heads are the rows of a tile, so the causal mask cuts no tile, but few heads leave it part empty."""
    chip, kernels = hardware.chip, hardware.kernels
    pairs = work.queries / gather.heads * work.keys
    rows = round_up(gather.heads, chip.tile_rows / 2)
    cube_s = pairs * rows * 2 * (gather.qk_dim + gather.v_dim) / chip.matmul_flops
    gather_s = pairs * gather.qk_dim * BF16_BYTES / (chip.memory_bandwidth * kernels.key_gather_efficiency)
    softmax_s = work.queries * work.keys * (SOFTMAX_FLOPS / chip.vector_flops) + kernels.latency_s
    backward_cube_s = cube_s * (ATTENTION_BACKWARD_FLOPS / kernels.attention_backward_efficiency)
    return (
        maximum(cube_s / kernels.attention_efficiency, gather_s) + softmax_s,
        maximum(backward_cube_s, KEY_GATHER_BACKWARD * gather_s) + softmax_s,
    )


def _dense_attention_s(work: Attention, hardware: Hardware) -> tuple[Column, Column]:
    chip, kernels = hardware.chip, hardware.kernels
    # Each tile of queries pays a start-up, and the kernel ends with its longest tile running alone.
    scores = work.queries * (work.keys + kernels.attention_ramp_tokens * work.calls)
    scores = scores + minimum(chip.cores * chip.tile_rows, work.queries) * work.keys
    cube_s = scores * 2 * (round_up(work.qk_dim, FRACTAL) + round_up(work.v_dim, FRACTAL)) / chip.matmul_flops
    softmax_s = scores * (SOFTMAX_FLOPS / chip.vector_flops) + work.calls * kernels.latency_s
    # A ring merges each piece's output into a running FP32 sum.
    merge_s = memory_time_s(hardware, (work.calls - 1) * work.queries * work.v_dim * RING_MERGE_BYTES)
    forward = cube_s / kernels.attention_efficiency + softmax_s + merge_s
    backward = cube_s * (ATTENTION_BACKWARD_FLOPS / kernels.attention_backward_efficiency) + softmax_s + merge_s
    return forward, backward


def attention_cost(work: Attention, hardware: Hardware) -> tuple[Passes, Passes]:
    """The seconds that fused attention takes in each pass, and the kernels that it launches in each.

    Its matrix products run on the cube units and its softmax on the vector units, and the two times are added.
    """
    gather = work.gather
    forward, backward = _sparse_attention_s(work, gather, hardware) if gather else _dense_attention_s(work, hardware)
    launches = ATTENTION_LAUNCHES * work.calls + RING_MERGE_LAUNCHES * (work.calls - 1)
    if not work.has_backward:
        return Passes(forward), Passes(launches)
    return Passes(forward, backward), Passes(launches, launches)


def vector_cost(work: Vector, hardware: Hardware, software: Software) -> tuple[Passes, Passes]:
    """The seconds that vector work takes in each pass, and the kernels that it launches in each."""
    kernels = hardware.kernels
    byte_s = max(memory_time_s(hardware, 1.0), VECTOR_FLOPS_PER_BYTE / hardware.chip.vector_flops)
    if work.scattered:
        byte_s = 1 / (hardware.chip.memory_bandwidth * kernels.permute_efficiency)
        byte_s *= 1 if software.fused_permute else kernels.unfused_permute_factor
    if work.recurrent:
        byte_s /= kernels.scan_efficiency
    if work.mixes_streams:
        byte_s *= kernels.stream_mix_factor
    launches = work.kernels
    if work.fusable and not (work.scattered or work.recurrent) and not software.fuses_vector_work:
        byte_s *= kernels.unfused_vector_factor
        launches = launches * EAGER_VECTOR_LAUNCHES
    fixed_s = work.kernels * kernels.latency_s
    times = Passes(
        work.forward_bytes * byte_s + fixed_s,
        work.backward_bytes * byte_s + fixed_s,
        work.weight_grad_bytes * byte_s,
    )
    return times, Passes(launches, launches)
