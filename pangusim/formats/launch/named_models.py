"""The model of a job that only names a Hugging Face folder or repository."""

import re
from pathlib import Path

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.draft import Draft
from pangusim.formats.launch.flags import Flags
from pangusim.io.access import is_readable
from pangusim.io.files import is_file
from pangusim.spec.model_sources import CONFIG_FILE, preset_names

_VARIANT = re.compile(r"^meta-|(-(base|instruct|chat|thinking|hf|mcore|bf16|v0\.1|\d{4}))+$")
"""The parts of a repository's name that leave the model's shape alone."""


def beside(file: str, name: str) -> Path | None:
    """The file that `file` calls `name`, looked for as the job would, then from its folder, then in that folder."""
    folder = Path(file).parent
    candidates = (Path(name), folder / name, folder / Path(name).name)
    return next((path for path in candidates if is_readable(path) and is_file(path)), None)


def find_model(file: str, name: str) -> str | None:
    """What `load_model` takes for the model that `file` calls `name`, or None if it is not to be had here.

    That is the folder's config if it is there, and otherwise the preset of the same name.
    """
    for config in (Path(name, CONFIG_FILE), Path(file).parent / name / CONFIG_FILE):
        if name and is_readable(config) and is_file(config):
            return str(config)
    preset = _VARIANT.sub("", Path(name[-200:]).name.lower().replace("_", "-"))
    return preset if preset in preset_names() else None


def read_named_model(flags: Flags, draft: Draft, *names: str) -> None:
    """Give the draft the model that the first of these flags names, unless the user gave one.

    Raises `InputError` if that model cannot be found.
    """
    named = next(iter(flags.unchecked(*names).values()), "")
    if draft.has_whole_model:
        return
    if not (source := find_model(draft.name, named)):
        message = (
            f"{named[:200]} has no {CONFIG_FILE} here, and is not a preset" if named else "is not known from the file"
        )
        raise InputError(
            Problem(message, f"give `changes=model=NAME`, a preset or a {CONFIG_FILE}", "model", draft.name)
        )
    draft.use_model(source)
    if source in preset_names():
        draft.note(f"{named} is taken to be the preset {source}; `changes=model=NAME` gives another")
