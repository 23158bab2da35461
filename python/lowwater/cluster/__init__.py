"""Exact spanning trees, dendrograms and HDBSCAN."""

from typing import TYPE_CHECKING, Any

from lowwater.cluster.trees import dendrogram, linkage, mst

if TYPE_CHECKING:
    from lowwater.cluster.estimator import HDBSCAN

__all__ = ["HDBSCAN", "dendrogram", "linkage", "mst"]


def __getattr__(name: str) -> Any:
    # Only the estimator needs scikit-learn.
    if name == "HDBSCAN":
        from lowwater.cluster.estimator import HDBSCAN

        return HDBSCAN
    raise AttributeError(f"module 'lowwater.cluster' has no attribute {name!r}")
