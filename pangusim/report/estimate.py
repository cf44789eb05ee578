"""The report of `pangusim estimate`."""

from pangusim.report import pieces, words
from pangusim.report.document import Report
from pangusim.step.result import Estimate


def estimate_report(estimate: Estimate, command: str = "") -> Report:
    scenario = estimate.scenario
    verdict = (
        f"The plan fits. {words.how_fast(estimate)}"
        if estimate.fits
        else "The plan does not fit in memory. The times below are what it would take if it did."
    )
    return Report(
        title=f"Step estimate for {words.model_name(scenario)}",
        subtitle=f"{words.cluster(scenario)}; {words.workload(scenario)}",
        answer=[
            verdict,
            f"The plan is {estimate.plan.summary()}. {words.frameworks(estimate)}",
            words.how_sure(estimate),
        ],
        headlines=pieces.headlines(estimate),
        sections=[*pieces.sections(estimate), pieces.scenario_section(scenario)],
        assumptions=words.assumptions(estimate),
        warnings=estimate.warnings,
        command=command,
    )
