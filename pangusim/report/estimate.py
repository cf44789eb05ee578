"""The report of `pangusim estimate`."""

from pangusim.report.content import estimate_sections, summaries
from pangusim.report.content.document import Report
from pangusim.step.result import Estimate


def estimate_report(estimate: Estimate, command: str = "") -> Report:
    """Return the report of an estimate. `command` is the command line to show as its origin."""
    scenario = estimate.scenario
    verdict = (
        f"The plan fits. {summaries.how_fast(estimate)}"
        if estimate.fits
        else "The plan does not fit in memory. The times below are what it would take if it did."
    )
    return Report(
        title=f"Step estimate for {summaries.model_name(scenario)}",
        subtitle=f"{summaries.cluster(scenario)}; {summaries.workload(scenario)}",
        answer=[
            verdict,
            f"The plan is {estimate.plan.summary()}. {summaries.frameworks(estimate)}",
            summaries.how_sure(estimate),
        ],
        headlines=estimate_sections.headlines(estimate),
        sections=[*estimate_sections.sections(estimate), estimate_sections.scenario_section(scenario)],
        assumptions=summaries.assumptions(estimate),
        warnings=estimate.warnings,
        command=command,
    )
