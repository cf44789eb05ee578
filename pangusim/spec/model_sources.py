"""Where a model comes from: a preset, a file or a mapping."""

from collections.abc import Mapping
from pathlib import Path

from pangusim.errors import InputError, suggest
from pangusim.spec.documents import Document, KeyPath, read_document, strict
from pangusim.spec.fields import validate
from pangusim.spec.files import is_file, shipped
from pangusim.spec.model import Model


def preset_names() -> list[str]:
    return sorted(path.stem for path in shipped("models").glob("*.yaml"))


def load_model(source: object, document: Document | None = None, at: KeyPath = ()) -> Model:
    """The model that `source` names or holds. It sits at the key `at` of `document`, if any."""
    document = document or Document(source)
    if isinstance(source, Model):
        return source
    if isinstance(source, Mapping):
        return validate(Model, source, document, at)
    name = str(source).strip()
    path = document.folder / Path(name)
    if name.lower() in preset_names():
        path = shipped("models") / f"{name.lower()}.yaml"
    if not is_file(path):
        raise InputError(
            f"{document.where(at)}{name!r} is neither a preset nor a file; {suggest(name, preset_names())}"
        )
    file = read_document(path)
    return load_model(strict(file), file)
