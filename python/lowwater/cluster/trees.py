"""The minimum spanning tree of points, and its hierarchy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater import _core
from lowwater._numbers import whole_number
from lowwater.cluster._arguments import matrix


def mst(
    points: ArrayLike, k: int = 1, *, threads: int | None = None
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """An exact minimum spanning tree: its edges (n-1, 2) and their weights (n-1,), rising.

    An edge weighs the most of its length and its ends' distances to their `k`-th nearest points.
    `k` counts the point itself, so 1 gives the Euclidean tree. By default, every core is used.
    """
    ends, weights = _core.spanning_tree(*_checked(points, k, threads))
    return np.frombuffer(ends, np.int64).reshape(-1, 2), np.frombuffer(weights)


def linkage(points: ArrayLike, k: int = 1, *, threads: int | None = None) -> NDArray[np.float64]:
    """The single-linkage hierarchy of `mst`'s tree, as SciPy's linkage matrix (n-1, 4)."""
    return np.frombuffer(_core.linkage(*_checked(points, k, threads))).reshape(-1, 4)


def dendrogram(
    points: ArrayLike, k: int = 1, *, threads: int | None = None
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The same hierarchy, as the parents and the heights of its 2n-1 nodes.

    The first n nodes are the points, at height 0. The last is the root, whose parent is -1.
    """
    parents, heights = _core.dendrogram(*_checked(points, k, threads))
    return np.frombuffer(parents, np.int64), np.frombuffer(heights)


def _checked(
    points: ArrayLike, k: int, threads: int | None
) -> tuple[NDArray[np.floating], int, int | None]:
    threads = None if threads is None else whole_number("threads", threads, 1)
    return matrix(points), whole_number("k", k, 1), threads
