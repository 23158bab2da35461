"""The minimum spanning tree of points, and its hierarchy."""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater import _core
from lowwater.cluster._arguments import distances, matrix, request


def mst(
    points: ArrayLike,
    k: int = 1,
    *,
    metric: str = "euclidean",
    device: str = "cpu",
    threads: int | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """An exact minimum spanning tree: its edges (n-1, 2) and their weights (n-1,), rising.

    An edge weighs the most of its length and its ends' distances to their `k`-th nearest points.
    `k` counts the point itself, so 1 gives the plain tree. `metric` is "euclidean", "cosine",
    "manhattan", or "precomputed" if `points` is a matrix of distances. `device="gpu"` gives the
    same edges. By default, every core is used.
    """
    asked = request(k, metric, device, threads)
    ends, weights = _core.spanning_tree(
        matrix(points) if asked.metric else distances(points), asked
    )
    return np.frombuffer(ends, np.int64).reshape(-1, 2), np.frombuffer(weights)


def linkage(
    points: ArrayLike,
    k: int = 1,
    *,
    metric: str = "euclidean",
    device: str = "cpu",
    threads: int | None = None,
) -> NDArray[np.float64]:
    """The single-linkage hierarchy of `mst`'s tree, as SciPy's linkage matrix (n-1, 4)."""
    tree = mst(points, k, metric=metric, device=device, threads=threads)
    return np.frombuffer(_core.linkage(tree)).reshape(-1, 4)


def dendrogram(
    points: ArrayLike,
    k: int = 1,
    *,
    metric: str = "euclidean",
    device: str = "cpu",
    threads: int | None = None,
) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    """The same hierarchy, as the parents and the heights of its 2n-1 nodes.

    The first n nodes are the points, at height 0. The last is the root, whose parent is -1.
    """
    tree = mst(points, k, metric=metric, device=device, threads=threads)
    parents, heights = _core.dendrogram(tree)
    return np.frombuffer(parents, np.int64), np.frombuffer(heights)
