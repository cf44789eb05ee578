"""YAML files that hold a command's flags: Megatron's recipes and tests, ms-swift's configs and FSDP2 jobs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from pangusim.formats.launch.flags import Flag, Flags, canonical, flag_of
from pangusim.formats.launch.shell_words import RESERVED, Expander
from pangusim.io.documents import Document, KeyPath, strict

_NOT_FLAGS = re.compile(r"(?i:env|env_?vars?|environment)|(?!\w*ARGS)[A-Z_]+")
"""Keys beside the flags, such as ENV_VARS, METRICS and TEST_TYPE."""
_JOB_FLAGS = {"micro-batch-size", "tensor-model-parallel-size", "expert-model-parallel-size", "max-length"}


def _leaves(data: Mapping[Any, Any], at: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    for key, value in data.items():
        if _NOT_FLAGS.fullmatch(str(key)):
            continue
        if isinstance(value, Mapping):
            yield from _leaves(value, (*at, key))
        else:
            yield (*at, key), value


def holds_megatron_flags(document: Document) -> bool:
    """Whether the YAML's keys are Megatron's flags, with or without their dashes."""
    keys = [str(path[-1]) for path, _ in _leaves(document.data)]
    return any(key.startswith("--") or canonical(key) in _JOB_FLAGS for key in keys)


def without_repeats(text: str) -> str:
    """The YAML with only the last line of each `--flag:`, since a repeated flag wins. No line moves."""
    lines = text.split("\n")
    names = [found[1] if (found := re.match(r"\s*(--[\w-]+):\s+[^\s|>#]", line)) else None for line in lines]
    last = {name: number for number, name in enumerate(names)}
    return "\n".join(line if not names[n] or last[names[n]] == n else "" for n, line in enumerate(lines))


def flags_in(document: Document, *, dotted: bool = False) -> Flags:
    """The document's keys as flags, whatever heading they are under. If `dotted`, a name includes its heading.

    `${NAME}` in a value is expanded from the file's own ENV_VARS.
    """
    data, expander = strict(document), Expander()
    if isinstance(environment := data.get("ENV_VARS"), Mapping):
        expander.variables = {str(name): (RESERVED.sub("", str(value)),) for name, value in environment.items()}
    found: dict[str, Flag] = {}
    for path, value in _leaves(data):
        name, line = ".".join(map(str, path)) if dotted else str(path[-1]), document.lines.get(path, 0)
        if isinstance(value, str):
            value = expander.here_document(RESERVED.sub("", value))
        if path in document.blanks and name.startswith("--"):
            value = True
        if value is not None and value != []:
            found[canonical(name)] = flag_of(value, line)
    flags = Flags(found, document.name)
    flags.require_known_values()
    return flags
