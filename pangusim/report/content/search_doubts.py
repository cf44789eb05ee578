"""The sections of a search's report on what the loss laws disagree about, and on what they cannot see."""

import pandas as pd

from pangusim.report.content import summaries
from pangusim.report.content.document import Block, Column, Section, Table
from pangusim.report.content.search_front import figure_columns, figures, front_table, pareto_chart, varied_columns
from pangusim.report.content.search_summaries import under_other_constants
from pangusim.search.choice import CONSTANT_SPREAD
from pangusim.search.front import Trial
from pangusim.search.law_fit import LawFits
from pangusim.search.loss import LAWS
from pangusim.search.result import SearchResult
from pangusim.search.scoring import Score

_KV_CACHE = {"kv_bytes_per_token": Column("KV bytes a token", ",.0f")}


def law_fits_table(fits: LawFits) -> Table:
    """Each fitted law's errors, as shares of the measured loss."""
    columns = {
        "law": Column("Law"),
        "runs": Column("Runs", "d"),
        "published_error": Column("Before the fit", ".2%"),
        "fitted_error": Column("Fitted", ".2%"),
        "held_out_error": Column("Held out", ".2%"),
        "largest_held_out_error": Column("Largest held out", ".2%"),
    }
    return Table("law-fits", f"Mean error in the loss of the runs of {fits.path.name}", fits.to_frame(), columns)


def _disagreement(result: SearchResult) -> str:
    design, tolerance = result.recommended.trial.architecture.design, result.space.loss.tolerance
    judged = [
        trial.architecture.loss_gaps
        for trial in result.trials
        if trial.architecture.design == design and (trial.feasible or not result.space.deadline_s)
    ]
    refusing = [[law for law, gap in gaps.items() if gap > tolerance] for gaps in judged]
    disputed = sum(0 < len(laws) < len(result.space.loss.laws) for laws in refusing)
    counts = {LAWS[law].title: sum(law in laws for laws in refusing) for law in result.space.loss.laws}
    rejected = summaries.listed([f"{title}'s rejects {count:,}" for title, count in counts.items()])
    return (
        f"The laws disagree on whether {disputed:,} of {len(judged):,} trials are as good as "
        f"{result.space.reference.name}, and all accept {refusing.count([]):,}. {rejected}."
    )


def _laws_table(result: SearchResult) -> Table:
    space = result.space
    chosen: dict[str, Trial] = {"All": result.recommended.trial}
    chosen |= {LAWS[law].title: trial for law, trial in result.robustness.by_law.items()}
    rows = [
        {"chosen_by": name}
        | figures(trial, space)
        | {f"gap_{law}": x for law, x in trial.architecture.loss_gaps.items()}
        for name, trial in chosen.items()
    ]
    columns = {"chosen_by": Column("Chosen by")} | varied_columns(space)
    columns |= {key: figure_columns(space)[key] for key in ("active_b", "tokens_per_s")}
    columns |= {f"gap_{law}": Column(f"By {LAWS[law].title}", "+.3%") for law in space.loss.laws}
    caption = f"Each law's loss against {space.reference.name}. The choice is among the trials that have a plan."
    return Table(
        "laws", "What each law alone would choose", pd.DataFrame(rows), columns, highlight=[0], caption=caption
    )


def robustness_section(result: SearchResult) -> list[Section]:
    """Whether the choice holds under other constants and under each law alone, and how well the laws fit any runs."""
    blocks: list[Block] = []
    if result.runners_up:
        blocks.append(
            f"{under_other_constants(result)} Each draw moves every fitted or assumed efficiency, latency and overhead "
            f"by about {CONSTANT_SPREAD:.0%}, times the {len(result.choice.leaders)} leaders again under their own "
            "plans, and chooses by the same rule. Serving costs are held fixed."
        )
    if result.robustness.by_law:
        blocks += [_disagreement(result), _laws_table(result)]
    if result.space.law_fits:
        blocks.append(law_fits_table(result.space.law_fits))
    return [Section("Whether the choice holds", blocks)] if blocks else []


def _change(value: float | None, kept: float | None) -> float | None:
    return value / kept - 1 if value and kept else None


def unseen_section(result: SearchResult) -> list[Section]:
    """What each other value of each key that no law sees would buy, in training and in serving."""
    if not result.alternatives:
        return []
    best = result.recommended.trial

    def row(key: str, value: object, score: Score) -> dict[str, object]:
        return {
            "key": key,
            "value": str(value),
            "kept": str(best.architecture.values[key]),
            "throughput_change": _change(score.tokens_per_s, best.score.tokens_per_s),
            "serving_change": _change(score.serving_device_s, best.score.serving_device_s),
            "kv_change": _change(score.kv_bytes_per_token, best.score.kv_bytes_per_token),
            "plan": score.plan.summary() if score.plan else score.reason,
        }

    columns = {
        "key": Column("Key"),
        "kept": Column("Kept"),
        "value": Column("Other value"),
        "throughput_change": Column("Training tokens/s", "+.1%"),
        **({"serving_change": Column("Serving cost", "+.1%")} if result.serving else {}),
        "kv_change": Column("KV cache", "+.1%"),
        "plan": Column("Best plan"),
    }
    text = (
        "No loss law sees what these keys do to quality, so the recommendation keeps the reference's value, or else "
        "the base's or the nearest. Each row changes one key of the recommendation, and plans it again."
    )
    if not result.serving:
        text += " With a `serving` section, the space would show the cost of serving too."
    frame = pd.DataFrame(row(*other) for other in result.alternatives)
    return [
        Section("Keys that no law sees", [text, Table("unseen", "What each other value would buy", frame, columns)])
    ]


def designs_table(result: SearchResult) -> Table:
    """The best model of each attention design. It has no loss, because losses do not compare across designs."""
    frame = pd.DataFrame(figures(choice.winner.trial, result.space) for choice in result.choices.values())
    frame = frame.drop(columns=[key for key in frame if str(key).startswith("loss_")])
    columns = varied_columns(result.space) | figure_columns(result.space) | _KV_CACHE
    del columns["loss_gap"]
    return Table("designs", "The best model of each design", frame, columns)


def designs_section(result: SearchResult) -> list[Section]:
    """The best model of each attention design, and the fronts of those that are not recommended."""
    kept, *others = result.choices
    if not others:
        return []
    text = (
        "No loss law sees attention, so this report does not say which design makes the better model. Each design has "
        f"its own front and its own best model, by the same rule. The recommendation keeps {kept}, which is nearest "
        "to the reference's attention, or else to the base's. Compare costs here, and quality in small runs."
    )
    fronts: list[Block] = []
    for name in others:
        fronts += [pareto_chart(result, name), front_table(result, name)]
    return [Section("Attention designs", [text, designs_table(result), *fronts])]
