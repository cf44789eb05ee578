"""Where a model comes from: a preset, a file, a folder or a mapping."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from pangusim.errors import InputError, suggest
from pangusim.io.access import is_readable
from pangusim.io.documents import Document, KeyPath, read_document, strict
from pangusim.io.files import is_file, shipped
from pangusim.spec.fields import validate
from pangusim.spec.huggingface import from_config, is_config
from pangusim.spec.model import Model

CONFIG_FILE = "config.json"


def preset_names() -> list[str]:
    """The names of the models that ship with the package."""
    return sorted(path.stem for path in shipped("models").glob("*.yaml"))


def _with_caveats(model: Model) -> Model:
    caveats = [attention.caveat for attention in model.attention_types.values() if attention.caveat]
    if model.num_nextn_predict_layers and "none" in model.layers[-1]:
        caveats.append("MTP is approximated: its layer is costed as the last decoder layer, which has only one block")
    return model.model_copy(update={"caveats": tuple(dict.fromkeys([*model.caveats, *caveats]))})


def _from_mapping(data: Mapping[str, object], document: Document, at: KeyPath) -> Model:
    if is_config(data):
        return _with_caveats(from_config(data, document, at))
    if "architectures" in data:
        raise InputError(document.problem((*at, "model_type"), "is missing", "add it, such as llama"))
    return _with_caveats(validate(Model, data, document, at))


def needs_own_keys(source: object, key: str) -> bool:
    """Whether the model `source` must be converted to `Model`'s keys before `key` is set on it. A name or a path has
    no keys to set, and a Hugging Face config would silently ignore a misspelt one."""
    lacks_key = isinstance(source, Mapping) and is_config(source) and key not in source
    return isinstance(source, str) or (lacks_key and key not in Model.model_fields)


def _find(name: str, document: Document, at: KeyPath) -> Path:
    path = document.folder / name
    if not is_readable(path):
        message = f"{name[:200]!r} is not a preset, and local files are not read here"
        raise InputError(document.problem(at, message, suggest(name, preset_names())))
    for candidate in (path, path / CONFIG_FILE):
        if is_file(candidate):
            return candidate
    message = f"{name[:200]!r} is not a preset, a file or a folder with a {CONFIG_FILE}"
    raise InputError(document.problem(at, message, suggest(name, preset_names())))


def _read(path: Path) -> Model:
    file = read_document(path)
    return _from_mapping(strict(file), file, ())


@cache
def _preset(name: str) -> Model:
    return _read(shipped("models") / f"{name}.yaml")


def load_model(source: object, document: Document | None = None, at: KeyPath = ()) -> Model:
    """The model that `source` names or holds. It sits at the key `at` of `document`, if any."""
    document = document or Document(source)
    if isinstance(source, Model):
        return source
    if isinstance(source, Mapping):
        return _from_mapping(source, document, at)
    name = str(source).strip()
    return _preset(name.lower()) if name.lower() in preset_names() else _read(_find(name, document, at))
