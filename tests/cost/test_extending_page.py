"""The examples of docs/extending.md work as they are printed."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_examples_run_as_one_script():
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text("utf-8"), re.DOTALL)
    assert sum("assert " in example for example in examples) == 6
    # In a process of its own, because the examples add entries to the tables.
    done = subprocess.run([sys.executable, "-c", "\n".join(examples)], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
