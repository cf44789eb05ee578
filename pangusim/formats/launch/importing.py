"""Telling a launch script, a training log and a MindFormers YAML apart."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.log import LoggedTiming, is_megatron_log, logged_timing, read_megatron_log
from pangusim.formats.launch.mindformers import read_mindformers
from pangusim.formats.launch.script import read_launch_script
from pangusim.io.documents import read_document
from pangusim.io.files import read_text

MAX_LOG_BYTES = 256 * 2**20


def read_run(path: Path, changes: Mapping[str, Any]) -> tuple[Draft, LoggedTiming | None]:
    """What the file says of a training run, and its timing if it is a log. `finish` the draft."""
    text = read_text(path, MAX_LOG_BYTES)
    if not text.startswith("#!") and path.suffix.lower() != ".sh":
        if is_megatron_log(text):
            return read_megatron_log(text, str(path), changes), logged_timing(text)
        if path.suffix.lower() in (".yaml", ".yml", ".json") or re.search(r"(?m)^parallel_config *:", text):
            return read_mindformers(read_document(path), changes), None
    return read_launch_script(text, str(path), changes), None
