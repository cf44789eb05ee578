"""The page's form, which has a field for every key of the scenario's schema."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import pangusim
from pangusim.spec.model_sources import preset_names
from pangusim.spec.profiles import profile_names

TOKENS = "tokens"
"""The one field that is not a scenario key. It is the argument of `plan_capacity`."""
MODEL, HARDWARE, LOADS, LAYOUT = "model", "cluster.hardware", "routing.loads", "plan.layout"
LAYOUT_DEPENDS_ON = (
    *("plan.pp", "plan.vpp", "plan.schedule"),
    *(MODEL, "model.num_hidden_layers", "model.num_nextn_predict_layers"),
)
"""A change to one of these keys clears a layout that is not locked, so that the layers are spread again."""

_TITLES = {
    "model": "Model",
    "cluster": "Cluster",
    "training": "Training",
    "plan": "Plan",
    "software": "Software",
    "routing": "Routing",
    "serving": "Serving",
}
_COMMON = {
    MODEL: "Preset",
    "model.num_hidden_layers": "Layers",
    "model.hidden_size": "Hidden size",
    "model.n_routed_experts": "Experts",
    "model.num_experts_per_tok": "Top-k",
    HARDWARE: "Hardware",
    "cluster.devices": "Devices",
    "cluster.price": "Price an hour",
    "training.seq_len": "Sequence length",
    "training.global_batch": "Global batch",
    "training.precision": "Precision",
    TOKENS: "Tokens to train",
    "plan.tp": "Tensor (tp)",
    "plan.pp": "Pipeline (pp)",
    "plan.vpp": "Virtual (vpp)",
    "plan.ep": "Expert (ep)",
    "plan.cp": "Context (cp)",
    "plan.micro_batch": "Micro-batch",
    "plan.schedule": "Schedule",
    "plan.dispatcher": "Dispatcher",
    "plan.layout": "Layout",
    "plan.overlap": "Overlap",
    "plan.recompute": "Recompute",
    "software.framework": "Framework",
    "software.host": "Host",
    "routing.skew": "Skew",
    "serving.input_len": "Input tokens",
    "serving.output_len": "Output tokens",
    "serving.weights": "Weights",
    "serving.tpot_ms": "TPOT limit (ms)",
}
"""The keys that are always in view, in order, with their labels."""

Kind = Literal["text", "integer", "yaml", "choice", "several"]


@dataclass(frozen=True)
class Field:
    """One key of the form."""

    key: str
    help: str
    kind: Kind
    """A `text` or a `choice` is taken as it is written. The others are read as `--set` reads a value."""
    options: tuple[str, ...] = ()
    """The names to choose from or, for a field that is typed into, to offer."""
    alone: tuple[str, ...] = ()
    """Of `several` options, those that cannot be combined with another."""

    @property
    def section(self) -> str:
        """The part of the form that it belongs to."""
        return "training" if self.key == TOKENS else self.key.partition(".")[0]

    @property
    def label(self) -> str:
        """A name in words for a common key, and otherwise the key within its section."""
        return _COMMON.get(self.key) or self.key.partition(".")[2]


@dataclass(frozen=True)
class Group:
    """The fields of one section of a scenario."""

    title: str
    common: list[Field]
    others: list[Field]


def _field(key: str, schema: Mapping[str, Any]) -> Field:
    forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
    types, text = {form.get("type") for form in forms}, schema.get("description", "")
    names = tuple(str(name) for form in forms for name in form.get("enum", ()))
    items = tuple(name for form in forms for name in form.get("items", {}).get("enum", ()))
    if items and key.startswith("plan."):  # a plan's lists are sets, but a model's have an entry for each layer
        alone = tuple(name for name in names if name != "none")
        return Field(key, text, "several", (*items, *alone), alone)
    if types == {"boolean"}:
        return Field(key, text, "choice", ("true", "false"))
    if all("enum" in form for form in forms):
        return Field(key, text, "choice", names)
    return Field(key, text, "text" if types == {"string"} else "integer" if types == {"integer"} else "yaml", names)


def _fields_under(key: str, schema: Mapping[str, Any], definitions: Mapping[str, Any]) -> Iterator[Field]:
    references = [form["$ref"] for form in schema.get("anyOf", [schema]) if "$ref" in form]
    if not references:
        yield _field(key, schema)
        return
    for name, inner in definitions[references[0].rpartition("/")[2]]["properties"].items():
        yield from _fields_under(f"{key}.{name}", inner, definitions)


@cache
def fields() -> dict[str, Field]:
    """Every field, by its dotted key, with the common ones first."""
    schema = pangusim.Scenario.model_json_schema()
    found = [field for name in _TITLES for field in _fields_under(name, schema["properties"][name], schema["$defs"])]
    found += [
        Field(MODEL, "A shipped model. The keys below change it. Or open a config.json.", "choice", (*preset_names(),)),
        Field(HARDWARE, "A shipped hardware profile. To use your own, open its file.", "choice", profile_names()),
        Field(LOADS, "A file of measured expert loads, in place of the skew. Open it to use it.", "text"),
        Field(TOKENS, "The tokens of the whole run, such as 15T. With training.phases, theirs are used.", "yaml"),
    ]
    by_key = {field.key: field for field in found}
    return {key: by_key[key] for key in _COMMON} | by_key


def groups() -> list[Group]:
    """The form's sections, in order."""
    return [
        Group(
            title,
            [field for field in fields().values() if field.section == name and field.key in _COMMON],
            [field for field in fields().values() if field.section == name and field.key not in _COMMON],
        )
        for name, title in _TITLES.items()
    ]
