"""Measured expert loads, from NumPy, JSON and CSV files."""

import lzma
import math
import re
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import ArrayLike

from pangusim.arrays import Floats, Indices
from pangusim.errors import InputError, Problem
from pangusim.experts.load_columns import MAX_STEP
from pangusim.experts.load_tables import MAX_VALUES, table_counts
from pangusim.io.files import open_input, read_text
from pangusim.io.json_text import parse_json
from pangusim.io.tables import MAX_TABLE_BYTES, parse_table
from pangusim.spec.model import MAX_EXPERTS, MAX_LAYERS

MAX_FILE_BYTES = 8 * MAX_VALUES + 2**20
REPLAYED_VALUES = 2**22
_COUNT_KEYS = ("logical_count", "counts", "loads")
_STEP_KEYS = ("steps", "step", "iteration", "iterations")
_PLACEMENT_KEYS = ("physical_to_logical_map", "logical_to_all_physical_map", "layer_list", "placement", "expert_map")
_PIECE_VALUES = 2**20
_SHAPES = "give [layers, experts] or [steps, layers, experts]"
_DAMAGE = (
    *(ValueError, TypeError, EOFError, OSError, RuntimeError, OverflowError, SyntaxError),
    *(zipfile.BadZipFile, zlib.error, lzma.LZMAError, tokenize.TokenError),
)

LoadsSource = str | Path | ArrayLike
"""Token counts as [layers, experts] or [steps, layers, experts]: the path of their file, or the array itself."""


@dataclass(frozen=True)
class Loads:
    """Checked token counts, with the numbers of their steps and layers."""

    counts: Floats
    """The tokens sent to each expert, as [steps, layers, experts]. Every layer has some load at every step."""
    steps: Indices
    """The training step of each record, rising, as [steps]. A file without a step axis has one record."""
    layers: Indices
    """The number that each layer has in the file."""
    unloaded_last_layers: int = 0
    """How many layers without any load follow the last of `layers` in the file."""

    def latest(self) -> "Loads":
        """As many of the last records as can be replayed quickly."""
        kept = max(REPLAYED_VALUES // self.counts[0].size, 2)
        return Loads(self.counts[-kept:], self.steps[-kept:], self.layers)


def as_loads(source: LoadsSource) -> Loads:
    """Checked loads from a file's path or an array. Raises InputError if they cannot be used."""
    return read_loads(source) if isinstance(source, str | Path) else _from_arrays("", {"loads": source})


def read_loads(path: str | Path) -> Loads:
    """Read a NumPy, JSON or CSV file, told apart by content. Layers and steps without any load are left out."""
    name = str(path)
    with open_input(path) as file:
        start = file.read(6)
        if start.startswith((b"\x93NUMPY", b"PK\x03\x04")):
            return _from_arrays(name, _numpy_arrays(name, file, zipped=start.startswith(b"PK")))
    if start.startswith(b"\x80"):
        raise _refusal(name, "is a pickle, which is never loaded", "save the counts with numpy.save")
    text = read_text(path, MAX_TABLE_BYTES)
    if re.match(r"\s*[{\[]", text):
        return _from_arrays(name, _json_arrays(name, text))
    return _checked(name, *table_counts(parse_table(text, name)))


def _numpy_arrays(name: str, file: IO[bytes], zipped: bool) -> dict[str, Any]:
    try:
        file.seek(0)
        if not zipped:
            return {"counts": _npy(name, file)}
        with zipfile.ZipFile(file) as archive:
            members = {m.removesuffix(".npy"): m for m in archive.namelist() if m.endswith(".npy")}
            if not members:
                raise _refusal(
                    name,
                    "holds no NumPy array (PyTorch and Excel files are not read)",
                    "save the counts with numpy.save, or as CSV",
                )
            keys = list(filter(None, _chosen_keys(name, members)))
            if any(archive.getinfo(members[key]).file_size > MAX_FILE_BYTES for key in keys):
                raise _too_many(name)
            return {key: _npy(name, archive.open(members[key])) for key in keys}
    except InputError:
        raise
    except _DAMAGE as error:
        raise _refusal(name, f"is a damaged NumPy file ({str(error)[:80]})", "save it again") from None


def _refusal(name: str, message: str, remedy: str) -> InputError:
    return InputError(Problem(message, remedy, place=name))


def _too_many(name: str) -> InputError:
    return _refusal(name, f"over the limit of {MAX_VALUES:,} counts", "keep fewer steps")


def _npy(name: str, file: IO[bytes]) -> Any:
    """The header is checked first, since it alone decides how much memory is taken."""
    npy = np.lib.format
    with warnings.catch_warnings(action="ignore"):
        read_header = npy.read_array_header_1_0 if npy.read_magic(file)[0] == 1 else npy.read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        if dtype.kind not in "iuf":
            raise _refusal(name, f"holds {dtype} values, not numbers", "save an array of counts")
        if math.prod(map(abs, shape)) > MAX_VALUES:
            raise _too_many(name)
        values = np.empty(math.prod(shape))
        for start in range(0, len(values), _PIECE_VALUES):  # in pieces, so that the array is never held twice
            piece = values[start : start + _PIECE_VALUES]
            piece[:] = np.frombuffer(file.read(len(piece) * dtype.itemsize), dtype, len(piece))
        return values.reshape(shape, order="F" if fortran_order else "C")


def _json_arrays(name: str, text: str) -> dict[str, Any]:
    shared_floats = lru_cache(maxsize=2**17)(float)  # equal counts then take the memory of one
    data = parse_json(text, name, "give one list, or one object with logical_count", parse_int=shared_floats)
    return data if isinstance(data, dict) else {"counts": data}


def _chosen_keys(name: str, arrays: Mapping[str, Any]) -> tuple[str, str | None]:
    """The keys of the counts and of their step numbers."""
    keys = [key.lower() for key in arrays]
    if not set(keys) & set(_COUNT_KEYS) and (placed := next((key for key in keys if key in _PLACEMENT_KEYS), None)):
        raise _refusal(name, f"holds a placement ({placed}), not loads", "give the token counts of each expert")
    steps = next((key for key in arrays if key.lower() in _STEP_KEYS), None)
    counts = [key for key in arrays if key.lower() in _COUNT_KEYS] or [key for key in arrays if key != steps]
    if len(counts) != 1:
        found = ", ".join(arrays)[:80] or "nothing"
        raise _refusal(name, f"holds {found}", f"name exactly one of them {' or '.join(_COUNT_KEYS)}")
    return counts[0], steps


def _numbers(name: str, key: str, value: Any) -> Floats:
    try:
        array = np.asarray(value)
    except ValueError:
        raise _refusal(name, f"the rows of {key[:40]} differ in length", _SHAPES) from None
    if array.dtype.kind not in "iuf":
        raise _refusal(name, f"{key[:40]} holds something other than numbers", "give lists of numbers")
    with np.errstate(all="ignore"):
        return array.astype(float, copy=False)


def _from_arrays(name: str, arrays: Mapping[str, Any]) -> Loads:
    counts_key, steps_key = _chosen_keys(name, arrays)
    counts = _numbers(name, counts_key, arrays[counts_key])
    if not 1 <= counts.ndim <= 3 or not counts.size:
        raise _refusal(name, f"the counts have the shape {list(counts.shape)}", f"{_SHAPES}, summed over ranks")
    steps = np.arange(len(counts) if counts.ndim == 3 else 1)
    if steps_key and counts.ndim == 3:
        given = _numbers(name, steps_key, arrays[steps_key])
        whole = given.shape == steps.shape and ((abs(given) <= MAX_STEP) & (given == given.round())).all()
        if not whole or (np.diff(given) <= 0).any():
            raise _refusal(name, f"{steps_key} must hold {len(steps)} rising whole numbers", "give one for each record")
        steps = given.astype(np.intp)
    counts = counts.reshape(len(steps), -1, counts.shape[-1])
    return _checked(name, counts, steps, np.arange(counts.shape[1]))


def _refuse_placement(name: str, record: Floats) -> None:
    """Refuse a `record` [layers, experts] in which every layer holds each number from 0 to the same last one."""
    layers, slots = record.shape
    last = record.max()
    if name and layers > 1 and max(7, slots / 2 - 1) <= last < slots:
        every = np.arange(last + 1)
        if all(np.array_equal(np.unique(layer), every) for layer in record):
            message = f"holds a placement, not loads: every layer has each number from 0 to {last:.0f}"
            raise _refusal(name, message, "give the token counts of each expert")


def _checked(name: str, counts: Floats, steps: Indices, layers: Indices) -> Loads:
    *_, experts = counts.shape
    if len(layers) > MAX_LAYERS or experts > MAX_EXPERTS:
        raise _refusal(
            name,
            f"{len(layers):,} layers of {experts:,} experts is over the limit of "
            f"{MAX_LAYERS:,} layers of {MAX_EXPERTS:,}",
            _SHAPES,
        )
    if (bad := ~((counts >= 0) & (counts < 1e30))).any():
        step, layer, expert = np.unravel_index(bad.argmax(), bad.shape)
        at_step = f"step {steps[step]}, " if len(steps) > 1 else ""
        key = f"{at_step}layer {layers[layer]}, expert {expert}"
        raise InputError(Problem(f"{counts[step, layer, expert]:g} is not a count", "use 0 or more", key, name))
    _refuse_placement(name, counts[0])
    loaded = counts.sum(axis=2) > 1e-30
    if not loaded.any():
        raise _refusal(name, "every count is zero", "record the loads while the model runs")
    step_has_load, layer_has_load = loaded.any(axis=1), loaded.any(axis=0)
    kept = np.ix_(step_has_load, layer_has_load)
    steps, layers = steps[step_has_load], layers[layer_has_load]
    if not loaded[kept].all():
        step, layer = np.argwhere(~loaded[kept])[0]
        raise _refusal(name, f"layer {layers[layer]} has no load at step {steps[step]}", "fill in or remove that step")
    return Loads(counts if loaded.all() else counts[kept], steps, layers, int(layer_has_load[::-1].argmax()))
