"""Writing a scenario and a launch script for each phase of a run."""

import hashlib
import os
import re
from pathlib import Path

from pangusim.capacity.run_estimate import RunEstimate
from pangusim.errors import InputError, Problem
from pangusim.formats.launch.exporting import export_launch
from pangusim.io.access import check_output
from pangusim.io.documents import to_yaml
from pangusim.io.files import write_file
from pangusim.spec.frameworks import real_frameworks

_SEAL = b"# pangusim replaces this file only while the lines above have this SHA-256: "


def _sealed(content: bytes) -> bytes:
    return content + _SEAL + hashlib.sha256(content).hexdigest()[:12].encode() + b"\n"


def _check_replaceable(path: Path) -> None:
    """Raise InputError unless `path` is free, or is an earlier export that nobody has edited."""
    check_output(path)
    if os.path.isfile(path) and (found := path.read_bytes()) != _sealed(found.rpartition(_SEAL)[0]):
        message = "the export would overwrite it, and no export wrote it as it is now"
        raise InputError(Problem(message, "move it away, or choose another folder", place=str(path)))


def write_phases(run: RunEstimate, folder: str | Path) -> tuple[list[Path], list[str]]:
    """Write each phase's scenario, with its plan, as `1-NAME.yaml` in `folder`, and its launch script as `1-NAME.sh`.

    The scripts are for the scenario's framework or, if it names none, for the hardware's own. Returns the files
    written, and warnings about the scripts. A phase whose plan the framework refuses gets a warning and no script.
    Nothing is written if a file would replace an input, or one that an export did not write or that was edited since.
    """
    files, warnings = {}, []
    for place, phase in enumerate(run.phases, 1):
        scenario, stem = phase.estimate.scenario, f"{place}-{re.sub(r'[^0-9A-Za-z_.-]+', '-', phase.name)}"
        files[Path(folder, f"{stem}.yaml")] = to_yaml(scenario.to_dict())
        named = scenario.software.framework
        try:
            launch = export_launch(scenario, named if named in real_frameworks() else scenario.hardware.stack.framework)
        except InputError as error:
            warnings.append(f"{stem}.sh was not written: {'. '.join(error.problems)}.")
        else:
            files[Path(folder, f"{stem}.sh")] = launch.script
            warnings += launch.warnings
    for path in files:
        _check_replaceable(path)
    for path, text in files.items():
        write_file(path, _sealed(text.encode()))
    return list(files), list(dict.fromkeys(warnings))
