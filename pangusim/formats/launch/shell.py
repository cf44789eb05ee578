"""The commands that a bash script would run, found by following its syntax tree. Nothing is run."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from pangusim.errors import InputError, Problem
from pangusim.formats.launch.flags import Flags
from pangusim.formats.launch.launchers import sbatch_options, slurm_variables
from pangusim.formats.launch.named_models import beside
from pangusim.formats.launch.shell_words import (
    MAX_VALUE_LENGTH,
    RESERVED,
    Expander,
    Variables,
    known_part,
    matches,
    named,
    origins,
    unknown,
)
from pangusim.io.files import read_text

MAX_SCRIPT_LENGTH = 2**18
MAX_STATEMENTS = 20_000
MAX_REPAIRS = 10

Status = bool | str
"""Whether a statement succeeds, or a marker where that cannot be known."""

_ASSIGNMENT = re.compile(r"(\w+)(\[[^\]]*\])?(\+?)=(.*)", re.DOTALL)
_COUNTER = re.compile(r"\s*([A-Za-z_]\w*)\s*(?:([-+*/%]?)=(?!=)(.*)|(\+|-)[-+]\s*)", re.DOTALL)
_SILENT = ("echo", "printf", ":", "true", "set", "cd", "mkdir")
_RUNS_ITS_INPUT = re.compile(r"\b(sbatch|bash|sh|ssh|srun)\b")
_READ_INTO = re.compile(r"""\bread\b.*-r?d\s*(?:''|"")\s+(?:-r\s+)?(\w+)\s*<<""")
_CAT = re.compile(r'"?\$\(\s*cat\s*(<<[^\n]*)\n(.*)\n\s*\w+\s*\)"?', re.DOTALL)
_KEYED = re.compile(r"\[(\w+)\]=(.*)", re.DOTALL)
_FLAG_START = re.compile(r"(?:^|\s+)(?=--[A-Za-z])")


class Command(NamedTuple):
    """A command that the script would run, with its words after expansion."""

    line: int
    words: list[str]
    variables: Mapping[str, str]
    """The script's variables at that point, with those that are set for this command alone."""


class _Exit(Exception):
    """The script ends here."""


class _Return(Exception):
    """The function ends here."""


def _text(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def _first_error(node: Node) -> Node:
    while inner := next((child for child in node.children if child.has_error), None):
        node = inner
    return node


def _parse(text: str, name: str) -> Node:
    """A line that does not parse and holds no flag, such as `DATA=<your path>`, is taken as unknown."""
    parser, lines = Parser(Language(tree_sitter_bash.language())), text.split("\n")
    for _ in range(MAX_REPAIRS):
        root = parser.parse("\n".join(lines).encode() + b"\n").root_node
        if not root.has_error:
            return root
        row = min(_first_error(root).start_point[0], len(lines) - 1)
        found = re.fullmatch(r"(\s*(?:export\s+)?\w+=)(.+)", lines[row])
        if not found or "--" in found[2] or origins(found[2]) or found[2].count('"') % 2:
            break
        lines[row] = found[1] + unknown(found[2])
    remedy = "check the quotes and brackets, and quote values that hold | ( or )"
    raise InputError(Problem("not valid bash from here on", remedy, place=f"{name}:{row + 1}"))


def merge_words(options: Sequence[Sequence[str]], doubt: str) -> tuple[str, ...]:
    """One value for several that may each be the real one. Flags that all agree on stay certain."""
    if all(option == options[0] for option in options):
        return tuple(options[0])
    groups = [
        [" ".join(group.split()) for group in _FLAG_START.split(" ".join(option)) if group.strip()]
        for option in options
    ]
    if not any(group.startswith("--") for option in groups for group in option):
        return (doubt,)
    shared = set.intersection(*map(set, groups))
    every = dict.fromkeys(group for option in groups for group in option)
    merged = " ".join(g if g in shared else re.sub(r"^[^\s=]+", rf"\g<0>{doubt}", g) for g in every)
    return tuple(merged.split()) if max(map(len, options)) > 1 else (merged,)


class Script(Expander):
    """A bash script, interpreted without running anything. `commands` lists what it would run."""

    def __init__(self, text: str, name: str) -> None:
        super().__init__()
        self.name = name
        self.job_options = sbatch_options(text)
        """The options of the Slurm job that the commands run in."""
        self.variables = slurm_variables(self.job_options)
        self.commands: list[Command] = []
        self._functions: dict[str, Node] = {}
        self._statements = 0
        self._line = 1
        if len(text) > MAX_SCRIPT_LENGTH:
            message = f"over the limit of {MAX_SCRIPT_LENGTH:,} characters for a script"
            raise InputError(Problem(message, "keep only the part that starts the training", place=name))
        try:
            self._run(_parse(RESERVED.sub("", text), name))
        except (_Exit, _Return):
            pass
        except (OverflowError, RecursionError) as error:
            cause = error if isinstance(error, OverflowError) else "calls or brackets nest too deeply"
            raise InputError(Problem(str(cause), "simplify the script", place=f"{name}:{self._line}")) from None

    def _run(self, node: Node) -> Status:
        self._statements += 1
        if self._statements > MAX_STATEMENTS:
            raise OverflowError(f"over the limit of {MAX_STATEMENTS:,} statements")
        text = _text(node)
        self._line = node.start_point[0] + 1
        match node.type:
            case "variable_assignment":
                self._assign(text)
            case "command":
                return self._command(node)
            case "test_command" | "compound_statement" if text.startswith("(("):
                return self._count(text[2:-2])
            case "test_command":
                return self.test(text[2:-2] if text.startswith("[[") else text[1:-1])
            case "negated_command":
                status = self._all(node.named_children)
                return status if isinstance(status, str) else not status
            case "list":
                return self._list(node)
            case "if_statement":
                self._if(node.children)
            case "case_statement":
                value, *items = (child for child in node.named_children if child.type != "comment")
                self._case(_text(value), items)
            case "for_statement" | "while_statement" | "c_style_for_statement":
                self._loop(node)
            case "function_definition":
                self._functions[_text(node.named_children[0])] = node.child_by_field_name("body") or node
            case "unset_command":
                for name in text.split()[1:]:
                    self.variables.pop(name, None)
            case "subshell":
                before = dict(self.variables)
                self._survives(partial(self._all, node.named_children))
                self.variables = before
            case "redirected_statement" if any(child.type == "heredoc_redirect" for child in node.children):
                self._here_document(text)
            case "pipeline":
                self._all(node.named_children)
                return unknown(f"whether {text} succeeds")
            case _:
                return self._all(node.named_children)
        return True

    def _all(self, nodes: Iterable[Node]) -> Status:
        status: Status = True
        for node in nodes:
            if node.is_named and node.type != "comment" and not node.type.endswith("_redirect"):
                status = self._run(node)
        return status

    def _assign(self, text: str) -> None:
        if not (found := _ASSIGNMENT.fullmatch(text)):
            return
        name, subscript, append, source = found.groups()
        old = self.variables.get(name, ()) if append else ()
        if subscript and re.fullmatch(r"[A-Za-z_]\w*", key := self.string(subscript[1:-1])) and not append:
            self.variables[f"{name}[{key}]"] = (self.string(source),)
        if subscript:
            values = (*self.variables.get(name, ()), unknown(text))
        elif source.startswith("("):
            values = (*old, *self.words(source[1:-1]))
            self.variables |= {f"{name}[{item[1]}]": (item[2],) for item in map(_KEYED.fullmatch, values) if item}
        else:
            cat = _CAT.fullmatch(source)
            values = ("".join(old[:1]) + (self._here_text(*cat.groups()) if cat else self.string(source)), *old[1:])
        if sum(map(len, values)) + len(values) > MAX_VALUE_LENGTH:
            raise OverflowError(f"{name} grows past the limit of {MAX_VALUE_LENGTH:,} characters")
        self.variables[name] = tuple(value if "--" in value else named(value, name) for value in values)

    def _count(self, text: str) -> Status:
        """`(( ))` and `let`."""
        if found := _COUNTER.fullmatch(text):
            name, sign = found[1], found[2] or found[4]
            step = found[3] or "1"
            self.variables[name] = (self.arithmetic(f"{name}{sign}({step})" if sign else step),)
            return True
        value = self.arithmetic(text)
        return value if origins(value) else value != "0"

    def _command(self, node: Node) -> Status:
        start = node.child_by_field_name("name") or node
        words = self.words((node.text or b"")[start.start_byte - node.start_byte :].decode(errors="replace"))
        name, line = words[0] if words else ":", self._line
        if name in ("exit", "return"):
            raise _Exit if name == "exit" else _Return
        if name in _SILENT or name == "false":
            return name != "false"
        if name == "test":
            return self.test(_text(node).partition("test")[2])
        if name in self._functions:
            self._call(self._functions[name], words[1:])
        elif name == "let":
            self._count(" ".join(words[1:]))
        elif name == "read":
            self.variables |= {word: (unknown(f"read {word}"),) for word in words[1:]}
        elif name in ("source", ".") and words[1:]:
            self._source(words[1], line)
        elif name == "eval":
            self._nested(" ".join(words[1:]), line)
        elif name == "sbatch" and (job := Flags.parse(words).flags.get("wrap")):
            self._submit(" ".join(job.values[:1]), words, line)
        elif inner := next((b for a, b in pairwise(words) if a in ("-c", "-lc") and "--" in b), ""):
            self._nested(inner, line, words[: words.index(inner)])
        else:
            before = dict(self.variables)
            self._all(child for child in node.children if child.type == "variable_assignment")
            self._record(line, words)
            self.variables = before
        return unknown(f"whether {known_part(name)} succeeds")

    def _record(self, line: int, words: list[str]) -> None:
        self.commands.append(Command(line, words, {name: "".join(value[:1]) for name, value in self.variables.items()}))

    def _source(self, word: str, line: int) -> None:
        """Follow a sourced file that lies in the script's folder or below it. Others only set up the environment."""
        name = known_part(word).lstrip("/") if origins(word) else word  # such as $(dirname $0)/sizes.sh
        path = beside(self.name, name)
        if path and path.resolve().is_relative_to(Path(self.name).parent.resolve()):
            first = len(self.commands)
            with suppress(_Return):
                self._run(_parse(RESERVED.sub("", read_text(path, MAX_SCRIPT_LENGTH * 4)), str(path)))
            self.commands[first:] = [found._replace(line=line) for found in self.commands[first:]]

    def _here_text(self, head: str, body: str) -> str:
        """A here-document's text. It is expanded unless its first line, `head`, quotes the delimiter."""
        return body if re.search(r"""<<-?\s*['"\\]""", head) else self.here_document(body)

    def _here_document(self, statement: str) -> None:
        """A command with a here-document, which counts if it is read into a variable or is a script."""
        head, _, rest = statement.replace("\\\n", "").partition("\n")
        body, line = rest.rpartition("\n")[0], self._line
        if variable := _READ_INTO.search(head):
            self.variables[variable[1]] = (self._here_text(head, body).strip(),)
        elif _RUNS_ITS_INPUT.search(head) or body.lstrip().startswith(("#!", "#SBATCH")):
            self._submit(self._here_text(head, body), self.words(head.partition("<<")[0]), line)

    def _submit(self, script: str, command: Sequence[str], line: int) -> None:
        """Follow a script that `command` is given. It runs in a shell of its own, and may be a Slurm job."""
        before = dict(self.variables)
        self.job_options += [*sbatch_options(script), *(command[1:] if "sbatch" in command else ())]
        self.variables |= slurm_variables(self.job_options)
        self._survives(partial(self._nested, script, line))
        self.variables = before

    def _nested(self, text: str, line: int, launcher: Sequence[str] = ()) -> None:
        """A command held in a string. One that does not parse is still read as words."""
        first = len(self.commands)
        try:
            self._run(_parse(text.replace("\n", " ") if "\n--" in re.sub(r"[ \t]", "", text) else text, ""))
        except InputError:
            self._record(line, self.words(text))
        self.commands[first:] = [
            Command(line, [*launcher, *found.words], found.variables) for found in self.commands[first:]
        ]

    def _call(self, body: Node, arguments: list[str]) -> None:
        outer = {key: self.variables.pop(key) for key in list(self.variables) if key.isdigit() or key == "@"}
        self.variables |= {str(n): (word,) for n, word in enumerate(arguments, 1)} | {"@": tuple(arguments)}
        try:
            self._run(body)
        except _Return:
            pass
        finally:
            kept = {key: value for key, value in self.variables.items() if not (key.isdigit() or key == "@")}
            self.variables = kept | outer

    def _survives(self, branch: Callable[[], object]) -> bool:
        try:
            branch()
        except _Exit:
            return False
        except _Return:
            pass
        return True

    def _branch(self, status: Status, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        """Where the status is not known both ways are followed, and what differs becomes unknown."""
        may_be_guard, self.tested_unset = self.tested_unset, False
        if isinstance(status, bool):
            taken, other = (then, otherwise) if status else (otherwise, then)
            if may_be_guard:
                self._past_guard(taken, other)
            else:
                taken()
            return
        before, ends = self.variables, list[Variables]()
        for branch in (then, otherwise):
            self.variables = dict(before)
            if self._survives(branch):
                ends.append(self.variables)
        if not ends:
            raise _Exit
        cause = origins(status)[0]
        self.variables = ends[0] | {
            name: merge_words([end.get(name, ()) for end in ends], unknown(f"{name}, which follows {cause}"))
            for name in ends[0] | ends[-1]
            if ends[0].get(name) != ends[-1].get(name)
        }

    def _past_guard(self, if_unset: Callable[[], object], if_set: Callable[[], object]) -> None:
        """A script that exits at once without some variable is run with that variable set."""
        before, first = dict(self.variables), len(self.commands)
        try:
            if_unset()
        except _Exit:
            if any(word.startswith("--") for command in self.commands[first:] for word in command.words):
                raise
            self.variables = before
            if_set()

    def _list(self, node: Node) -> Status:
        left, *_, right = node.named_children
        first, second = self._run(left), list[Status]()
        ways = (lambda: second.append(self._run(right)), lambda: None)
        both = any(child.type == "&&" for child in node.children)
        self._branch(first, *(ways if both else ways[::-1]))
        return second[0] if second and (isinstance(first, bool) or second[0] is (not both)) else first

    def _if(self, parts: list[Node]) -> None:
        """The children of an `if` or an `elif`, with the clauses that follow it."""
        kinds = [part.type for part in parts]
        then = kinds.index("then") if kinds[:1] != ["else"] and "then" in kinds else 0
        end = next((i for i, kind in enumerate(kinds) if kind.endswith("_clause")), len(parts))
        rest = [*parts[end].children, *parts[end + 1 :]] if end < len(parts) else []
        status = self._all(parts[:then])
        self._branch(status, partial(self._all, parts[then:end]), lambda: self._if(rest) if rest else None)

    def _case(self, subject: str, items: list[Node]) -> None:
        if not items:
            return
        value, patterns = self.string(subject), items[0].children_by_field_name("value")
        texts = [self.string(_text(pattern)) for pattern in patterns]
        status: Status = any(matches(value, text) for text in texts)
        if "*" not in texts and origins(value + "".join(texts)):
            status = unknown(f"case {subject}")
        body = [child for child in items[0].named_children if child not in patterns]
        self._branch(status, partial(self._all, body), partial(self._case, subject, items[1:]))

    def _loop(self, node: Node) -> None:
        """A loop over known words is followed through. Any other may or may not run."""
        body = partial(self._all, node.children_by_field_name("body"))
        variable = node.child_by_field_name("variable")
        values = self.words(" ".join(_text(value) for value in node.children_by_field_name("value")))
        doubt = unknown(f"the loop on line {self._line}")
        if variable and values and not origins("".join(values)) and "{" not in "".join(values):
            for value in values:
                self.variables[_text(variable)] = (value,)
                body()
            return
        if variable:
            self.variables[_text(variable)] = (doubt,)
        self._branch(doubt, body, lambda: None)
