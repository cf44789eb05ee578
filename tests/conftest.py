import json
from types import SimpleNamespace

import pytest
from hypothesis import HealthCheck, settings

from pangusim.cli import main

pytest_plugins = ["small_job"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture
def cli(capsys):
    """Run a command in this process: `cli("estimate", path, "--json").json()`."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(status=stop.value.code or 0, out=out, err=err, json=lambda: json.loads(out))

    return run
