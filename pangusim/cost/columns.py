"""NumPy's elementwise functions, for a `Column` that may be an array or a single number.

One estimate prices a single sharding. Python's own arithmetic on numbers is then about ten times quicker than NumPy's,
so each of these functions gives a plain number unless one of its arguments is an array.
"""

import math
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from pangusim.arrays import Floats, Indices
from pangusim.cost.ops import Column


def take(column: Column, rows: Indices) -> Column:
    """The values of the shardings with these indices."""
    return column[rows] if type(column) is ndarray else column


def where(condition: Column, if_true: Column, if_false: Column) -> Column:
    """`if_true` for each sharding in which the condition holds, and `if_false` for the others."""
    if type(condition) is ndarray:
        return np.where(condition, if_true, if_false)
    return if_true if condition else if_false


def maximum(one: Column, other: Column) -> Column:
    """The larger of two values in each sharding."""
    if type(one) is ndarray or type(other) is ndarray:
        return np.maximum(one, other)
    return one if one > other else other


def minimum(one: Column, other: Column) -> Column:
    """The smaller of two values in each sharding."""
    if type(one) is ndarray or type(other) is ndarray:
        return np.minimum(one, other)
    return one if one < other else other


def round_up(size: Column, step: float = 1.0) -> Column:
    """The least multiple of `step` that is not below `size`."""
    return np.ceil(size / step) * step if type(size) is ndarray else math.ceil(size / step) * step


def in_any(condition: Column) -> bool:
    """Whether the condition holds in at least one sharding."""
    return bool(np.count_nonzero(condition) if type(condition) is ndarray else condition)


def stacked(columns: Sequence[Column], shardings: int) -> Floats:
    """The columns as one array of [column, sharding]."""
    arrays = {index: column for index, column in enumerate(columns) if type(column) is ndarray}
    numbers = list(columns)
    for index in arrays:
        numbers[index] = 0.0
    table = np.array(numbers, dtype=float)[:, None].repeat(shardings, axis=1)
    for index, column in arrays.items():
        table[index] = column
    return table


def group_numbers(*columns: Column) -> Indices:
    """[entry] A number from 0 for each entry, shared by the entries that agree in every one of `columns` [entry]."""
    order = np.lexsort(columns)
    in_order = np.take(columns, order, axis=1)
    numbers = np.zeros_like(order)
    numbers[order[1:]] = (in_order[:, 1:] != in_order[:, :-1]).any(axis=0).cumsum()
    return numbers
