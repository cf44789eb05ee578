"""Shell words expanded without running anything.

What only a real run could know (`$1`, `$(...)`) travels inside the text as a marker that says where it came
from. A variable that the script never sets leaves a marker of its own kind, which counts as empty.
"""

import ast
import operator
import re
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase

MAX_VALUE_LENGTH = 2**18
MAX_EXPANDED = 2**22  # characters, over a whole script
MAX_ARITHMETIC = 2**63

Variables = dict[str, tuple[str, ...]]
"""Every variable is an array, as in bash; a plain one has one element. An entry of an associative array is a variable
of its own, called `NAME[KEY]`."""

_UNKNOWN, _UNSET, _END = "\ue000", "\ue001", "\ue002"
_MARKER = re.compile(f"[{_UNKNOWN}{_UNSET}]([0-9a-f]*){_END}")
_UNSET_MARKER = re.compile(f"{_UNSET}[0-9a-f]*{_END}")
_BREAK = "\ue003"  # between words
_QUOTED = "\ue004"  # keeps an empty quoted word
RESERVED = re.compile("[\ue000-\ue004]")
_NAME = r"[A-Za-z_]\w*"
_SIMPLE = re.compile(rf"\$({_NAME}|[\d@*#?$!])", re.ASCII)
_PARAMETER = re.compile(rf"(#?)({_NAME}|\d+|[@*])(?:\[([^\]]*)\])?(?:(:?)([-=+?])(.*))?", re.ASCII | re.DOTALL)
_HERE_SPECIAL = re.compile(r"\\[$`\\\n]|[$`]")
_CLOSERS = {"(": ")", "{": "}", "[": "]"}


def unknown(origin: str, kind: str = _UNKNOWN) -> str:
    """A marker that stands in a string for a value that cannot be known. `origin` says where it comes from."""
    text = " ".join(RESERVED.sub("", _MARKER.sub("...", origin)).split())
    return kind + (text if len(text) < 90 else text[:86] + " ...").encode().hex() + _END


def origins(text: str) -> list[str]:
    """Where each unknown part of the text came from."""
    return [bytes.fromhex(code).decode() for code in _MARKER.findall(text)]


def known_part(text: str) -> str:
    """The text without its markers of unknown values."""
    return _MARKER.sub("", text)


def without_unset(text: str) -> str:
    """The text without the markers of variables that were never set, which bash expands to nothing."""
    return _UNSET_MARKER.sub("", text)


def named(text: str, variable: str) -> str:
    """The text, with its markers saying which variable first took them."""

    def rename(marker: re.Match[str]) -> str:
        origin = origins(marker[0])[0]
        return unknown(f"{variable}={origin}", marker[0][0]) if origin[:1] in "$`<" else marker[0]

    return _MARKER.sub(rename, text)


def _closing(text: str, start: int) -> int:
    """The index just past the bracket that closes the one at `start`."""
    opener, depth = text[start], 0
    for index in range(start, len(text)):
        depth += (text[index] == opener) - (text[index] == _CLOSERS[opener])
        if not depth:
            return index + 1
    return len(text)


def _after(text: str, quote: str, start: int) -> int:
    return text.find(quote, start) + 1 or len(text)


def _divide(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda a, b: a - b * _divide(a, b),
    ast.Pow: lambda a, b: a**b if 0 <= b < 64 else MAX_ARITHMETIC,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def _calculate(node: ast.expr) -> int:
    match node:
        case ast.Constant(value=int(value)):
            result = value
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            result = -_calculate(operand)
        case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
            result = int(_OPERATORS[type(op)](_calculate(left), _calculate(right)))
        case ast.BoolOp(op, values):
            result = int((all if isinstance(op, ast.And) else any)(map(_calculate, values)))
        case _:
            raise ValueError("not arithmetic")
    if abs(result) >= MAX_ARITHMETIC:
        raise ValueError("too large")
    return result


class Expander:
    """Expands variables, quotes and arithmetic as bash does, leaving a marker for what cannot be known."""

    def __init__(self) -> None:
        self.variables: Variables = {}
        self._expanded = 0
        self.defaulted: list[str] = []
        """Each `NAME=default` that stood in for an argument or the environment."""
        self.tested_unset = False
        """Whether the latest test looked at a variable that the script never sets."""

    def words(self, text: str) -> list[str]:
        """The text expanded as on a command line: unquoted values are split, but never globbed."""
        fields = self._scan(text, split=True).split(_BREAK)
        return [field.replace(_QUOTED, "") for field in fields if field]

    def string(self, text: str) -> str:
        """The text expanded as on the right of an assignment, where nothing is split."""
        return self._scan(text, split=False).replace(_QUOTED, "").replace(_BREAK, " ")

    def here_document(self, text: str) -> str:
        """The text expanded as in a here-document, where quotes are plain characters."""
        pieces, index = [], 0
        while found := _HERE_SPECIAL.search(text, index):
            pieces.append(text[index : found.start()])
            if found[0].startswith("\\"):
                value, index = found[0][1:].strip(), found.end()
            else:
                index = self._dollar_end(text, found.start())
                value = self.string(text[found.start() : index])
            pieces.append(value)
        return "".join([*pieces, text[index:]])

    @staticmethod
    def _dollar_end(text: str, start: int) -> int:
        """Where the expansion at `start` ends."""
        if text[start] == "`":
            return _after(text, "`", start + 1)
        if simple := _SIMPLE.match(text, start):
            return simple.end()
        return _closing(text, start + 1) if text[start + 1 : start + 2] in _CLOSERS else start + 1

    def arithmetic(self, text: str) -> str:
        """The value of the inside of `$(( ))`, or a marker if it cannot be known."""
        expanded = self.string(text)
        if not origins(expanded):
            expanded = re.sub(_NAME, lambda name: f"({self._parameter(name[0])})", expanded, flags=re.ASCII)
        if marker := _MARKER.search(expanded):
            return _UNKNOWN + marker[0][1:]
        source = " ".join(expanded.split())
        if len(source) < 1000 and re.fullmatch(r"[\d ()*/%+<>=!&|-]+", source, re.ASCII):
            try:
                tree = ast.parse(source.replace("&&", " and ").replace("||", " or "), mode="eval")
                return str(_calculate(tree.body))
            except (SyntaxError, ValueError, KeyError, ZeroDivisionError, MemoryError):
                pass
        return unknown(f"$(({text}))")

    def test(self, text: str) -> bool | str:
        """The inside of `[ ]` or `[[ ]]`: its result, or a marker where that cannot be known."""
        words = self.words(text)
        result, self.tested_unset = _test(words), any(map(_UNSET_MARKER.search, words))
        return unknown(f"the test [{text}]") if result is None else result

    def _scan(self, text: str, split: bool) -> str:
        pieces, length = [], 0
        for piece in self._pieces(text, split):
            pieces.append(piece)
            if (length := length + len(piece)) > MAX_VALUE_LENGTH:
                raise OverflowError(f"a value grows past the limit of {MAX_VALUE_LENGTH:,} characters")
        self._expanded += max(length, len(text))
        if self._expanded > MAX_EXPANDED:
            raise OverflowError(f"the script expands past the limit of {MAX_EXPANDED:,} characters")
        return "".join(pieces)

    def _pieces(self, text: str, split: bool) -> Iterator[str]:
        index, quoted = 0, False
        while index < len(text):
            char, end = text[index], index + 1
            if char == "\\":
                escaped, end = text[end : end + 1], end + 1
                kept = quoted and escaped not in '$`"\\'
                backslash = "\\" if kept else ""
                yield "" if escaped == "\n" else backslash + escaped
            elif char == '"':
                quoted = not quoted
                yield _QUOTED
            elif char == "'" and not quoted:
                end = _after(text, "'", end)
                yield _QUOTED + text[index + 1 : end].removesuffix("'")
            elif char in "$`":
                value, end = self._dollar(text, index)
                yield re.sub(r"\s+", _BREAK, value) if split and not quoted else value
            elif char == "#" and split and not quoted and (index == 0 or text[index - 1].isspace()):
                end = _after(text, "\n", end)
            else:
                yield _BREAK if char.isspace() and split and not quoted else char
            index = end

    def _dollar(self, text: str, start: int) -> tuple[str, int]:
        """The value of the expansion at `start`, and where it ends."""
        end = self._dollar_end(text, start)
        if text[start] == "`":
            return unknown(text[start:end]), end
        if text[start + 1 : start + 2] not in _CLOSERS:
            return self._parameter(text[start + 1 : end]) if end > start + 1 else "$", end
        inside = text[start + 2 : end - 1]
        if text[start + 1] == "{":
            return self._parameter(inside), end
        if text[start + 1] == "[" or (inside.startswith("(") and _closing(inside, 0) == len(inside)):
            return self.arithmetic(inside if text[start + 1] == "[" else inside[1:-1]), end
        return unknown(text[start:end]), end

    def _lookup(self, name: str, subscript: str | None) -> tuple[str, ...] | None:
        if subscript and (keyed := self.variables.get(f"{name}[{self.string(subscript)}]")):
            return keyed
        values = self.variables.get(name)
        if values is None or name in "@*" or subscript in ("@", "*"):
            return values
        index = self.arithmetic(subscript) if subscript else "0"
        return values[int(index) :][:1] if index.isdigit() else (unknown(f"${name}[{subscript}]"),)

    def _parameter(self, text: str) -> str:
        """The inside of `${...}`."""
        found = _PARAMETER.fullmatch(text)
        if not found:
            return unknown(f"${text}" if len(text) == 1 else f"${{{text}}}")
        length, name, subscript, colon, action, default = found.groups()
        values = self._lookup(name, subscript)
        absent = unknown(f"${name}", _UNKNOWN if name.isdigit() or name in "@*" else _UNSET)
        value = absent if values is None else (" " if "*" in (name, subscript) else _BREAK).join(values)
        if length:
            return unknown(f"${{{text}}}") if origins(value) or not subscript else str(len(values or ()))
        missing = values is None or (bool(colon) and not without_unset(value))
        if action == "+":
            return "" if missing else self._scan(default, split=False)
        if not (missing and action in ("-", "=")):
            return value
        value = self._scan(default, split=False)
        self.defaulted.append(f"{name}={known_part(value).replace(_QUOTED, '')}")
        if action == "=":
            self.variables[name] = (value.replace(_QUOTED, ""),)
        return value


_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def _test(words: list[str]) -> bool | None:
    for joints, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if cut := next((i for i, word in enumerate(words) if word in joints), 0):
            sides = _test(words[:cut]), _test(words[cut + 1 :])
            return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case ["!", *rest]:
            return None if (inner := _test(rest)) is None else not inner
        case [] | ["-z" | "-n"] | ["=" | "==" | "!=", _]:  # an empty value has left no word
            return _test([*words, ""] if len(words) < 2 else ["", *words])
        case ["-z" | "-n", value] | [value]:
            if origins(without_unset(value)) and not known_part(value):
                return None
            return bool(known_part(value)) != (words[0] == "-z")
        case [left, "=" | "==" | "!=" as sign, right] if not origins(left + right):
            return matches(left, right) != (sign == "!=")
        case [left, sign, right] if sign in _COMPARISONS and re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}"):
            return bool(_COMPARISONS[sign](int(left), int(right)))
    return None


def matches(value: str, pattern: str) -> bool:
    """Whether a value matches a shell pattern, as in `case`."""
    return value == pattern or fnmatchcase(value, pattern)
