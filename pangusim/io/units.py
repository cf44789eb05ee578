"""Numbers as people write them: `4k`, `15T`, `1.5e13`, `400 Gb/s`, `64 GiB`, `60d`.

Each parser raises an InputError, which is a ValueError, with the cause and an example. The caller adds the key.
"""

import math
import numbers
import re
from collections.abc import Mapping

from pangusim.errors import InputError, Problem

GIB = 2**30
_NUMBER = re.compile(r"([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*(.*)", re.ASCII | re.DOTALL)
_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:[,_ \u202f]\d{3})+(?!\d)")
_DECIMAL = {"": 1.0, "k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12, "p": 1e15}
_PREFIXES = _DECIMAL | {"ki": 2.0**10, "mi": 2.0**20, "gi": 2.0**30, "ti": 2.0**40}
_SECONDS = {"ns": 1e-9, "us": 1e-6, "\u00b5s": 1e-6, "\u03bcs": 1e-6, "ms": 1e-3} | {
    name: scale
    for names, scale in [
        ("s sec second seconds", 1.0),
        ("min minute minutes", 60.0),
        ("h hr hour hours", 3600.0),
        ("d day days", 86400.0),
        ("w week weeks", 604800.0),
    ]
    for name in names.split()
}


def _split(value: object, example: str) -> tuple[float, str]:
    text = str(value).strip() if isinstance(value, str | numbers.Real) else ""
    match = _NUMBER.fullmatch(_THOUSANDS.sub(lambda m: re.sub(r"\D", "", m[0]), text))
    if not match or not math.isfinite(float(match[1]) * 1e15):
        raise InputError(Problem(f"{str(value)[:40]!r} is not a number", f"write it like {example}"))
    return float(match[1]), match[2].strip()


def _unit_error(value: object, unit: str, example: str) -> InputError:
    cause = f"has the unknown unit {unit[:20]!r}" if unit else "needs a unit"
    return InputError(Problem(f"{str(value)[:40]!r} {cause}", f"write it like {example}"))


def _scaled(value: object, units: Mapping[str, float], example: str) -> float:
    number, unit = _split(value, example)
    if unit.lower() not in units:
        raise _unit_error(value, unit, example)
    return number * units[unit.lower()]


def has_thousands_mark(text: str) -> bool:
    """Whether digits such as 6,144 or 1,024 are one size, and not a list such as 256,512 or 32,256.

    They are if a later group starts with 0, or if they are a multiple of 256 and not a list of powers of two.
    """
    _, *groups = parts = re.findall(r"\d+", text)
    is_round = int("".join(parts)) % 256 == 0 and any(int(group).bit_count() != 1 for group in groups)
    return is_round or any(group.startswith("0") for group in groups)


def may_be_list(value: object) -> bool:
    """Whether `value` is text such as 256,512, which `parse_size` would read as one number."""
    return isinstance(value, str) and bool(_THOUSANDS.fullmatch(value[:40])) and not has_thousands_mark(value[:40])


def parse_number(value: object) -> float:
    """A plain number, a percentage or a ratio: `1.5`, `70%`, `2x`, `3:1`."""
    return _scaled(value, {"": 1.0, "%": 0.01, "x": 1.0, ":1": 1.0}, "1.5")


def parse_size(value: object) -> int:
    """A whole dimension, length or device count. Here `4k` is 4096, as in the field's usage."""
    size = _scaled(value, {"": 1, "k": 2**10, "m": 2**20}, "4096 or 4k")
    if size != int(size):
        raise InputError(Problem(f"{value} is not a whole number", f"use {math.ceil(size)}"))
    return int(size)


def parse_amount(value: object) -> float:
    """Tokens or parameters, in decimal: `15T`, `700B`, `1.5e13`."""
    return _scaled(value, _DECIMAL | {"b": 1e9}, "15T, 700B or 1.5e13")


def _data_bytes(value: object, per: str, example: str) -> float:
    number, unit = _split(value, example)
    match = re.fullmatch(rf"((?i:[kmgt]i?)?)(B|b|(?i:bytes?|bits?)){per}", unit.replace(" ", ""))
    if not match:
        raise _unit_error(value, unit, example)
    prefix, base = match[1], match[2]
    if base == "b" and per and prefix.islower() and not unit.endswith("ps"):
        raise InputError(Problem(f"{value!r} could mean bits or bytes", "write Gb/s for bits or GB/s for bytes"))
    in_bits = base.lower().startswith("bit") or (base == "b" and bool(per))
    return number * _PREFIXES[prefix.lower()] / (8 if in_bits else 1)


def parse_bytes(value: object) -> float:
    """Bytes, from a size with its unit. `GiB` is binary and `GB` is decimal."""
    return _data_bytes(value, "", "64 GiB or 200 MB")


def parse_bandwidth(value: object) -> float:
    """Bytes a second. `Gb/s` is bits and `GB/s` is bytes."""
    return _data_bytes(value, "(?i:/s|ps)", "400 Gb/s or 50 GB/s")


def parse_flops(value: object) -> float:
    """FLOPs a second, from a rate with its unit, such as `353.9 TFLOP/s`."""
    units = {p + name: scale for p, scale in _DECIMAL.items() for name in ("flop/s", "flops", "flops/s")}
    return _scaled(value, units, "353.9 TFLOP/s")


def parse_seconds(value: object) -> float:
    """Seconds, from a time with its unit, such as `10 us` or `60d`."""
    return _scaled(value, _SECONDS, "10 us, 5 min or 60d")


def parse_watts(value: object) -> float:
    """Watts, from a power in `W` or `kW`."""
    return _scaled(value, {"w": 1.0, "kw": 1e3}, "700 W")


def format_amount(value: float) -> str:
    """The inverse of `parse_amount`, to about four figures."""
    for suffix, scale in (("T", 1e12), ("B", 1e9), ("M", 1e6), ("K", 1e3)):
        if abs(value) >= scale:
            return f"{value / scale:.4g}{suffix}"
    return f"{value:.4g}"
