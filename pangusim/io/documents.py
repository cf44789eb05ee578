"""YAML and JSON as plain data that remembers its line numbers."""

import io
import json
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from pangusim.errors import InputError, Problem
from pangusim.io.controls import visible
from pangusim.io.files import read_text
from pangusim.io.units import has_thousands_mark

MAX_NODES = 100_000  # with aliases expanded
MAX_DEPTH = 40
MAX_DOCUMENT_BYTES = 2**20

KeyPath = tuple[str | int, ...]
"""The keys and list indices that lead from the top of a document to one value."""
_TAG = "tag:yaml.org,2002:"
_TOO_LARGE = f"over the limit of {MAX_NODES:,} values or {MAX_DEPTH} levels"
_CURLY_QUOTES = "\u201c\u201d\u201e\u2018\u2019"
_CURLY_QUOTED = re.compile(f"[{_CURLY_QUOTES}]([^{_CURLY_QUOTES}]*)[{_CURLY_QUOTES}]")
_JSON_START = re.compile(r"(?:\s*+(?://.*\n|/\*(?s:.*?)\*/))*+\s*+\{\s*+[\"/]")
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*+"|(?<![^\s,{\["\d])(//|/\*)')


@dataclass(frozen=True)
class Document:
    """Parsed data, with what is needed to say where in its file a problem lies."""

    data: Any
    name: str = ""
    """The file's name, or empty if the data did not come from a file."""
    folder: Path = Path()
    """Relative paths in the document start here."""
    lines: Mapping[KeyPath, int] = field(default_factory=dict)
    """The line of each key."""
    problems: tuple[Problem, ...] = ()
    """Faults that did not stop the parse (repeated keys), to report with the rest."""
    blanks: frozenset[KeyPath] = frozenset()
    """The keys with nothing after them. Their value is None, like that of an explicit `null`."""

    def place(self, path: KeyPath) -> str:
        """`file:line` of the key at `path`, or of the nearest heading above it that the file has."""
        line = next((self.lines[path[:n]] for n in range(len(path), 0, -1) if path[:n] in self.lines), 0)
        return f"{self.name}:{line}" if line else self.name

    def problem(self, path: KeyPath, message: str, remedy: str = "") -> Problem:
        """A problem with the key at `path`, placed at its line."""
        return Problem(message, remedy, ".".join(map(str, path)), self.place(path))

    def locate(self, problem: Problem) -> Problem:
        """`problem`, placed at the line of its dotted key."""
        return problem.replaced(place=self.place(tuple(problem.key.split("."))))


def _text(node: ScalarNode) -> str:
    """The text of a scalar. Curly quotes around it, as a word processor types them, count as straight ones."""
    quoted = None if node.style else _CURLY_QUOTED.fullmatch(node.value)
    return visible(quoted[1] if quoted else node.value)


def _split_number(nodes: list[Node]) -> str | None:
    """A number such as 1,024 that YAML has taken as two of the `nodes` between a pair of brackets, if there is one."""
    gaps = [
        (f"{left.value},{right.value}", right.start_mark.column - left.end_mark.column)
        for left, right in pairwise(nodes)
        if isinstance(left, ScalarNode)
        and isinstance(right, ScalarNode)
        and left.end_mark.line == right.start_mark.line
    ]
    spaced = any(gap > 1 for _, gap in gaps)  # then a comma without a space means something else
    tight = (text for text, gap in gaps if gap == 1 and re.fullmatch(r"[1-9]\d{0,2},\d{3}", text))
    return next((text for text in tight if spaced or has_thousands_mark(text)), None)


def _scalar(node: ScalarNode) -> Any:
    kind, text = str(node.tag).removeprefix(_TAG), _text(node)
    if kind == "null":
        return None
    if kind == "bool":
        return text.lower() == "true"
    try:
        return {"int": int, "float": float}.get(kind, str)(text)
    except ValueError:
        return text


class _Builder:
    """Walks the node graph itself, so that no tag is ever constructed and aliases are counted."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.nodes = 0
        self.lines: dict[KeyPath, int] = {}
        self.problems: list[Problem] = []
        self.blanks: set[KeyPath] = set()

    def build(self, node: Node, path: KeyPath) -> Any:
        self.nodes += 1
        place = f"{self.name}:{node.start_mark.line + 1}"
        if self.nodes > MAX_NODES or len(path) > MAX_DEPTH:
            raise InputError(Problem(f"{_TOO_LARGE}, with aliases expanded", "remove nested aliases", place=place))
        if str(node.tag).removeprefix(_TAG).startswith(("!", "python")):
            raise InputError(Problem(f"the tag {node.tag} is not read", "write a plain value", place=place))
        self.lines.setdefault(path, node.start_mark.line + 1)
        if isinstance(node, ScalarNode):
            if not node.value and not node.style:
                self.blanks.add(path)
            return _scalar(node)
        parts = [part for pair in node.value for part in pair] if isinstance(node, MappingNode) else node.value
        if node.flow_style and (number := _split_number(parts)):  # type: ignore[attr-defined]
            remedy = f"write {number.replace(',', '')} for one number, or put a space after the comma for two"
            message = f"{number} looks like a number with a thousands separator, but is two values between brackets"
            raise InputError(Problem(message, remedy, ".".join(map(str, path)), place))
        if isinstance(node, MappingNode):
            return self._mapping(node, path)
        return [self.build(item, (*path, i)) for i, item in enumerate(node.value)]

    def _mapping(self, node: MappingNode, path: KeyPath) -> dict[str, Any]:
        own: dict[str, Any] = {}
        merged: dict[str, Any] = {}
        for key_node, value_node in node.value:
            key, line = key_node.value, key_node.start_mark.line + 1
            place = f"{self.name}:{line}"
            if not isinstance(key, str):
                raise InputError(Problem("a key must be a plain name", "check the brackets", place=place))
            key = _text(key_node)
            if not key_node.style and re.search(f'["{_CURLY_QUOTES}]', key):
                message = f"the key {key[:40]} has a curly or unmatched quotation mark"
                raise InputError(Problem(message, 'write it between two straight quotes (")', place=place))
            if key in own:
                first = self.lines[(*path, key)]
                self.problems.append(Problem(f"repeats line {first}", "keep one of them", key, place))
                continue
            self.lines[(*path, key)] = line
            value = self.build(value_node, (*path, key))
            if key_node.style == '"' and node.flow_style and (*path, key) in self.blanks:  # never valid in JSON
                self.problems.append(Problem("has no value", "give it one, or leave the key out", key, place))
            parts = value if isinstance(value, list) else [value]
            if key == "<<" and all(isinstance(part, dict) for part in parts):
                for part in parts:
                    merged = part | merged
            else:
                own[key] = value
        return merged | own


def _syntax_remedy(text: str) -> str:
    if re.search(r"(?m)^ *\t", text) and re.search(r"(?m)^ +\S", text):
        return "the file indents with both tabs and spaces, so use spaces throughout"
    if re.search(r"(?m)^[^#\n]*\uff1a", text):
        return "replace each full-width colon by ': '"
    if re.search(f"(?m)^[^#\n]*[{_CURLY_QUOTES}]", text):
        return 'replace the curly quotes by straight ones (")'
    return "check the indentation, brackets and quotes"


def _refuse_json_comments(text: str, name: str) -> None:
    """YAML would take such a comment as a part of the next key, or of the value before it."""
    found = _STRING_OR_COMMENT.finditer(text) if _JSON_START.match(text) else ()
    if comment := next((match for match in found if match[1]), None):
        line = text.count("\n", 0, comment.start()) + 1
        raise InputError(Problem(f"JSON cannot have a {comment[1]} comment", "remove it", place=f"{name}:{line}"))


def parse_document(text: str, name: str, folder: Path = Path()) -> Document:
    """Parse YAML or JSON. Repeated keys come back in `problems`; `strict` raises on them."""
    text = re.sub(r"(?m)^```\w* *$", "", text)  # the fence of a block that was copied from Markdown
    spaced = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(8), text).replace("\t", " ")
    # The parser is slow, so what is plainly too large is refused before it starts.
    if len(re.findall(r",|[:-] ", text)) > MAX_NODES or re.search(rf"(?:[\[{{]\s*){{{MAX_DEPTH + 1}}}", text):
        raise InputError(Problem(_TOO_LARGE, "is this the right file?", place=name))
    _refuse_json_comments(text, name)
    builder = _Builder(name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            root = YAML(typ="safe", pure=True).compose(spaced)
    except (YAMLError, RecursionError, ValueError, OverflowError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        place = f"{name}:{mark.line + 1}" if mark else name
        cause = getattr(error, "problem", None) or str(error).split("\n")[0]
        raise InputError(Problem(f"not valid YAML or JSON ({cause})", _syntax_remedy(text), place=place)) from None
    data = None if root is None else builder.build(root, ())
    return Document(data, name, folder, builder.lines, tuple(builder.problems), frozenset(builder.blanks))


def read_document(path: str | Path) -> Document:
    """Read a YAML or JSON file, which must hold a mapping."""
    document = parse_document(read_text(path, MAX_DOCUMENT_BYTES), str(path), Path(path).parent)
    if not isinstance(document.data, dict):
        found = "nothing" if document.data is None else "no keys"
        raise InputError(Problem(f"holds {found}", "expected lines of the form 'key: value'", place=f"{path}:1"))
    return document


def strict(document: Document) -> Any:
    """The document's data. Raises its problems first, for readers that gather none of their own."""
    if document.problems:
        raise InputError(*document.problems)
    return document.data


def to_yaml(data: Mapping[str, Any]) -> str:
    """`data` as YAML in its own key order, with each list of plain values on one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.default_flow_style = False
    yaml.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    yaml.width = 4096
    yaml.representer.add_representer(
        list,
        lambda representer, items: representer.represent_sequence(
            f"{_TAG}seq", items, flow_style=not any(isinstance(item, dict) for item in items)
        ),
    )
    stream = io.StringIO()
    yaml.dump(json.loads(json.dumps(data)), stream)  # through JSON: tuples become lists, and no aliases
    return stream.getvalue()
