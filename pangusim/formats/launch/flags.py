"""The flags of a Megatron or MindSpeed command, and which of them have been read."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from pangusim.formats.launch.draft import Unknown
from pangusim.formats.launch.shell_words import known_part, origins, without_unset
from pangusim.io.units import parse_number
from pangusim.spec.fields import MAX_DIMENSION

ALIASES = {
    "multi-head-latent-attention": "multi-latent-attention",
    "qk-nope-head-dim": "qk-head-dim",
    "qk-rope-head-dim": "qk-pos-emb-head-dim",
    "moe-intermediate-size": "moe-ffn-hidden-size",
    "shared-expert-gate": "moe-shared-expert-gate",
    "num-nextn-predict-layers": "mtp-num-layers",
    "encoder-num-layers": "num-layers",
    "n-group": "moe-router-num-groups",
    "topk-group": "moe-router-group-topk",
    "index-n-heads": "dsa-indexer-n-heads",
    "index-head-dim": "dsa-indexer-head-dim",
    "index-topk": "dsa-indexer-topk",
    "use-mc2": "use-ascend-mc2",
    "use-custom-fsdp": "use-megatron-fsdp",
    "virtual-pipeline-model-parallel-size": "num-virtual-stages-per-pipeline-rank",
    "hybrid-override-pattern": "hybrid-layer-pattern",
    "index-topk-freq": "dsa-indexer-topk-freq",
    "index-skip-topk-offset": "dsa-indexer-skip-topk-offset",
    "mamba-d-conv": "linear-conv-kernel-dim",
    "enable-mhc-connections": "enable-mhc",
    "mhc-num-residual-streams": "hc-mult",
    "cuda-graph-scope": "cuda-graph-modules",
    "fix-router": "moe-router-force-load-balancing",
}
"""MindSpeed's and older spellings, with the one that is read."""

_NEGATED = {
    "add-bias-linear": "disable-bias-linear",
    "overlap-p2p-comm": "no-overlap-p2p-communication",
    "gradient-accumulation-fusion": "no-gradient-accumulation-fusion",
}
"""Settings that are on by default, each with the switch that turns it off."""


class Flag(NamedTuple):
    """One flag of a command, with its values and the line that passes it (0 if that is not known)."""

    values: tuple[str, ...]
    doubt: str = ""
    """Why it is not known whether the flag is passed."""
    line: int = 0


def canonical(flag: str) -> str:
    """A flag's name without its leading dashes, in the one spelling that the readers use."""
    name = known_part(flag).removeprefix("--").replace("_", "-").lower()
    return ALIASES.get(name, name)


def flag_of(value: object, line: int = 0) -> Flag:
    """The flag that a YAML value stands for."""
    return Flag(tuple(map(str, value)) if isinstance(value, list) else (str(value),), line=line)


class Flags:
    """A command's flags, by canonical name. It remembers which ones were asked for.

    A switch may have a value, as in YAML and ms-swift: `true` passes it, and `false` does not. Each method that reads
    a flag raises `Unknown` if the file does not determine its value. Messages put `prefix` before a name.
    """

    def __init__(self, flags: Mapping[str, Flag], file: str = "", prefix: str = "--") -> None:
        self.flags: dict[str, Flag] = {}
        self._off: set[str] = set()
        self._file = file
        self._prefix = prefix
        self._read: set[str] = set()
        for name, flag in flags.items():
            self._add(name, flag)

    def _add(self, name: str, flag: Flag) -> None:
        value = "".join(flag.values[:1]).strip("'\"").lower()
        if value != "false":
            self.flags[name] = flag._replace(values=()) if value == "true" else flag
            return
        self._off.add(name)
        if name in _NEGATED:
            self.flags[_NEGATED[name]] = flag._replace(values=())

    def set_defaults(self, defaults: Mapping[str, object]) -> None:
        """Pass each of these flags, unless it is already passed or switched off."""
        self.fill_from(Flags({canonical(name): flag_of(value) for name, value in defaults.items()}))

    def require_known_values(self) -> None:
        """Where switches have values, a flag whose value is not known may be off. Reading it then raises."""
        for name, flag in self.flags.items():
            if not flag.doubt and (sources := origins("".join(flag.values[:1]))):
                self.flags[name] = flag._replace(doubt=f"{sources[0]}, which cannot be known from the file")

    def fill_from(self, other: "Flags") -> None:
        """Take over the flags of a file that this command reads, where the command does not set them itself."""
        own = self._off | self.flags.keys()
        self.flags |= {name: flag._replace(line=0) for name, flag in other.flags.items() if name not in own}
        self._off |= other._off - own

    @classmethod
    def parse(cls, words: Iterable[str], file: str = "", lines: Mapping[str, int] | None = None) -> "Flags":
        """Split a command's words as argparse would: a flag takes the words up to the next, and a repeat wins."""
        flags: dict[str, Flag] = {}
        name = ""
        for word in words:
            if found := re.fullmatch(r"(--[A-Za-z][^=\s]*)([=\s]?)(.*)", without_unset(word), re.DOTALL):
                flag, equals = found[1], found[2]
                value = word.partition("=")[2] if equals == "=" else found[3]
                name, doubt = canonical(flag), ", ".join(origins(flag))
                flags[name] = Flag((value,) if equals else (), doubt, (lines or {}).get(name, 0))
            elif name and word.strip("\\ "):
                flags[name] = flags[name]._replace(values=(*flags[name].values, word))
        return cls(flags, file)

    def fault(self, name: str, cause: str) -> Unknown:
        """The error to raise for a flag that cannot be used, placed at its line. `cause` follows its name."""
        line = self.flags[name].line if name in self.flags else 0
        return Unknown(f"{self._prefix}{name} {cause}", f"{self._file}:{line}" if line else "")

    def on(self, *names: str) -> bool:
        """Whether any of these flags is passed."""
        self._read.update(names)
        passed = [name for name in names if name in self.flags]
        if passed and all(self.flags[name].doubt for name in passed):
            raise self.fault(passed[0], f"depends on {self.flags[passed[0]].doubt}")
        return bool(passed)

    def is_off(self, name: str) -> bool:
        """Whether the switch is set to false."""
        return name in self._off

    def unchecked(self, *names: str) -> dict[str, str]:
        """Those of these flags that may be passed, each with the known part of its values. It never raises."""
        self._read.update(names)
        return {name: known_part(" ".join(self.flags[name].values)).strip() for name in names if name in self.flags}

    def spelt(self, name: str) -> str:
        """A flag that is passed, with the start of its values, for a message."""
        return f"--{name} {self.unchecked(name)[name][:40]}".strip()

    def text(self, name: str, default: str = "", *, whole: bool = False) -> str:
        """The first value or, if `whole`, all of them, without the quotes that survived the shell."""
        if not self.on(name):
            return default
        values = self.flags[name].values
        more = [word for word in values[1:] if without_unset(word) and origins(word) != ["$@"]]
        value = " ".join([*values[:1], *(more if whole else ())])
        if sources := origins(value):
            raise self.fault(name, f"depends on {sources[0]}, which cannot be known without running the script")
        if not (plain := re.sub(r"""['"\\]""", "", value).strip()):
            raise self.fault(name, "has no value")
        return plain

    def choice(self, name: str, meanings: Mapping[str, str], default: str) -> str:
        """What the flag's value means, by `meanings`. `default` is the value when the flag is not passed."""
        value = (self.words(name) or [default])[0].lower()
        if value not in meanings:
            raise self.fault(name, f"{value[:40]} is not modelled (known: {', '.join(meanings)})")
        return meanings[value]

    def words(self, name: str) -> list[str]:
        """The flag's values as a list, whether they are written `a b`, `a,b` or `['a', 'b']`."""
        return re.findall(r"[^\s,\[\](){}]+", self.text(name, whole=True))

    def integers(self, name: str) -> list[int]:
        """The flag's values as whole numbers. Empty if it is not passed."""
        return [self._integer(name, word, 0) for word in self.words(name)]

    def count(self, name: str, least: int = 0) -> int | None:
        """The flag's value as a whole number of at least `least`, or None if it is not passed."""
        return self._integer(name, self.text(name), least) if self.on(name) else None

    def size(self, name: str, default: int | None = None) -> int:
        """The flag's value as a positive whole number. Without a `default`, the flag is required."""
        value = self.count(name, 1) or default
        if value is None:
            raise self.fault(name, "is not in the file")
        return value

    def number(self, name: str) -> float | None:
        """The flag's value as a real number, or None if it is not passed."""
        try:
            return parse_number(self.text(name)) if self.on(name) else None
        except ValueError:
            raise self.fault(name, f"is {self.text(name)[:40]!r}, not a number") from None

    def _integer(self, name: str, text: str, least: int) -> int:
        if not re.fullmatch(r"[-+]?\d{1,9}", text, re.ASCII) or not least <= int(text) <= MAX_DIMENSION:
            raise self.fault(name, f"is {text[:40]!r}, not a whole number from {least} to {MAX_DIMENSION:,}")
        return int(text)

    def unread(self) -> list[str]:
        """The flags that were never looked at."""
        return [name for name in self.flags if name not in self._read]
