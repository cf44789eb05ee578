"""Where the tests find expected values, and other people's data if it is there."""

import json
import os
from pathlib import Path

import pytest

from pangusim.io.files import shipped

ROOT = Path(__file__).parent.parent
DATA = ROOT / "tests" / "data"
THIRD_PARTY = Path(os.environ.get("PANGUSIM_THIRD_PARTY", ROOT.parent / "shared" / "third_party"))

needs_third_party = pytest.mark.skipif(not THIRD_PARTY.is_dir(), reason="needs third-party data")


def read_lines(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


RUNS = {run["id"]: run for run in read_lines(shipped("runs.jsonl"))}
