"""The files of a finished search that other tools read: the scenario, the model's config and the study."""

import json
import math
import warnings
from pathlib import Path
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, IntDistribution
from optuna.storages.journal import BaseJournalBackend
from optuna.trial import FrozenTrial, TrialState

from pangusim.io.documents import to_yaml
from pangusim.io.files import write_file
from pangusim.search.folder import CONFIG, SCENARIO, STUDY
from pangusim.search.front import Trial
from pangusim.search.result import SearchResult
from pangusim.search.sections import MAXIMISED, OBJECTIVE_COLUMNS
from pangusim.search.space import SearchSpace
from pangusim.spec.huggingface import to_config


class _JournalInMemory(BaseJournalBackend):
    """Collects a journal. Optuna's file backend locks and syncs for each line, and a kill leaves its lock behind."""

    def __init__(self) -> None:
        self.logs: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        return self.logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        self.logs += logs


def _distribution(values: tuple[Any, ...]) -> BaseDistribution:
    if isinstance(values[0], str):
        return CategoricalDistribution(values)
    step = math.gcd(*(value - values[0] for value in values))
    return IntDistribution(values[0], values[-1], step=step or 1)


def _frozen(trial: Trial, space: SearchSpace, distributions: dict[str, BaseDistribution]) -> FrozenTrial:
    plan = trial.score.plan
    return optuna.trial.create_trial(
        state=TrialState.COMPLETE if plan else TrialState.PRUNED if trial.bounded else TrialState.FAIL,
        params=dict(trial.architecture.values),
        distributions=distributions,
        values=[trial.value(objective) for objective in space.objectives] if plan else None,
        user_attrs={"plan": plan.summary()} if plan else {"reason": trial.score.reason},
    )


def study_journal(result: SearchResult) -> str:
    """The trials as an Optuna journal file."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    space, journal = result.space, _JournalInMemory()
    study = optuna.create_study(
        storage=optuna.storages.JournalStorage(journal),
        study_name=space.name,
        directions=["maximize" if objective in MAXIMISED else "minimize" for objective in space.objectives],
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
        study.set_metric_names([OBJECTIVE_COLUMNS[objective] for objective in space.objectives])
    distributions = {key: _distribution(values) for key, values in space.axes.items()}
    study.add_trials(_frozen(trial, space, distributions) for trial in result.trials)
    return "".join(f"{json.dumps(log)}\n" for log in journal.logs)


def write_results(result: SearchResult, folder: Path) -> None:
    """Write the recommended scenario, its model's Hugging Face config and the Optuna study into `folder`."""
    scenario = result.recommended.estimate.scenario
    write_file(folder / SCENARIO, to_yaml(scenario.to_dict()))
    write_file(folder / CONFIG, json.dumps(to_config(scenario.model), indent=2) + "\n")
    write_file(folder / STUDY, study_journal(result))
