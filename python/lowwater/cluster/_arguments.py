"""Checks what callers pass, and gives it the form that the core reads."""

from collections.abc import Sequence
from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray


def matrix(points: ArrayLike) -> NDArray[np.floating]:
    """The points as contiguous float32 or float64 rows, copied only if they are not."""
    if hasattr(points, "toarray"):
        raise TypeError("sparse points are not supported; pass points.toarray()")
    if np.ma.is_masked(points):
        points = np.ma.filled(np.ma.asarray(points).astype(np.float64), np.nan)
    if isinstance(points, (list, tuple)):
        _check_lengths(points)
    array = np.asarray(points)
    if array.dtype == object and hasattr(points, "isna"):
        # pandas' NA is no float.
        array = np.where(points.isna(), np.nan, array)
    if array.dtype.kind not in "biufO":
        raise TypeError(f"the points must be real numbers, but are {array.dtype}")
    if array.ndim not in (1, 2):
        raise ValueError(f"the points must have shape (n, d) or (n,), but have {array.shape}")
    if array.size == 0:
        raise ValueError(f"there are no points: the shape is {array.shape}")
    is_narrow = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    rows = array.reshape(len(array), -1)
    return np.require(rows, np.float32 if is_narrow else np.float64, ["C", "A"])


def _check_lengths(rows: Sequence[Any]) -> None:
    lengths = [length_hint(row, 1) for row in rows]
    for row, length in enumerate(lengths):
        if length != lengths[0]:
            raise ValueError(f"row {row} has length {length}, but row 0 has length {lengths[0]}")
