"""Pangu Ultra MoE's paper (arXiv 2505.04519) beside the model, and DeepSeek-V3's published breakdown."""

import numpy as np

from pangusim import Estimate, best_plans, load_scenario
from pangusim.accuracy.validation import Comparison, compare, left_out_constants
from pangusim.cost.counts import count_model
from pangusim.report.content import estimate_sections
from pangusim.report.content.document import Report, Section, Table
from pangusim.serving.estimate import estimate_serving
from pangusim.step.timeline import BACKWARD, FORWARD, INPUT_GRADIENT, OVERLAPPED, WEIGHT_GRADIENT, step_timeline
from tools.refit.ablation import ablation_steps
from tools.reports.common import PANGU, changed, published, save, table

DEEPSEEK = "deepseek-v3-h800-001"
AUTHORS_SIMULATED_S = 15.49
CANDIDATES = {  # layers, hidden size, experts
    1: (61, 7168, 256),
    2: (62, 7168, 256),
    3: (66, 7168, 240),
    4: (70, 6144, 256),
    5: (70, 7168, 240),
    6: (70, 7168, 256),
    7: (61, 7680, 256),
    8: (66, 7680, 256),
}
CHOSEN = 7
SHAPE_KEYS = ("num_hidden_layers", "hidden_size", "n_routed_experts")
REQUESTS = {"phase": "decode", "input_len": 4096, "output_len": 256, "weights": "int8"}
DECODE_SETUPS = {  # the hardware of 128 devices, and the rest of the `serving` section
    "A3, fixed": ("cloudmatrix384", {"batch": 6144, "tp": 1, "ep": 128, "mtp_tokens": 1, "overlap": False}),
    "910B, best": ("ascend-910b4-64g", {"tpot_ms": 100}),
}
DEEPSEEK_BREAKDOWN_S = {  # arXiv 2505.09343, Table 4
    "Forwards alone": 1.13,
    "Backwards alone": 1.99,
    "Weight gradients": 0.48,
    "Overlapped forwards and backwards": 13.95,
    "Bubble": 2.06,
    "Optimizer": 0.29,
}


def _compared(run_id: str) -> Comparison:
    return compare([published()[run_id]], list(published().values()))[0]


def _figures(row: Comparison) -> Table:
    ours = row.estimate
    traffic_s = sum(ours.hidden_s[key] + ours.breakdown_s[key] for key in ("tp", "ep", "pp"))
    hidden = sum(ours.hidden_s[key] for key in ("tp", "ep", "pp")) / traffic_s
    deeper = changed(PANGU, {"model.num_hidden_layers": 66, "plan.layout": None})
    plain = changed(PANGU, {"plan.vpp": 1, "plan.layout": None, "plan.overlap": ["tp", "dp", "pp"]})
    flat = changed(PANGU, {"plan.dispatcher": "alltoall"})
    placed = changed(PANGU, {"plan.placement": "dynamic"})

    def bubble(result: Estimate) -> str:
        return f"{result.breakdown_s['bubble'] / result.step_time_s:.1%}"

    rows = [
        ("Step time", "17.20 s", f"{ours.step_time_s:.2f} s", "yes"),
        ("Step time, with the run left out of the fit", "17.20 s", f"{row.left_out_s:.2f} s", "no"),
        ("Tokens a second", "1.46M", f"{ours.tokens_per_s / 1e6:.2f}M", "yes: it is the step time"),
        (
            "MFU, counting full attention",
            "30.0%",
            f"{ours.mfu_full_attention:.1%}",
            "yes: it is the step time",
        ),
        ("MFU, as Megatron counts", "not given", f"{ours.mfu:.1%}", ""),
        ("Bubble with two chunks a rank", "10.49%", bubble(ours), "no"),
        ("Bubble with one chunk, unpaired", "18.98%", bubble(plain), "no"),
        ("TP, EP and PP traffic hidden", "95%", f"{hidden:.0%}", "no"),
        (
            "Step time with 66 layers over 61",
            "about 1.15",
            f"{deeper.step_time_s / ours.step_time_s:.3f}",
            "no",
        ),
        (
            "Step time, flat all-to-all over hierarchical",
            "not given",
            f"{flat.step_time_s / ours.step_time_s:.3f}",
            "",
        ),
        ("MFU gain from dynamic placement", "10%", f"{ours.step_time_s / placed.step_time_s - 1:.1%}", "no"),
        ("Peak memory", "not given", f"{ours.peak_memory_gib:.1f} GiB of {ours.memory_limit_gib:.1f}", ""),
    ]
    columns = dict.fromkeys(("Figure", "Paper", "pangusim", "Fitted to it?"), "")
    return table("figures", "The paper's figures beside ours", columns, rows)


def _ablation() -> Table:
    rows = []
    for step in ablation_steps(list(published().values())):
        left_out = step.observation().predicted(left_out_constants()[step.origin])[0]
        rows.append((step.name, step.published_gain, step.gain(step.after.hardware), left_out))
    rows.append(("All four", *np.prod([row[1:] for row in rows], axis=0)))
    columns = {"Change": "", "Paper": ".3f", "Fitted": ".3f", "Left out": ".3f"}
    return table("ablation", "Speed-up of each change over the row above", columns, rows)


def _candidates() -> dict[int, Estimate]:
    job = published()[PANGU].scenario.freed(["all"])
    keys = [f"model.{key}" for key in SHAPE_KEYS]
    return {
        number: best_plans(load_scenario(job, dict(zip(keys, shape, strict=True))), top=1)[0]
        for number, shape in CANDIDATES.items()
    }


def _candidate_section() -> tuple[Section, str]:
    found = _candidates()
    by_speed = sorted(found, key=lambda number: -found[number].tokens_per_s)
    by_mfu = sorted(found, key=lambda number: -found[number].mfu)
    rows = [
        (
            number,
            *CANDIDATES[number],
            count_model(found[number].scenario.model).total_params / 1e9,
            found[number].tokens_per_s,
            by_speed.index(number) + 1,
            found[number].mfu,
            by_mfu.index(number) + 1,
            found[number].plan.summary(),
        )
        for number in by_speed
    ]
    columns = dict.fromkeys(("Model", "Layers", "Hidden", "Experts"), "d") | {
        "Total, B": ".0f",
        "Tokens/s": ",.0f",
        "Rank": "d",
        "MFU": ".1%",
        "Rank by MFU": "d",
        "Best plan": "",
    }
    verdict = (
        f"The paper chose model {CHOSEN}. We rank it {by_speed.index(CHOSEN) + 1} of 8 by throughput and "
        f"{by_mfu.index(CHOSEN) + 1} by MFU, and {found[CHOSEN].tokens_per_s / found[8].tokens_per_s - 1:.0%} faster "
        "than model 8 (the paper: nearly 15%)."
    )
    blocks = [
        verdict + " Each candidate has its own best plan, which need not be the paper's.",
        table("candidates", "The paper's eight candidates", columns, rows, highlight=[by_speed.index(CHOSEN)]),
    ]
    disagreement = (
        "The paper calls the narrower model of a pair 4 to 25% worse. In tokens a second we find model 1 "
        f"{found[1].tokens_per_s / found[CHOSEN].tokens_per_s - 1:+.0%} against model 7, because it has fewer FLOPs; "
        f"in MFU it is {found[1].mfu / found[CHOSEN].mfu - 1:+.1%}. The paper's throughput behaves like utilisation."
    )
    return Section("The eight candidates", blocks), disagreement


def _decode_rates(hardware: str, serving: dict[str, object]) -> dict[int, float]:
    model = published()[PANGU].scenario.to_dict()["model"]
    job = {"cluster": {"hardware": hardware, "devices": 128}, "serving": REQUESTS | serving}
    models = {number: model | dict(zip(SHAPE_KEYS, shape, strict=True)) for number, shape in CANDIDATES.items()}
    return {number: estimate_serving(job | {"model": keys}).tokens_per_s_per_device for number, keys in models.items()}


def _decode_section() -> tuple[Section, list[str]]:
    setups = {name: _decode_rates(*setup) for name, setup in DECODE_SETUPS.items()}

    def rank(rates: dict[int, float], number: int) -> int:
        return 1 + sum(rate > rates[number] for rate in rates.values())

    def ranks(number: int) -> str:
        return " and ".join(str(rank(rates, number)) for rates in setups.values())

    def against(one: int, other: int) -> str:
        return " and ".join(f"{rates[one] / rates[other] - 1:+.1%}" for rates in setups.values())

    columns = dict.fromkeys(("Model", "Layers", "Hidden", "Experts"), "d")
    for name in setups:
        columns |= {name: ",.0f", f"Rank, {name.split(',')[0]}": "d"}
    first = next(iter(setups.values()))
    order = sorted(CANDIDATES, key=lambda number: -first[number])
    rows = [
        (
            number,
            *CANDIDATES[number],
            *(cell for rates in setups.values() for cell in (rates[number], rank(rates, number))),
        )
        for number in order
    ]
    blocks = [
        "The paper also scores inference, but gives no phase, lengths, batch, precision or device count. We take "
        "decode of 4,096-token prompts in W8A8 on 128 devices, in two ways: on A3 dies with 48 sequences each, EP 128 "
        "and one draft; and on the training run's 910B, with each model's best deployment within 100 ms a token. "
        "Routing is `typical`, with no redundant experts. "
        "We found no published serving measurement of Pangu Ultra MoE, so these figures are unchecked.",
        f"In those two setups model 1 ranks {ranks(1)}, and model {CHOSEN} ranks {ranks(CHOSEN)}. The paper finds that "
        "these two, which have the fewest layers, do well.",
        table("decode", "Output tokens a second on each device", columns, rows, highlight=[order.index(CHOSEN)]),
    ]
    disagreements = [
        f"The paper finds model 6 (256 experts) 14.4% slower at inference than model 5 (240). In decode we find "
        f"{against(6, 5)} in our two setups. A token visits as many experts in both, and 16 more experts add little to "
        "what a rank reads, even when they are rounded up to whole slots and the batch is limited by memory.",
        f"If the paper's penalty on narrow models is about inference, we disagree there too: in decode model 1 is "
        f"{against(1, CHOSEN)} against model 7, and model 4 is {against(4, 5)} against model 5. A narrower model has "
        "fewer weights to read and smaller tokens to send.",
    ]
    return Section("The eight candidates in decode", blocks), disagreements


def _deepseek_section() -> Section:
    row = _compared(DEEPSEEK)
    ranks = step_timeline(row.run.scenario)
    actions = [action for rank in ranks for action in rank.actions]
    kinds = ({FORWARD}, {BACKWARD, INPUT_GRADIENT}, {WEIGHT_GRADIENT}, {OVERLAPPED})
    ours_s = [sum(a.end_s - a.start_s for a in actions if a.kind in kind) / len(ranks) for kind in kinds]
    ours_s.append(max(a.end_s for a in actions) - ranks[0].actions[0].start_s - sum(ours_s))
    ours_s.append(row.estimate.step_time_s - sum(ours_s))
    rows = [(*entry, time_s) for entry, time_s in zip(DEEPSEEK_BREAKDOWN_S.items(), ours_s, strict=True)]
    rows.append(("Step", row.run.step_time_s, row.estimate.step_time_s))
    text = (
        "DeepSeek-V3 on 2,048 H800s runs DualPipe through the same model. The step is "
        f"{row.error(row.estimate.step_time_s):+.1%} off as fitted and {row.error(row.left_out_s):+.1%} with the run "
        "left out; the parts were not fitted. Ours are means over ranks, and our optimizer row includes exposed "
        f"DP traffic. We find {row.estimate.peak_memory_gib:.0f} GiB on a 79 GiB device: its 8-bit saved "
        "activations and other savings are only partly published."
    )
    columns = {"Part": "", "Published, s": ".2f", "pangusim, s": ".2f"}
    return Section("DeepSeek-V3", [text, table("deepseek-v3", "Breakdown (arXiv 2505.09343)", columns, rows)])


def write() -> None:
    row = _compared(PANGU)
    ours = row.estimate
    candidates, on_candidates = _candidate_section()
    decode, on_decode = _decode_section()
    other_reading = changed(
        PANGU,
        {
            "cluster.hardware": "ascend-910b3",
            "training.seq_len": 8192,
            "training.global_batch": 3072,
            "plan.micro_batch": 1,
        },
    )
    disagreements = [
        "Recomputation and swapping gain more here than in the paper. Its baseline is not published; ours "
        "recomputes every layer in full, which is probably worse than theirs.",
        "We hide less traffic than the paper's 95%. Warm-up and cool-down have no EP overlap, overlapped work slows "
        "compute, and the share of TP traffic that a fused matmul hides is fitted to dense Ascend runs.",
        "The paper's bubbles equal (p - 1) / (p - 1 + v m), so they are formula values. Ours come from the real "
        "order, with uneven stages.",
        on_candidates,
        *on_decode,
        f"At {ours.peak_memory_gib:.0f} GiB the plan would not need its recomputation on a 64 GB device. The real "
        "run may have had worse routing peaks, or less memory, than we assume.",
    ]
    report = Report(
        title="Pangu Ultra MoE: the paper beside the model",
        subtitle="arXiv 2505.04519",
        answer=[
            f"pangusim gives the published run a step of {ours.step_time_s:.2f} s against the measured 17.20 s "
            f"({row.error(ours.step_time_s):+.1%}). That is a fitted figure. With the run and its ablation left out "
            f"of the fit, the error is {row.error(row.left_out_s):+.1%}; the authors' own simulator is "
            f"{row.error(AUTHORS_SIMULATED_S):+.1%} off.",
            "The constants were fitted to this step time and to the four gains of the ablation, together with the "
            "other published runs. They are those of every Ascend profile: none is for Pangu alone. One left-out "
            "run is little evidence; docs/accuracy.md has the error over all Ascend MoE runs.",
        ],
        sections=[
            Section("The run", [_figures(row), estimate_sections.time_chart(ours)]),
            Section(
                "The ablation",
                [
                    "The baseline is the run with full recomputation, no swapping, no forward-backward overlap, an "
                    "eager host and unfused permutation. Each row restores one change.",
                    _ablation(),
                ],
            ),
            candidates,
            decode,
            Section("Where we disagree with the paper", disagreements),
            _deepseek_section(),
        ],
        assumptions=[
            "The paper names neither chip bin, device count, batch nor sequence length. Its two bubble shares give "
            "64 micro-batches; with 6,144 devices that is 6,144 sequences, and its throughput then gives 4,096 tokens "
            "each. 30.0% MFU with full attention then implies the 910B4's cube peak, on a 64 GB part.",
            "A 910B3 with sequences of 8,192 also gives 30.0%, but needs a micro-batch of 1 where the paper says 2. "
            f"Under that reading we predict {other_reading.step_time_s:.2f} s.",
            "Routing is `typical`, placement is static, and DP traffic is overlapped. The paper does not say "
            "whether its 17.20 s includes dynamic placement.",
        ],
    )
    save("pangu-ultra-moe", report)
