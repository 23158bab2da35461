"""Checks what callers pass, and gives it the form that the core reads."""

from collections.abc import Sequence
from numbers import Integral
from operator import length_hint
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater._numbers import whole_number

_EXACT = 2**53
_METRICS = {
    **dict.fromkeys(["euclidean", "l2"], "euclidean"),
    "cosine": "cosine",
    **dict.fromkeys(["manhattan", "cityblock", "l1"], "manhattan"),
    "precomputed": None,
}

# The starts, the columns and the values of compressed rows.
Sparse: TypeAlias = tuple[NDArray[np.uintp], NDArray[np.uintp], NDArray[np.float64]]


class Request(NamedTuple):
    k: int
    # There is none where the input is distances.
    metric: str | None
    device: str
    threads: int | None


class Rules(NamedTuple):
    min_cluster_size: int
    max_cluster_size: int | None
    epsilon: float
    leaf: bool
    allow_single_cluster: bool


def request(k: int, metric: object, device: object, threads: int | None) -> Request:
    if not isinstance(metric, str) or metric not in _METRICS:
        raise ValueError(f"metric must be one of {tuple(_METRICS)}, but is {metric!r}")
    if device not in ("cpu", "gpu"):
        raise ValueError(f"device must be 'cpu' or 'gpu', but is {device!r}")
    threads = None if threads is None else whole_number("threads", threads, 1)
    return Request(whole_number("k", k, 1), _METRICS[metric], str(device), threads)


def distances(given: Any) -> NDArray[np.floating] | Sparse:
    """A square matrix, dense or sparse."""
    if not hasattr(given, "tocsr"):
        given = matrix(given)
    if given.ndim != 2 or given.shape[0] != given.shape[1]:
        raise ValueError(f"the distances must be a square matrix, but have shape {given.shape}")
    if isinstance(given, np.ndarray):
        return given
    rows = given.tocsr(copy=True)
    rows.sum_duplicates()
    values = matrix(rows.data).ravel() if rows.nnz else rows.data
    return rows.indptr.astype(np.uintp), rows.indices.astype(np.uintp), values.astype(np.float64)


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
    floats = np.require(rows, np.float32 if is_narrow else np.float64, ["C", "A"])
    check_exact(points, floats)
    return floats


def check_exact(given: Any, floats: NDArray[np.floating]) -> None:
    """Refuses an integer that was rounded as it became one of `floats`."""
    if getattr(getattr(given, "dtype", None), "kind", None) == "f":
        return
    is_large = (floats >= _EXACT) | (floats <= -_EXACT)
    if not is_large.any():
        return
    # Beside a float, NumPy would round an integer before it could be seen.
    cells = given.astype(object) if hasattr(given, "iloc") else given
    cells = np.asarray(cells, object if isinstance(cells, (list, tuple)) else None)
    cells = cells.reshape(floats.shape)
    for row, column in zip(*np.nonzero(is_large), strict=True):
        cell = cells[row, column]
        if isinstance(cell, Integral) and int(cell) != float(floats[row, column]):
            raise ValueError(
                f"row {row} has {cell} in column {column}, which a float64 cannot hold exactly; "
                "subtract an offset first, or round the points with .astype(float)"
            )


def _check_lengths(rows: Sequence[Any]) -> None:
    lengths = [length_hint(row, 1) for row in rows]
    for row, length in enumerate(lengths):
        if length != lengths[0]:
            raise ValueError(f"row {row} has length {length}, but row 0 has length {lengths[0]}")
