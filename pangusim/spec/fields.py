"""The base of every input class, its field types, and validation that reports all problems at once."""

import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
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

from pangusim.errors import InputError, suggest
from pangusim.io import units
from pangusim.io.documents import Document, KeyPath

MAX_DIMENSION = 2**24
MAX_DEVICES = 2**22


class Spec(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, protected_namespaces=())

    @model_validator(mode="before")
    @classmethod
    def _empty_section(cls, data: Any) -> Any:
        """A heading with nothing under it is an empty section."""
        return {} if data is None else data


def _pick(value: object, names: tuple[str, ...]) -> str:
    name = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("-", "_")
    if name not in names:
        raise ValueError(f"{str(value)[:40]!r} is not known; {suggest(name, names)}")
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
        raise ValueError(f"must be a list, such as [{names[0]}]")
    picked = {_pick(item, names) for item in value or ()}
    return tuple(name for name in names if name in picked)


def choices(literal: Any) -> BeforeValidator:
    return BeforeValidator(lambda value: pick_several(value, get_args(literal)))


Size = Annotated[int, BeforeValidator(units.parse_size), Field(ge=1, le=MAX_DIMENSION)]
Count = Annotated[int, BeforeValidator(units.parse_size), Field(ge=0, le=MAX_DIMENSION)]
Amount = Annotated[float, BeforeValidator(units.parse_amount), Field(gt=0)]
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
    if len(homes) == 1:
        return f"did you mean '{homes[0]}.{path[-1]}'?"
    return suggest(path[-1], _keys_at(spec, path[:-1]))


def _explain(spec: type[BaseModel], error: Mapping[str, Any]) -> str:
    kind, limits, found = error["type"], error.get("ctx", {}), str(error["input"])[:40]
    if kind == "extra_forbidden":
        section, dot, rest = str(error["loc"][-1]).partition(".")
        if dot and field_at(spec, (*error["loc"][:-1], section)):
            return f"dotted keys are for --set; in a file, write {section}: {{{rest}: ...}}"
        return f"unknown key; {_suggest_key(spec, error['loc'])}"
    if kind == "missing":
        example = getattr(field_at(spec, error["loc"]), "examples", None)
        return "is missing; add it" + (f", such as {error['loc'][-1]}: {example[0]}" if example else "")
    if error["input"] is None:
        return "has no value; give it one, or leave the key out"
    if kind == "value_error":
        return str(limits["error"])
    if kind == "greater_than_equal":
        return f"{found} is too small; use {limits['ge']:g} or more"
    if kind == "greater_than":
        return f"{found} is too small; use more than {limits['gt']:g}"
    if kind == "literal_error":
        return f"{found} is not offered; use {limits['expected']}"
    if kind == "less_than_equal":
        return f"{found} is over the limit; use at most {limits['le']:,.0f}"
    if kind in ("model_type", "dict_type"):
        return f"must hold keys, not {found!r}; use {', '.join(_keys_at(spec, error['loc']))}"
    if kind.startswith("bool"):
        return f"{found!r} is not a switch; use true or false"
    return f"{error['msg']}, not {found!r}"


def field_at(spec: type[BaseModel], path: KeyPath) -> object:
    """The field that a key path names, or None."""
    found = spec.model_fields.get(str(path[0]))
    nested = _nested(found.annotation) if found else None
    return field_at(nested, path[1:]) if nested and path[1:] else found


def validate(spec: type[S], data: object, document: Document | None = None, at: KeyPath = ()) -> S:
    """Build `spec` from `data`, which sits at the key `at` of `document`."""
    try:
        return spec.model_validate(data)
    except ValidationError as failure:
        source = document or Document(data)
        problems = (source.problem((*at, *error["loc"]), _explain(spec, error)) for error in failure.errors())
        raise InputError(*problems) from None
