"""`import_scenario`: a launch script, a training log or a job's YAML as a scenario."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.jobs import read_job_yaml
from pangusim.formats.launch.log import LoggedTiming, is_megatron_log, logged_timing, read_megatron_log
from pangusim.formats.launch.script import read_launch_script
from pangusim.io.documents import read_document
from pangusim.io.files import read_text
from pangusim.result import Result
from pangusim.spec.scenario import Scenario
from pangusim.step.estimate import estimate
from pangusim.step.result import Estimate

if TYPE_CHECKING:
    import pandas as pd

MAX_LOG_BYTES = 256 * 2**20


@dataclass(frozen=True, repr=False)
class ImportedScenario(Result):
    """A training run as another program's file describes it."""

    scenario: Scenario
    """The run, with a complete plan."""
    notes: tuple[str, ...]
    """What was assumed or approximated."""
    not_understood: tuple[str, ...]
    """The file's flags or keys that were not read, and that may affect speed or memory."""
    measured: LoggedTiming | None = None
    """The step time and peak memory in the file, if it is a log with iteration lines."""
    estimate: Estimate | None = None
    """The prediction to set beside `measured`. None where nothing was measured."""

    @property
    def warnings(self) -> list[str]:
        """The notes, followed by one warning for everything that was not understood."""
        if not self.not_understood:
            return list(self.notes)
        return [*self.notes, f"not understood, and may affect speed or memory: {', '.join(self.not_understood)}"]

    def to_dict(self) -> dict[str, Any]:
        """The scenario, as its file holds it."""
        return self.scenario.to_dict()

    def to_frame(self) -> "pd.DataFrame":
        """One row for each dotted scenario key, with its value."""
        import pandas as pd

        values = pd.json_normalize(self.to_dict()).astype(object).iloc[0]
        return pd.DataFrame({"key": values.index, "value": values.to_numpy()})

    def summary(self) -> str:
        """The cluster and the plan, in one line."""
        cluster = self.scenario.cluster
        return f"{cluster.devices:,} x {self.scenario.hardware.name}, {self.scenario.plan.summary()}"


def _read_draft(path: Path, changes: Mapping[str, Any]) -> tuple[Draft, LoggedTiming | None]:
    """Tell the kinds of file apart, and read what this one says of a run. A log also has a timing."""
    text = read_text(path, MAX_LOG_BYTES)
    if not text.startswith("#!") and path.suffix.lower() != ".sh":
        if is_megatron_log(text):
            return read_megatron_log(text, str(path), changes), logged_timing(text)
        if path.suffix.lower() in (".yaml", ".yml", ".json") or re.search(r"(?m)^(parallel_config|\w*ARGS) *:", text):
            return read_job_yaml(read_document(path), text, changes), None
    return read_launch_script(text, str(path), changes), None


def import_scenario(
    file: str | Path,
    *,
    hardware: str | None = None,
    devices: int | str | None = None,
    changes: Mapping[str, Any] | None = None,
) -> ImportedScenario:
    """Read a script, log or YAML of Megatron, MindSpeed-LLM, ms-swift or MindFormers. Nothing in the file is run.

    `hardware` names the profile that the job runs on, and `devices` replaces the file's device count. `changes` sets
    dotted scenario keys, and what follows from them: a new `plan.pp` divides the layers again.
    Raises `InputError` with a problem for each value that the file does not determine.
    """
    cluster = {"cluster.hardware": hardware, "cluster.devices": devices}
    given = {key: value for key, value in cluster.items() if value not in (None, "")}
    draft, measured = _read_draft(Path(file), {**(changes or {}), **given})
    try:
        scenario = draft.finish()
    except InputError as error:
        if measured is None:
            raise
        timing = Problem(f"measured {measured.summary()}, but there is no scenario to estimate", place=str(file))
        raise InputError(*error.problems, timing) from None
    not_understood = tuple(dict.fromkeys(draft.not_understood))
    predicted = estimate(scenario) if measured else None
    return ImportedScenario(scenario, tuple(draft.notes), not_understood, measured, predicted)
