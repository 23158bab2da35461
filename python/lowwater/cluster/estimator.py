"""HDBSCAN as a scikit-learn estimator."""

import os
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater import _core
from lowwater._numbers import whole_number
from lowwater.cluster._arguments import matrix

try:
    from sklearn.base import BaseEstimator, ClusterMixin
    from sklearn.utils.validation import check_is_fitted, validate_data
except ImportError as error:
    raise ImportError(
        "lowwater.cluster.HDBSCAN needs scikit-learn 1.6 or later: pip install 'lowwater[sklearn]'"
    ) from error

_NOISE = -1
_CHOICES: dict[str, tuple[object, ...]] = {
    "algorithm": ("auto", "brute", "kd_tree", "ball_tree"),
    "cluster_selection_method": ("eom", "leaf"),
    "allow_single_cluster": (False, True),
    "store_centers": (None, "centroid", "medoid", "both"),
    "copy": (False, True, "warn"),
}


class HDBSCAN(ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Exact Euclidean HDBSCAN, with the parameters of `sklearn.cluster.HDBSCAN`.

    The partition and the scores do not depend on the order of the rows. Any other metric, `alpha`
    other than 1 and sparse input are errors. `algorithm`, `leaf_size` and `copy` change nothing,
    and the input is never written to. `n_jobs=None` uses every core.

    Attributes
    ----------
    labels_ : clusters from 0, in the order of their first rows. Noise is -1, a row with an
        infinity -2, and a row with a NaN -3.
    probabilities_ : how firmly each row is in its cluster, from 0 to 1.
    outlier_scores_ : each row's GLOSH score, from 0 to 1.
    centroids_, medoids_ : a row for each cluster, if `store_centers` asks for them.
    """

    def __init__(
        self,
        min_cluster_size: int = 5,
        min_samples: int | None = None,
        cluster_selection_epsilon: float = 0.0,
        max_cluster_size: int | None = None,
        metric: str = "euclidean",
        metric_params: dict[str, Any] | None = None,
        alpha: float = 1.0,
        algorithm: str = "auto",
        leaf_size: int = 40,
        n_jobs: int | None = None,
        cluster_selection_method: str = "eom",
        allow_single_cluster: bool = False,
        store_centers: str | None = None,
        copy: bool | str = True,
    ) -> None:
        self.min_cluster_size = min_cluster_size
        self.min_samples = min_samples
        self.cluster_selection_epsilon = cluster_selection_epsilon
        self.max_cluster_size = max_cluster_size
        self.metric = metric
        self.metric_params = metric_params
        self.alpha = alpha
        self.algorithm = algorithm
        self.leaf_size = leaf_size
        self.n_jobs = n_jobs
        self.cluster_selection_method = cluster_selection_method
        self.allow_single_cluster = allow_single_cluster
        self.store_centers = store_centers
        self.copy = copy

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Clusters the rows of `X`. `y` is ignored."""
        self._check_parameters()
        size = whole_number("min_cluster_size", self.min_cluster_size, 2)
        k = size if self.min_samples is None else whole_number("min_samples", self.min_samples, 1)
        most = self.max_cluster_size
        points = matrix(
            validate_data(self, X, ensure_all_finite=False, dtype=[np.float64, np.float32])
        )
        if k > len(points):
            raise ValueError(f"min_samples ({k}) must be at most n_samples={len(points)}")
        found = _core.hdbscan(
            points,
            k,
            self._threads(),
            min_cluster_size=size,
            max_cluster_size=None if most is None else whole_number("max_cluster_size", most, 1),
            epsilon=float(self.cluster_selection_epsilon),
            leaf=self.cluster_selection_method == "leaf",
            allow_single_cluster=bool(self.allow_single_cluster),
            centroids=self.store_centers in ("centroid", "both"),
            medoids=self.store_centers in ("medoid", "both"),
        )
        self.labels_ = np.frombuffer(found["labels"], np.int64)
        self.probabilities_ = np.frombuffer(found["probabilities"])
        self.outlier_scores_ = np.frombuffer(found["outlier_scores"])
        self._ends = np.frombuffer(found["tree"][0], np.int64)
        self._weights = np.frombuffer(found["tree"][1])
        # Users relabel `labels_` in place, so the rows that were left out are kept apart.
        self._left_out = np.where(self.labels_ < _NOISE, self.labels_, 0).astype(np.int8)
        for name in ("centroids_", "medoids_"):
            self.__dict__.pop(name, None)
        if found["centroids"] is not None:
            self.centroids_ = np.frombuffer(found["centroids"]).reshape(-1, points.shape[1])
        if found["medoids"] is not None:
            self.medoids_ = np.frombuffer(found["medoids"]).reshape(-1, points.shape[1])
        return self

    def dbscan_clustering(
        self, cut_distance: float, min_cluster_size: int = 5
    ) -> NDArray[np.int64]:
        """The labels of DBSCAN without border points: the fitted tree, cut at `cut_distance`."""
        check_is_fitted(self, "labels_")
        size = whole_number("min_cluster_size", min_cluster_size, 0)
        _check_distance("cut_distance", cut_distance)
        labels = self._left_out.astype(np.int64)
        cut = _core.cut(self._ends, self._weights, float(cut_distance), size)
        labels[self._left_out == 0] = np.frombuffer(cut, np.int64)
        return labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _check_parameters(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
        whole_number("leaf_size", self.leaf_size, 1)
        _check_distance("cluster_selection_epsilon", self.cluster_selection_epsilon)
        if self.metric not in ("euclidean", "l2", "minkowski", "p"):
            raise ValueError(f"metric={self.metric!r} is not supported: only 'euclidean' is")
        has_power = self.metric in ("minkowski", "p")
        if self.metric_params and not (has_power and self.metric_params == {"p": 2}):
            raise ValueError(
                f"metric_params={self.metric_params!r} is not supported: the metric is Euclidean"
            )
        if self.alpha != 1:
            raise ValueError(f"alpha={self.alpha!r} is not supported: only 1.0 is")

    def _threads(self) -> int | None:
        if self.n_jobs is None or self.n_jobs == -1:
            return None
        if not isinstance(self.n_jobs, Integral) or self.n_jobs == 0:
            raise ValueError(f"n_jobs must be None or a whole number but 0, and is {self.n_jobs!r}")
        jobs = int(self.n_jobs)
        return jobs if jobs > 0 else max((os.cpu_count() or 1) + 1 + jobs, 1)


def _check_distance(name: str, value: Any) -> None:
    if not isinstance(value, Real) or not float(value) >= 0:
        raise ValueError(f"{name} must be a number, 0 or more, but is {value!r}")
