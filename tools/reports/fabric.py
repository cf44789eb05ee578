"""The Pangu model on A2 with RoCE against CloudMatrix384, and what the fabric's settings do to the step."""

from typing import Any

from pangusim import Estimate, load_scenario, simulate_fabric
from pangusim.planner.ranking import rank_plans
from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.document import Report, Section
from tools.reports.common import PANGU, changed, published, save, table

A2, A3 = "A2, 910B2", "CloudMatrix384"
CLUSTERS = {"A2, 910B4 (the paper's run)": "ascend-910b4-64g", A2: "ascend-910b2", A3: "cloudmatrix384"}
PACED, SPRAYED, THIN = "Rate pacing", "Spraying", "4:1 oversubscription"
SETTINGS: dict[str, dict[str, Any]] = {
    "ECMP with one queue pair, non-blocking": {},
    PACED: {"scheduler": "rate_paced"},
    "8 queue pairs": {"qps": 8},
    SPRAYED: {"load_balancing": "spray"},
    "2:1 oversubscription": {"oversubscription": 2},
    THIN: {"oversubscription": 4},
    "4:1 with spraying": {"oversubscription": 4, "load_balancing": "spray"},
}


def _replanned(hardware: str, network: dict[str, Any], *seeds: Estimate) -> Estimate:
    job = published()[PANGU].scenario.freed(["all"])
    scenario = load_scenario(job, {"cluster.hardware": hardware, "cluster.network": network})
    return rank_plans(scenario, top=1, seeds=[seed.plan for seed in seeds]).plans[0]


def _incast_rows() -> list[tuple[Any, ...]]:
    rows = []
    for name, scheduler in (("Round robin", "round_robin"), (PACED, "rate_paced")):
        changes = {"plan.dispatcher": "alltoall", "cluster.network.scheduler": scheduler}
        found = simulate_fabric(published()[PANGU].scenario, changes).to_dict()
        rows.append((name, found["completion_us"], found["peak_queue_bytes"] / 1e6))
    return rows


def write() -> None:
    best = {name: _replanned(hardware, {}) for name, hardware in CLUSTERS.items()}
    paper_s = changed(PANGU).step_time_s
    change = {
        setting: [
            changed(PANGU, {"cluster.network": network}).step_time_s / paper_s - 1,
            *(_replanned(CLUSTERS[n], network, best[n]).step_time_s / best[n].step_time_s - 1 for n in (A2, A3)),
        ]
        for setting, network in SETTINGS.items()
    }
    cluster_rows = [
        (name, e.step_time_s, summaries.step_range(e), e.tokens_per_s, e.mfu, e.plan.summary())
        for name, e in best.items()
    ]
    cluster_columns = {
        "Cluster": "",
        "Step, s": ".2f",
        "80% range": "",
        "Tokens/s": ",.0f",
        "MFU": ".1%",
        "Best plan": "",
    }
    setting_columns = {"Scale-out fabric": ""} | dict.fromkeys(
        ("The paper's plan, fixed", f"{A2}, re-planned", f"{A3}, re-planned"), "+.1%"
    )
    report = Report(
        title="A2 with RoCE against CloudMatrix384",
        subtitle="Pangu Ultra MoE on 6,144 devices: 6,144 sequences of 4,096 tokens a step",
        answer=[
            f"With the same cube peak and each under its own best plan, CloudMatrix384 takes "
            f"{best[A3].step_time_s:.1f} s a step and A2 {best[A2].step_time_s:.1f} s. "
            + summaries.why_faster(best[A3], best[A2], "A2"),
            f"On A2, re-planned, spraying changes the step by {change[SPRAYED][1]:+.1%}, rate pacing by "
            f"{change[PACED][1]:+.1%} and a 4:1 spine by {change[THIN][1]:+.1%}. On CloudMatrix384 a 4:1 spine "
            f"changes it by {change[THIN][2]:+.1%}. A faster collective helps only where it was exposed.",
        ],
        warnings=[warning for warning in best[A3].warnings if warning.startswith("Extrapolated")],
        sections=[
            Section(
                "The clusters",
                [
                    table("clusters", "Each re-planned", cluster_columns, cluster_rows),
                    estimate_sections.time_comparison(best),
                ],
            ),
            Section(
                "Pacing, spraying and oversubscription",
                [
                    table(
                        "settings",
                        "Change in step time",
                        setting_columns,
                        [(k, *v) for k, v in change.items()],
                    ),
                    "Pacing mainly shrinks queues. Here is one flat all-to-all of the paper's plan, flow by flow:",
                    table(
                        "incast",
                        "One dispatch",
                        {"Scheduler": "", "Time, us": ",.0f", "Peak queue, MB": ".2f"},
                        _incast_rows(),
                    ),
                ],
            ),
        ],
        assumptions=[
            "A device is one die, so 6,144 devices are 3,072 cards in 8 supernodes on CloudMatrix384.",
            "No figure was found for the RoCE fabrics. We assume leaves of 32 devices, a non-blocking spine and ECMP, "
            "with HCCL's default of one queue pair. A fabric whose controller places flows to avoid collisions "
            "behaves like the spraying row.",
        ],
    )
    save("fabric", report)
