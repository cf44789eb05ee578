"""The base of every input class, its field types, and validation that reports all problems at once."""

import ast
import inspect
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import getitem
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    GetCoreSchemaHandler,
    GetJsonSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, core_schema

from pangusim.errors import InputError, Problem, suggest
from pangusim.io import units
from pangusim.io.documents import Document, KeyPath

MAX_DIMENSION = 2**24
MAX_DEVICES = 2**22
_NO_VALUE = ("has no value", "give it one, or leave the key out")


def _field_docstrings(spec: type) -> dict[str, str]:
    """The docstring under each field in the source of a class, as one line, by the field's name."""
    definition = ast.parse(inspect.getsource(spec)).body[0]
    found = {}
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split())
    return found


class Spec(BaseModel):
    """The base of every input class. It is immutable, refuses unknown keys, and raises InputError for bad values.

    The docstring under each field is that key's description in the JSON schema. A validator reports a fault by
    raising `InputError(Problem(message, remedy))`, and may add a key below its own.
    """

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())

    def __init__(self, /, **keys: Any) -> None:
        try:
            super().__init__(**keys)
        except ValidationError as failure:
            raise _input_error(type(self), failure, Document(keys)) from None

    # Without this mark pydantic would build nested sections through `__init__`, and lose the paths of their errors.
    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]

    @classmethod
    def __get_pydantic_json_schema__(cls, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        # Pydantic's `use_attribute_docstrings` would do this on import, and add a sixth to every command's start-up.
        described = handler(schema)
        properties = handler.resolve_ref_schema(described)["properties"]
        for base in reversed(cls.__mro__):
            if issubclass(base, Spec):
                for name, text in _field_docstrings(base).items():
                    properties[name]["description"] = text
        return described

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, data: Any) -> Any:
        """A heading with nothing under it is an empty section."""
        return {} if data is None else data


def _pick(value: object, names: tuple[str, ...]) -> str:
    name = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("-", "_")
    if name not in names:
        raise InputError(Problem(f"{str(value)[:40]!r} is not known", suggest(name, names)))
    return name


def choice(literal: Any) -> BeforeValidator:
    """Accept a Literal's names in any letter case."""
    return BeforeValidator(lambda value: _pick(value, get_args(literal)))


@dataclass(frozen=True)
class OneOf:
    """Annotates a string as one of some names, in any letter case.

    `names` is called at each validation, so an entry that is added to a table later is accepted too.
    """

    names: Callable[[], Iterable[str]]

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_before_validator_function(
            lambda value: _pick(value, tuple(self.names())), handler(source)
        )

    def __get_pydantic_json_schema__(self, schema: CoreSchema, handler: GetJsonSchemaHandler) -> dict[str, Any]:
        return handler(schema) | {"enum": list(self.names())}


def pick_several(value: object, names: tuple[str, ...]) -> tuple[str, ...]:
    """A set of names, from a list or from text, in the order of `names`."""
    if isinstance(value, str):
        value = [] if value.strip().lower() == "none" else re.findall(r"[^\s,;+]+", value)
    if not isinstance(value, list | tuple | None):
        raise InputError(Problem("must be a list", f"write it like [{names[0]}]"))
    picked = {_pick(item, names) for item in value or ()}
    return tuple(name for name in names if name in picked)


def choices(literal: Any) -> BeforeValidator:
    """Accept several of a Literal's names, as a list or as text, in any letter case."""
    return BeforeValidator(lambda value: pick_several(value, get_args(literal)))


Size = Annotated[int, BeforeValidator(units.parse_size), Field(ge=1, le=MAX_DIMENSION)]
"""A whole number from 1 up, in which `4k` is 4096."""
Count = Annotated[int, BeforeValidator(units.parse_size), Field(ge=0, le=MAX_DIMENSION)]
"""A whole number from 0 up, in which `4k` is 4096."""
Amount = Annotated[float, BeforeValidator(units.parse_amount), Field(gt=0)]
"""A positive number of tokens or parameters, in which `4k` is 4000."""
Factor = Annotated[float, BeforeValidator(units.parse_number), Field(ge=1e-6, le=1e6)]
NonNegative = Annotated[float, BeforeValidator(units.parse_number), Field(ge=0, le=1e6)]
Share = Annotated[float, BeforeValidator(units.parse_number), Field(ge=0, le=1)]
Efficiency = Annotated[float, BeforeValidator(units.parse_number), Field(ge=1e-3, le=1)]
Bytes = Annotated[float, BeforeValidator(units.parse_bytes), Field(ge=0, le=1e21)]
BytesPerSecond = Annotated[float, BeforeValidator(units.parse_bandwidth), Field(ge=1, le=1e21)]
FlopsPerSecond = Annotated[float, BeforeValidator(units.parse_flops), Field(ge=1, le=1e24)]
Seconds = Annotated[float, BeforeValidator(units.parse_seconds), Field(ge=0, le=1e12)]
Watts = Annotated[float, BeforeValidator(units.parse_watts), Field(ge=0, le=1e12)]

S = TypeVar("S", bound=BaseModel)


def _nested(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_nested, get_args(annotation))), None)


def _keys_at(spec: type[BaseModel], path: KeyPath) -> list[str]:
    for part in path:
        if part in spec.model_fields:
            spec = _nested(spec.model_fields[str(part)].annotation) or spec
    return list(spec.model_fields)


def _suggest_key(spec: type[BaseModel], path: KeyPath) -> str:
    """A key that is spelt right may sit under the wrong heading."""
    homes = [
        name
        for name in spec.model_fields
        if _nested(spec.model_fields[name].annotation) and field_at(spec, (name, path[-1]))
    ]
    if homes:
        return "did you mean " + " or ".join(f"'{home}.{path[-1]}'" for home in homes) + "?"
    return suggest(path[-1], _keys_at(spec, path[:-1]))


def _explain(spec: type[BaseModel], error: Mapping[str, Any]) -> tuple[str, str]:
    """The message and the remedy for one of pydantic's own errors."""
    kind, path, limits, found = error["type"], error["loc"], error.get("ctx", {}), str(error["input"])[:40]
    if kind == "extra_forbidden":
        section, dot, rest = str(path[-1]).partition(".")
        if dot and field_at(spec, (*path[:-1], section)):
            return "dotted keys are not read in a file", f"write {section}: {{{rest}: ...}}"
        return "unknown key", _suggest_key(spec, path)
    if kind == "missing":
        examples = getattr(field_at(spec, path), "examples", None)
        return "is missing", f"add it, such as {path[-1]}: {examples[0]}" if examples else "add it"
    if error["input"] is None:
        return _NO_VALUE
    if kind == "value_error":
        return str(limits["error"]), ""
    if kind == "greater_than_equal":
        return f"{found} is too small", f"use {limits['ge']:g} or more"
    if kind == "greater_than":
        return f"{found} is too small", f"use more than {limits['gt']:g}"
    if kind == "literal_error":
        return f"{found} is not offered", f"use {limits['expected']}"
    if kind == "less_than_equal":
        return f"{found} is over the limit", f"use at most {limits['le']:,.0f}"
    if kind in ("model_type", "dict_type"):
        return f"must hold keys, not {found!r}", f"use {', '.join(_keys_at(spec, path))}"
    if kind.startswith("bool"):
        return f"{found!r} is not a switch", "use true or false"
    return f"{error['msg']}, not {found!r}", ""


def _input_error(spec: type[BaseModel], failure: ValidationError, document: Document, at: KeyPath = ()) -> InputError:
    """Every error of a failed validation, as a problem with its key and its line in `document`."""
    problems = []
    for error in failure.errors():
        path, raised = (*at, *error["loc"]), error.get("ctx", {}).get("error")
        if isinstance(raised, InputError) and error["input"] is not None:
            for problem in raised.problems:
                below = problem.key.split(".") if problem.key else []
                problems.append(document.problem((*path, *below), problem.message, problem.remedy))
        else:
            problems.append(document.problem(path, *_explain(spec, error)))
    return InputError(*problems)


def field_at(spec: type[BaseModel], path: KeyPath) -> object:
    """The field that a key path names, or None."""
    found = spec.model_fields.get(str(path[0]))
    nested = _nested(found.annotation) if found else None
    return field_at(nested, path[1:]) if nested and path[1:] else found


def _blank_keys(spec: type[BaseModel], data: Any, document: Document, at: KeyPath) -> list[Problem]:
    """A problem for each key of `spec` with nothing after it, which an optional field would take as left out."""
    problems = []
    for path in sorted(document.blanks, key=lambda path: document.lines.get(path, 0)):
        below = path[len(at) :]
        if path[: len(at)] != at or not below:
            continue
        field = field_at(spec, tuple(part for part in below if isinstance(part, str)) or ("",))
        with suppress(LookupError, TypeError):  # a later change has removed the key
            is_section = _nested(getattr(field, "annotation", None))
            if field and not is_section and reduce(getitem, below, data) is None:
                problems.append(document.problem(path, *_NO_VALUE))
    return problems


def validate(spec: type[S], data: object, document: Document | None = None, at: KeyPath = ()) -> S:
    """Build `spec` from `data`, which sits at the key `at` of `document`. Raises InputError with every problem."""
    document = document or Document(data)
    blank = _blank_keys(spec, data, document, at)
    try:
        built = spec.model_validate(data)
    except ValidationError as failure:
        raise InputError(*dict.fromkeys([*_input_error(spec, failure, document, at).problems, *blank])) from None
    if blank:
        raise InputError(*blank)
    return built
