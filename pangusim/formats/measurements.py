"""One reader for every kind of measurement, which it tells apart by content."""

import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pangusim.errors import InputError
from pangusim.formats.collective_logs import is_collective_log, read_collective_log
from pangusim.formats.runs import read_runs
from pangusim.spec.files import read_text
from pangusim.spec.measurements import Measurement

MAX_MEASUREMENT_BYTES = 256 * 2**20


def read_measurements(
    path: str | Path,
    *,
    hardware: str | None = None,
    ranks: int | None = None,
    collective: str | None = None,
    changes: Mapping[str, Any] | None = None,
    notify: Callable[[str], None] = logging.getLogger("pangusim").warning,
) -> list[Measurement]:
    path = Path(path)
    text = read_text(path, MAX_MEASUREMENT_BYTES)
    changes = {**(changes or {}), **({"cluster.hardware": hardware} if hardware else {})}
    if is_collective_log(text):
        return [*read_collective_log(text, path, ranks, collective, notify)]
    if text.lstrip().startswith(("{", "[")):
        return [*read_runs(text, path, changes)]
    raise InputError(f"{path}: is no kind of measurement that can be read")
