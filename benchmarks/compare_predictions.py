"""Compare the predictions of two commits over a grid of models, chips and plans.

    python benchmarks/compare_predictions.py BASE [HEAD]

Without HEAD, the working tree is compared with BASE. Each side runs this file's grid in a process of its
own, through the public API alone, so the two may differ in every internal name. Numbers, flags and plans
are compared where both sides have the key; sentences are not. Exit status: 0 if nothing moved, 1 if
something did, 2 if a side could not be run.
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]

ROOT = Path(__file__).resolve().parents[1]
RUN_GRID = "--run-grid"
TOP_PLANS = 3

PRESETS = {  # with the ep to run each at
    "deepseek-v2-lite": 8,
    "deepseek-v3": 32,
    "glm-4.5-air": 16,
    "gpt-oss-120b": 16,
    "kimi-k2": 32,
    "llama-2-7b": 1,
    "llama-3.1-70b": 1,
    "llama-3.1-8b": 1,
    "mixtral-8x22b": 8,
    "mixtral-8x7b": 8,
    "pangu-pro-moe-72b": 8,
    "pangu-ultra-moe-718b": 32,
    "qwen3-235b-a22b": 32,
    "qwen3-30b-a3b": 8,
    "qwen3-next-80b-a3b": 32,
}
ASCEND, GPU = "ascend-910b2", "h100"
FP8_CHIPS = (GPU, "h200", "h800", "b200", "gb200-nvl72", "ascend-950dt")
CHIPS = (ASCEND, "ascend-910b3", "ascend-910b4-64g", "cloudmatrix384", "a100-80g", *FP8_CHIPS)

DENSE = {
    "num_hidden_layers": 8,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
MLA = {"q_lora_rank": 768, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
EXPERTS = {"n_routed_experts": 64, "num_experts_per_tok": 4, "moe_intermediate_size": 1000, "n_shared_experts": 1}
MOE = DENSE | MLA | EXPERTS | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}

INDEXER = {"index_n_heads": 16, "index_head_dim": 128, "index_topk": 512}
STATE = {"linear_num_value_heads": 16, "linear_value_head_dim": 128, "linear_conv_kernel_dim": 4}
KEYED_STATE = STATE | {"linear_num_key_heads": 8, "linear_key_head_dim": 128}
GROUPED_OUTPUT = {"q_lora_rank": 512, "o_lora_rank": 512, "o_groups": 4, "sliding_window": 128}
MIXERS: dict[str, Json] = {
    "full": {},
    "sliding": {"sliding_window": 1024},
    "chunked": {"attention_chunk_size": 1536},
    "sparse": MLA | INDEXER,
    "sparse_reuse": MLA | INDEXER,
    "gated_delta": KEYED_STATE,
    "kimi_delta": STATE,
    "lightning": {},
    "mamba": KEYED_STATE,
    "uncompressed": GROUPED_OUTPUT,
    "compressed_sparse": GROUPED_OUTPUT | INDEXER,
    "heavily_compressed": GROUPED_OUTPUT,
}
MODULES = ("core_attn", "mla_up_proj", "mla_kv", "layernorm", "mlp", "moe", "moe_act", "permute", "shared_experts")

# Each is applied to the small MoE model, on both families of chip. A key without a dot is a plan key.
VARIATIONS: list[Json] = [
    *({"schedule": name} for name in ("gpipe", "zb_h1", "zb_v", "dualpipe", "dualpipe_v")),
    *({"schedule": name, "overlap": ["ep"]} for name in ("dualpipe", "dualpipe_v")),
    *({"dispatcher": name} for name in ("allgather", "hierarchical")),
    *({"recompute": name} for name in ("full", *MODULES)),
    *({"swap": [name]} for name in ("attention", "probs", "expert_input", "optimizer")),
    *({"vpp": 2, "cp": 2, "overlap": [name]} for name in ("tp", "cp", "dp", "pp", "ep")),
    *({"zero": stage} for stage in (0, 2, 3)),
    *({"cp": 4, "ulysses": size} for size in (1, 2, 4)),
    *({"routing.capacity_factor": factor} for factor in (0.9, 1.5)),
    *({"routing.skew": skew} for skew in ("none", 0.8)),
    *({f"software.{key}": False} for key in ("flash_attention", "grouped_gemm", "fused_permute")),
    *({"software.host": mode} for mode in ("tuned", "graph")),
    {"vpp": 2},
    {"pp": 1},
    {"etp": 2},
    {"micro_batch": 2},
    {"sequence_parallel": False},
    {"recompute": "full", "recompute_layers": [2, 1]},
    {"swap": ["attention"], "swap_layers": 1},
    {"placement": "dynamic"},
    {"placement": "dynamic", "routing.rebalance.spare_slots": 1},
    {"dispatcher": "allgather", "software.fused_permute": False},
    {"software.grad_bytes": 2, "software.moment_bytes": 2, "software.reuse_fp32_param": True},
    {"cluster.devices": 512, "training.global_batch": 1024, "cluster.network.oversubscription": 4},
]


class Case(NamedTuple):
    name: str
    scenario: Json
    changes: Json
    search: bool = False


class Move(NamedTuple):
    size: float
    """Relative. Infinite where the values are not both finite numbers."""
    key: str
    base: Any
    head: Any


def job(model: str | Json, chip: str, devices: int = 64, **plan: Any) -> Json:
    return {
        "model": model,
        "cluster": {"hardware": chip, "devices": devices},
        "training": {"seq_len": 4096, "global_batch": 2 * devices},
        "software": {"framework": "any"},
        "plan": plan,
    }


def small_moe(chip: str, changes: Json) -> Case:
    name = ", ".join([f"small MoE on {chip}", *(f"{key}={value}" for key, value in changes.items())])
    dotted = {key if "." in key else f"plan.{key}": value for key, value in changes.items()}
    return Case(name, job(MOE, chip, tp=2, pp=2, ep=16), dotted)


def grid() -> Iterator[Case]:
    for chip in (ASCEND, GPU):
        for preset, ep in PRESETS.items():
            yield Case(f"{preset} on {chip}", job(preset, chip, 256, tp=2, pp=4, ep=ep), {})
        for changes in VARIATIONS:
            yield small_moe(chip, changes)
    for mixer, keys in MIXERS.items():
        model = DENSE | keys | {"layer_types": [mixer] * DENSE["num_hidden_layers"]}
        yield Case(f"{mixer} on {ASCEND}", job(model, ASCEND, 8), {})
        yield Case(f"{mixer} on {GPU}, tp 2, cp 2", job(model, GPU, 16, tp=2, cp=2), {"training.seq_len": 16384})
        yield Case(f"{mixer} on b200, fp8", job(model, "b200", 8, recompute="core_attn"), {"training.precision": "fp8"})
    for chip in CHIPS:
        yield small_moe(chip, {})
    for chip in FP8_CHIPS:
        yield small_moe(chip, {"training.precision": "fp8"})
    for chip in ("b200", "ascend-950dt"):
        yield small_moe(chip, {"training.precision": "mxfp8"})
    for chip in (GPU, "cloudmatrix384", "gb200-nvl72"):
        yield small_moe(chip, {"dispatcher": "deepep"})
    yield small_moe(GPU, {"dispatcher": "deepep", "training.precision": "fp8"})
    for label, searched, chip, devices, framework in (
        ("small MoE", MOE, ASCEND, 16, "any"),
        ("small MoE", MOE, ASCEND, 16, "mindspeed"),
        ("small MoE", MOE, GPU, 16, "megatron"),
        ("llama-3.1-8b", "llama-3.1-8b", GPU, 8, "any"),
        ("mixtral-8x7b", "mixtral-8x7b", ASCEND, 32, "mindspeed"),
    ):
        name = f"search: {label} on {chip}, {framework}"
        yield Case(name, job(searched, chip, devices), {"software.framework": framework}, search=True)


def run_grid(folder: Path, output: Path) -> None:
    """Write each case's result, or why it was refused, using the package in `folder`."""
    sys.path.insert(0, str(folder))
    import pangusim

    if not Path(pangusim.__file__).resolve().is_relative_to(folder.resolve()):
        sys.exit(f"{folder} has no pangusim package")
    results: Json = {}
    for case in grid():
        try:
            scenario = pangusim.load_scenario(case.scenario, case.changes)
            if case.search:
                best = [found.to_dict() for found in pangusim.best_plans(scenario, TOP_PLANS)]
                results[case.name] = {"plans_found": len(best), "best": best}
            else:
                results[case.name] = pangusim.estimate(scenario).to_dict()
        except pangusim.InputError as error:
            results[case.name] = {"refused": str(error)}
    output.write_text(json.dumps(results))


def predictions(commit: str | None) -> Json:
    """The grid's results at a commit, or in the working tree."""
    with tempfile.TemporaryDirectory() as scratch:
        folder, output = ROOT, Path(scratch) / "results.json"
        if commit is not None:
            folder = Path(scratch) / "tree"
            folder.mkdir()
            archive = subprocess.run(["git", "archive", "--", commit], cwd=ROOT, stdout=subprocess.PIPE, check=True)
            subprocess.run(["tar", "-x"], cwd=folder, input=archive.stdout, check=True)
        subprocess.run([sys.executable, Path(__file__).resolve(), RUN_GRID, folder, output], cwd=scratch, check=True)
        results: Json = json.loads(output.read_text())
        return results


def leaves(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every number, flag, null and plan setting, under its dotted key."""
    if "plan" in key.split(".")[:-1]:
        yield key, value
    elif isinstance(value, dict | list):
        for name, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{key}.{name}" if key else str(name))
    elif not isinstance(value, str) or key.endswith(".layout"):
        yield key, value


def distance(base: Any, head: Any) -> float:
    if base == head or repr(base) == repr(head):  # the second holds for two NaNs
        return 0.0
    if all(type(value) in (int, float) and math.isfinite(value) for value in (base, head)):
        return float(abs(head - base) / max(abs(base), abs(head)))
    return math.inf


def moves(base: Json, head: Json, tolerance: float) -> list[Move]:
    """What differs in one case, largest first."""
    if ("refused" in base) != ("refused" in head):
        return [Move(math.inf, "refused", base.get("refused", False), head.get("refused", False))]
    old, new = dict(leaves(base)), dict(leaves(head))
    found = [Move(distance(old[key], new[key]), key, old[key], new[key]) for key in old if key in new]
    return sorted((move for move in found if move.size > tolerance), key=lambda move: -move.size)


def report(base: Json, head: Json, tolerance: float, most_keys: int) -> bool:
    """Print the cases that moved and a summary. Returns whether any did."""
    moved = {name: found for name in base if (found := moves(base[name], head[name], tolerance))}
    for name in sorted(moved, key=lambda name: -moved[name][0].size):
        print(name)
        for move in moved[name][:most_keys]:
            size = f" ({move.size:.2e})" if math.isfinite(move.size) else ""
            print(f"    {move.key}: {move.base!r} -> {move.head!r}{size}")
        if len(moved[name]) > most_keys:
            print(f"    and {len(moved[name]) - most_keys} more")
    refused = [name for name in base if "refused" in base[name] and "refused" in head[name]]
    for name in refused:
        print(f"Refused on both sides: {name}: {head[name]['refused']}")
    old, new = ({key for result in side.values() for key, _ in leaves(result)} for side in (base, head))
    for side, keys in (("BASE", old - new), ("HEAD", new - old)):
        if names := sorted({".".join(part for part in key.split(".") if not part.isdigit()) for key in keys}):
            print(f"Only in {side}, so not compared: {', '.join(names)}")
    print(f"{len(base)} cases: {len(moved)} moved by more than {tolerance:g}, {len(refused)} refused on both sides")
    return bool(moved)


def main() -> int:
    if sys.argv[1:2] == [RUN_GRID]:
        run_grid(Path(sys.argv[2]), Path(sys.argv[3]))
        return 0
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("base", metavar="BASE", help="a commit")
    parser.add_argument("head", metavar="HEAD", nargs="?", help="a commit (default: the working tree)")
    parser.add_argument("--tolerance", type=float, default=1e-9, help="relative (default: %(default)g)")
    parser.add_argument("--keys", type=int, default=8, help="how many to show for a case (default: %(default)d)")
    arguments = parser.parse_args()
    if not arguments.tolerance >= 0 or arguments.keys < 0:
        parser.error("--tolerance and --keys must be 0 or more")
    sides = []
    for commit in (arguments.base, arguments.head):
        try:
            sides.append(predictions(commit))
        except subprocess.CalledProcessError:
            print(f"Could not run the grid on {commit or 'the working tree'}", file=sys.stderr)
            return 2
    return int(report(sides[0], sides[1], arguments.tolerance, arguments.keys))


if __name__ == "__main__":
    sys.exit(main())
