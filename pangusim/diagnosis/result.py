"""The result of a diagnosis."""

from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from pangusim.diagnosis.comparison import Pair
from pangusim.diagnosis.finding import Finding
from pangusim.result import Result
from pangusim.step.result import Estimate

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, repr=False)
class Diagnosis(Result):
    """A profiled run beside its estimate, and what explains the difference. Times are those of one step."""

    report_builder = "pangusim.report.diagnosis:diagnosis_report"

    estimate: Estimate
    measured_s: float | None
    """The mean step of the profiled ranks. None if the profile has neither a step trace nor a kernel table."""
    categories: dict[str, Pair]
    """The step by category, as means over the profiled ranks. Both sides add up to their step."""
    stages: list[dict[str, Any]]
    """The ranks and the categories of each pipeline stage that was profiled."""
    ranks: list[dict[str, Any]]
    """Each rank's stage, step and link rates."""
    operators: list[dict[str, Any]]
    """Each operator's measured, predicted and roofline time, and the kernels that match none. Longest first."""
    matched_share: float | None
    """The share of the kernels' time that belongs to an operator of the estimate. None without kernels."""
    slow_ranks: tuple[int, ...]
    """The ranks that compute more slowly than the others of their stage."""
    findings: tuple[Finding, ...]
    """The causes of lost time, by the seconds that each explains."""
    missing: tuple[str, ...]
    """What the profile lacks, and what could therefore not be checked."""
    warnings: tuple[str, ...]
    """What was assumed or left out in reading it."""

    @property
    def predicted_s(self) -> float:
        """The estimate's step time."""
        return self.estimate.step_time_s

    def to_dict(self) -> dict[str, Any]:
        """What `pangusim diagnose --json` prints."""
        return {
            "measured_s": self.measured_s,
            "predicted_s": self.predicted_s,
            "predicted_range_s": list(self.estimate.step_time_range_s),
            "categories": {name: pair._asdict() for name, pair in self.categories.items()},
            "stages": self.stages,
            "ranks": self.ranks,
            "operators": self.operators,
            "matched_share": self.matched_share,
            "slow_ranks": list(self.slow_ranks),
            "findings": [asdict(finding) | {"ranks": list(finding.ranks)} for finding in self.findings],
            "missing": list(self.missing),
            "warnings": list(self.warnings),
        }

    def to_frame(self) -> "pd.DataFrame":
        """One row for each operator and pass, or for each category if the profile has no operators."""
        import pandas as pd

        by_category = [{"category": name, **pair._asdict()} for name, pair in self.categories.items()]
        return pd.DataFrame(self.operators or by_category)

    def summary(self) -> str:
        """The measured and the predicted step, and the first finding."""
        step = f"The profile has no step time. The estimate is {self.predicted_s:,.3f} s."
        if self.measured_s is not None:
            change = self.measured_s / self.predicted_s - 1
            step = f"A step takes {self.measured_s:,.3f} s against {self.predicted_s:,.3f} s estimated ({change:+.0%})."
        if not self.findings and self.measured_s and self.measured_s < self.estimate.step_time_range_s[0]:
            return f"{step} That is below the estimate's range: check that the profile covers a whole step."
        if not self.findings:
            return f"{step} Nothing stands out{' in what the profile has' if self.missing else ''}."
        return f"{step} {self.findings[0].title}."
