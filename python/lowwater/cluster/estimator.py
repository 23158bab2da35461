"""HDBSCAN as a scikit-learn estimator."""

import os
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lowwater import _core
from lowwater._numbers import whole_number
from lowwater.cluster._arguments import Request, Rules, check_exact, distances, matrix, request
from lowwater.cluster._fitted import Fitted
from lowwater.cluster.hierarchy import CondensedTree, SingleLinkageTree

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
    "prediction_data": (False, True),
}


class HDBSCAN(ClusterMixin, BaseEstimator):  # type: ignore[misc]
    """Exact HDBSCAN, with the parameters of `sklearn.cluster.HDBSCAN`.

    The partition and the scores do not depend on the order of the rows. `metric` is "euclidean",
    "cosine", "manhattan" or "precomputed", and `alpha` must be 1. `algorithm` and `leaf_size`
    change nothing. `n_jobs=None` uses every core, and `device="gpu"` finds the tree on a GPU.

    The input is never written to. The model keeps a copy of it for `predict`, or with `copy=False`
    the array itself. `prediction_data=True` prepares for `predict` in `fit`, not on first use.

    Attributes
    ----------
    labels_ : clusters from 0, in the order of their first rows. Noise is -1, a row with an
        infinity -2, and a row with a NaN -3.
    probabilities_ : how firmly each row is in its cluster, from 0 to 1.
    outlier_scores_ : each row's GLOSH score, from 0 to 1.
    cluster_persistence_ : how stable each cluster is, from 0 to 1.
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
        *,
        prediction_data: bool = False,
        device: str = "cpu",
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
        self.prediction_data = prediction_data
        self.device = device

    def fit(self, X: ArrayLike, y: object = None) -> Self:
        """Clusters the rows of `X`. `y` is ignored."""
        self._check_parameters()
        size = whole_number("min_cluster_size", self.min_cluster_size, 2)
        k = size if self.min_samples is None else whole_number("min_samples", self.min_samples, 1)
        most = self.max_cluster_size
        rules = Rules(
            min_cluster_size=size,
            max_cluster_size=None if most is None else whole_number("max_cluster_size", most, 1),
            epsilon=float(self.cluster_selection_epsilon),
            leaf=self.cluster_selection_method == "leaf",
            allow_single_cluster=bool(self.allow_single_cluster),
        )
        asked = request(k, self._metric(), self.device, self._threads())
        array = self._validated(X, reset=True, accept_sparse=asked.metric is None)
        points = matrix(array) if asked.metric else None
        if k > array.shape[0]:
            raise ValueError(f"min_samples ({k}) must be at most n_samples={array.shape[0]}")
        found = _core.hdbscan(
            distances(array) if points is None else points,
            asked,
            rules,
            centroids=self.store_centers in ("centroid", "both"),
            medoids=self.store_centers in ("medoid", "both"),
        )
        self.labels_ = np.frombuffer(found["labels"], np.int64)
        self.probabilities_ = np.frombuffer(found["probabilities"])
        self.outlier_scores_ = np.frombuffer(found["outlier_scores"])
        self.cluster_persistence_ = np.frombuffer(found["persistence"])
        tree = np.frombuffer(found["tree"][0], np.int64), np.frombuffer(found["tree"][1])
        # Users relabel `labels_` in place, so the rows that were left out are kept apart.
        left_out = np.where(self.labels_ < _NOISE, self.labels_, 0).astype(np.int8)
        if self.copy and points is not None and np.may_share_memory(points, array):
            points = points.copy()
        self._fitted = Fitted(asked, rules, points, tree, left_out)
        if self.prediction_data and points is not None:
            _ = self._fitted.predictor
        for name in ("centroids_", "medoids_"):
            self.__dict__.pop(name, None)
        if found["centroids"] is not None:
            self.centroids_ = np.frombuffer(found["centroids"]).reshape(-1, array.shape[1])
        if found["medoids"] is not None:
            self.medoids_ = np.frombuffer(found["medoids"]).reshape(-1, array.shape[1])
        return self

    def predict(self, X: ArrayLike) -> NDArray[np.int64]:
        """The cluster that each row of `X` would join, with the labels of `labels_`."""
        return self.approximate_predict(X)[0]

    def approximate_predict(self, X: ArrayLike) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
        """`predict`'s labels, and how firmly each row is in its cluster."""
        predictor = self._fit().predictor
        labels, probabilities = predictor.predict(matrix(self._validated(X)), self._request())
        return np.frombuffer(labels, np.int64), np.frombuffer(probabilities)

    def membership_vector(self, X: ArrayLike) -> NDArray[np.float64]:
        """For each row of `X` and each cluster, the chance that the row belongs to it."""
        predictor, points = self._fit().predictor, matrix(self._validated(X))
        shares = np.frombuffer(predictor.memberships(points, self._request()))
        return shares.reshape(len(points), len(self.cluster_persistence_))

    def all_points_membership_vectors(self) -> NDArray[np.float64]:
        """The same for the fitted rows, from their own places in the hierarchy."""
        shares = np.frombuffer(self._fit().predictor.memberships(None, self._request()))
        return shares.reshape(len(self.labels_), len(self.cluster_persistence_))

    @property
    def condensed_tree_(self) -> CondensedTree:
        """How clusters split, and where each row leaves them."""
        return self._fit().condensed_tree

    @property
    def single_linkage_tree_(self) -> SingleLinkageTree:
        """The whole hierarchy."""
        return self._fit().single_linkage_tree

    @property
    def exemplars_(self) -> list[NDArray[np.floating]]:
        """For each cluster, the points that last to the end of its densest parts."""
        return self._fit().exemplars

    def dbscan_clustering(
        self, cut_distance: float, min_cluster_size: int = 5
    ) -> NDArray[np.int64]:
        """The labels of DBSCAN without border points: the fitted tree, cut at `cut_distance`."""
        fitted = self._fit()
        size = whole_number("min_cluster_size", min_cluster_size, 0)
        _check_distance("cut_distance", cut_distance)
        labels = fitted.left_out.astype(np.int64)
        cut = _core.cut(fitted.tree, float(cut_distance), size)
        labels[fitted.left_out == 0] = np.frombuffer(cut, np.int64)
        return labels

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        has_distances = self.metric == "precomputed"
        tags.input_tags.allow_nan = not has_distances
        tags.input_tags.pairwise = tags.input_tags.sparse = has_distances
        return tags

    def _fit(self) -> Fitted:
        check_is_fitted(self, "labels_")
        return self._fitted

    def _request(self) -> Request:
        return self._fitted.request._replace(threads=self._threads())

    def _validated(self, X: ArrayLike, reset: bool = False, accept_sparse: bool = False) -> Any:
        array = validate_data(
            self,
            X,
            reset=reset,
            accept_sparse=accept_sparse and "csr",
            ensure_all_finite=False,
            dtype=[np.float64, np.float32],
        )
        if isinstance(array, np.ndarray):
            check_exact(X, array)
        return array

    def _check_parameters(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} must be one of {choices}, but is {value!r}")
        whole_number("leaf_size", self.leaf_size, 1)
        _check_distance("cluster_selection_epsilon", self.cluster_selection_epsilon)
        if self.store_centers and self.metric == "precomputed":
            raise ValueError("store_centers needs points, but metric='precomputed'")
        if self.alpha != 1:
            raise ValueError(f"alpha={self.alpha!r} is not supported: only 1.0 is")

    def _metric(self) -> str:
        params = self.metric_params or {}
        if self.metric in ("minkowski", "p") and params in ({}, {"p": 1}, {"p": 2}):
            return "manhattan" if params == {"p": 1} else "euclidean"
        if params:
            raise ValueError(
                f"metric_params={params!r} is not supported: only p=1 or p=2, for 'minkowski'"
            )
        return self.metric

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
