import contextlib
import csv
import io
import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from pangusim.cli import main
from pangusim.search import choice

TINY = Path(__file__).parent / "data" / "tiny.yaml"
TRIALS = 40


@pytest.fixture(scope="session", autouse=True)
def few_draws():
    """The draws of the constants would take most of the time of every small search."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(choice, "DRAWS", 2)
        yield


@pytest.fixture(scope="session")
def tiny():
    return TINY


def _outcome(folder):
    with open(folder / "trials.csv", newline="") as file:
        return SimpleNamespace(trials=list(csv.DictReader(file)), scenario=(folder / "recommended.yaml").read_text())


@pytest.fixture(scope="session")
def outcome():
    """What a search left in its folder, without its times."""
    return _outcome


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """One uninterrupted search of the tiny space, on one worker. Do not write to its folder."""
    folder, printed = tmp_path_factory.mktemp("finished"), io.StringIO()
    with contextlib.redirect_stdout(printed), pytest.raises(SystemExit) as stop:
        main(["search", str(TINY), "--out", str(folder), "--trials", str(TRIALS), "--jobs", "1", "--json"])
    assert not stop.value.code
    return SimpleNamespace(folder=folder, trials=TRIALS, json=json.loads(printed.getvalue()), outcome=_outcome(folder))


@pytest.fixture
def search(cli, tmp_path):
    """Search the tiny space into `search.folder`, in this process."""

    def run(*options, space=TINY):
        return cli("search", space, "--out", run.folder, "--jobs", 1, *options)

    run.folder = tmp_path / "out"
    return run
