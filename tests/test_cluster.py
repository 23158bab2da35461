"""`lowwater.cluster`, against scikit-learn, SciPy and the definitions."""

import itertools
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import sklearn.cluster
from naive_hdbscan import Reference, TooClose, parts, reachability
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, squareform
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

from lowwater.cluster import HDBSCAN, dendrogram, linkage, mst


def by_first_row(labels):
    seen = {}
    return [int(label) if label < 0 else seen.setdefault(label, len(seen)) for label in labels]


def blobs(seed, count=150, dimensions=2):
    rng = np.random.default_rng(seed)
    which = rng.integers(5, size=count)
    centres, spreads = rng.uniform(-8, 8, (5, dimensions)), rng.uniform(0.2, 2, (5, 1))
    return centres[which] + spreads[which] * rng.normal(size=(count, dimensions))


def column(*values):
    return np.array(values, dtype=float)[:, None]


@pytest.mark.parametrize("seed", range(6))
def test_without_ties_it_equals_scikit_learn(seed):
    points = blobs(seed, dimensions=1 + seed % 3)
    options = itertools.product((2, 6, 80), ("eom", "leaf"), (False, True), (None, 170, 30))
    for size, method, single, most in options:
        if most is not None and most < 2 * size:
            continue
        settings = {
            "min_cluster_size": size,
            "min_samples": 1 + seed % 2,
            "cluster_selection_method": method,
            "allow_single_cluster": single,
            "max_cluster_size": most,
            "copy": True,
        }
        for epsilon in (50.0, 1.5, 0.4, 0.0):
            ours = HDBSCAN(**settings, cluster_selection_epsilon=epsilon).fit(points)
            theirs = sklearn.cluster.HDBSCAN(**settings, cluster_selection_epsilon=epsilon)
            try:
                theirs.fit(points)
            except TypeError:
                # With a recent NumPy, scikit-learn 1.9 fails whenever epsilon undoes a split.
                assert epsilon > 0
                continue
            assert list(ours.labels_) == by_first_row(theirs.labels_), (settings, epsilon)
            assert_allclose(ours.probabilities_, theirs.probabilities_, rtol=1e-9)
    for distance, size in itertools.product((0, 0.1, 0.7, np.inf), (1, 5)):
        expected = by_first_row(theirs.dbscan_clustering(distance, size))
        assert list(ours.dbscan_clustering(distance, size)) == expected


@pytest.mark.parametrize("seed", range(24))
def test_with_ties_it_equals_the_definition(seed):
    rng = np.random.default_rng(seed)
    points = blobs(seed, count=int(rng.integers(20, 70)), dimensions=1 + seed % 3)
    points = points if seed % 4 == 0 else np.round(points * rng.choice([0.5, 1, 3]))
    k, size = int(rng.integers(1, 7)), int(rng.integers(2, 7))
    reference, compared = Reference(points, k, size), 0
    options = itertools.product(("eom", "leaf"), (False, True), (0, 1, 2, 3.5), (None, 12))
    for method, single, epsilon, most in options:
        try:
            labels, probabilities = reference.flat(method, single, epsilon, most)
        except TooClose:
            continue
        ours = HDBSCAN(
            size, k, epsilon, most, cluster_selection_method=method, allow_single_cluster=single
        ).fit(points)
        assert list(ours.labels_) == by_first_row(labels), (method, single, epsilon, most)
        assert_allclose(ours.probabilities_, probabilities, atol=1e-12)
        assert_allclose(ours.outlier_scores_, reference.outlier_scores, atol=1e-12)
        compared += 1
    assert compared >= 16
    labels = np.full(len(points), -1)
    for label, part in enumerate(parts(reference.graph, np.arange(len(points)), 2)):
        labels[part] = label if len(part) >= 3 else -1
    assert list(ours.dbscan_clustering(2, 3)) == by_first_row(labels)


@pytest.mark.parametrize("scale", [None, 2, 10])
def test_row_order_and_threads_change_no_bit(scale):
    points = blobs(1, count=1500, dimensions=3)
    points = points if scale is None else np.round(points * scale) / scale
    first = HDBSCAN(10, 5, store_centers="both").fit(points)
    assert first.labels_.max() > 0
    for seed in range(4):
        order = np.random.default_rng(seed).permutation(len(points))
        other = HDBSCAN(10, 5, store_centers="both", n_jobs=1 + seed).fit(points[order])
        assert list(other.labels_) == by_first_row(first.labels_[order])
        assert_array_equal(other.probabilities_, first.probabilities_[order])
        assert_array_equal(other.outlier_scores_, first.outlier_scores_[order])
        for name in ("centroids_", "medoids_"):
            assert sorted(getattr(other, name).tolist()) == sorted(getattr(first, name).tolist())


def test_a_point_midway_between_two_clusters_is_noise_in_any_order():
    points, labels = column(0, 1, 2, 5, 8, 9, 10), np.array([0, 0, 0, -1, 1, 1, 1])
    for order in itertools.islice(itertools.permutations(range(7)), 0, None, 17):
        found = HDBSCAN(3, 2).fit_predict(points[list(order)])
        assert list(found) == by_first_row(labels[list(order)])


def test_duplicates_get_finite_scores():
    fitted = HDBSCAN(3, 3).fit(column(0, 0, 0, 0, 1, 2, 10, 10, 10, 10, 11, 12))
    assert list(fitted.labels_) == [0] * 6 + [1] * 6
    assert list(fitted.probabilities_) == [1, 1, 1, 1, 0, 0] * 2
    assert list(fitted.outlier_scores_) == [0, 0, 0, 0, 1, 1] * 2


def test_epsilon_undoes_close_splits():
    half = column(0, 1, 2, 6, 7, 8)
    points = np.vstack([half, half + 100])
    assert HDBSCAN(3, 2).fit_predict(points).max() == 3
    assert list(HDBSCAN(3, 2, 5).fit_predict(points)) == [0] * 6 + [1] * 6


def test_small_trees():
    assert mst([0, 1, 3, 7, 15, 31], k=3)[1].sum() == 48
    edges, weights = mst([[5e5, 5.4e6 + y] for y in (0, 0.1, 0.3, 0.7)])
    assert edges.tolist() == [[0, 1], [1, 2], [2, 3]]
    assert_allclose(weights, [0.1, 0.2, 0.4], atol=1e-8)
    assert mst([0.3, 0.1 + 0.2] * 20)[1].tolist() == [0] * 38 + [0.1 + 0.2 - 0.3]
    assert [each.shape for each in mst([[1, 2]])] == [(0, 2), (0,)]
    assert linkage([[1, 2]]).shape == (0, 4)
    assert [each.tolist() for each in dendrogram([[1, 2]])] == [[-1], [0]]
    assert HDBSCAN(2, 1).fit([[1, 2]]).dbscan_clustering(1, 1).tolist() == [0]


def test_a_million_equal_rows():
    fitted = HDBSCAN(allow_single_cluster=True, store_centers="both").fit(np.ones((10**6, 2)))
    assert not fitted.labels_.any() and not fitted.outlier_scores_.any()
    assert fitted.medoids_.tolist() == fitted.centroids_.tolist() == [[1, 1]]


@pytest.mark.parametrize(("side", "dimensions", "k"), [(10, 2, 1), (2, 1, 5), (3, 4, 20)])
def test_heaps_of_equal_points_take_no_longer_than_distinct_ones(side, dimensions, k):
    def timed(points):
        started = time.process_time()
        weights = mst(points, k, threads=1)[1]
        return time.process_time() - started, weights

    points = np.random.default_rng(0).random((200_000, dimensions))
    seconds, weights = timed(np.floor(points * side))
    assert weights.sum() == np.count_nonzero(weights) == side**dimensions - 1
    assert seconds < 3 * timed(points)[0]


def test_integers_that_a_float_would_round_are_refused():
    odd = 2**53 + 1
    for points in [
        np.array([[0, 0], [1, odd]]),
        np.array([[0, 0], [1, -odd]]),
        np.array([[0, 0], [1, 2**64 - 1]], np.uint64),
        np.array([[0, 0], [1, 2**63 - 1]]),
        [[0.5, 0], [1, odd]],
        [[0, 0], [1, 2**70 + 1]],
        pd.DataFrame({"x": [0.5, 1], "time": [0, odd]}),
        pd.DataFrame({"x": [0, 1], "time": [0, odd]}, dtype="Int64"),
    ]:
        fitted = HDBSCAN(2, 1).fit(points * 0 if isinstance(points, pd.DataFrame) else np.eye(2))
        for call in (mst, HDBSCAN(2, 1).fit, fitted.predict):
            with pytest.raises(ValueError, match=r"row 1 has -?\d+ in column 1, which a float64"):
                call(points)
    assert mst([0, 2**60, 2**60 + 256])[1].tolist() == [256, 2**60]
    assert mst([0, 1e17])[1].tolist() == [1e17]


def test_a_hierarchy_half_a_million_clusters_deep():
    pairs = np.cumsum(np.arange(2.0, 500_002))
    points = np.stack([pairs, pairs + 0.5], axis=1).reshape(-1, 1)
    assert_array_equal(HDBSCAN(2, 1).fit_predict(points), np.arange(10**6) // 2)


@pytest.mark.parametrize("k", [1, 4])
def test_the_hierarchy_is_scipys(k):
    points = blobs(2, dimensions=3)
    theirs = hierarchy.linkage(squareform(reachability(points, k), checks=False), "single")
    ours = linkage(points, k)
    assert hierarchy.is_valid_linkage(ours)
    assert_allclose(hierarchy.cophenet(ours), hierarchy.cophenet(theirs), rtol=1e-12)
    if k == 1:
        assert_allclose(ours, theirs, rtol=1e-12)
    parents, heights = dendrogram(points, k)
    nodes = np.arange(150, 299)
    assert_array_equal(parents[ours[:, :2].astype(int)], np.stack([nodes, nodes], axis=1))
    assert parents[-1] == -1
    assert_array_equal(heights, np.r_[np.zeros(150), ours[:, 2]])


@pytest.mark.parametrize("dimensions", [1, 2, 9, 40, 300])
def test_centres_equal_their_definitions(dimensions):
    rng = np.random.default_rng(dimensions)
    shell = rng.normal(size=(250, dimensions))
    shell /= np.linalg.norm(shell, axis=1, keepdims=True)
    tails = rng.standard_t(3, size=(250, dimensions))
    skewed = rng.exponential(size=(250, dimensions))
    points = 1e6 + np.vstack([shell, tails + 1e3, skewed - 1e3, skewed[:40] - 1e3])
    for settings in ({"min_cluster_size": 200}, {"cluster_selection_method": "leaf"}):
        fitted = HDBSCAN(**settings, min_samples=3, store_centers="both").fit(points)
        assert len(fitted.centroids_) == len(fitted.medoids_) == fitted.labels_.max() + 1 >= 2
        for label, medoid in enumerate(fitted.medoids_):
            inside = fitted.labels_ == label
            members, weights = points[inside], fitted.probabilities_[inside]
            assert_allclose(fitted.centroids_[label], np.average(members, 0, weights), rtol=1e-13)
            assert medoid.tolist() in members.tolist()
            least = (cdist(members, members) @ weights).min()
            assert cdist([medoid], members) @ weights <= least * (1 + 1e-12)


def test_rows_that_are_not_finite_get_their_own_labels():
    points = blobs(3)
    clean = HDBSCAN(store_centers="both").fit(points)
    rows = [[np.nan, 0], [0, -np.inf], [np.inf, np.nan], [np.inf, -np.inf]]
    fitted = HDBSCAN(store_centers="both").fit(np.insert(points, [0, 9, 9, 150], rows, axis=0))
    for found, expected, inserted in [
        (fitted.labels_, clean.labels_, [-3, -2, -3, -2]),
        (fitted.dbscan_clustering(0.5), clean.dbscan_clustering(0.5), [-3, -2, -3, -2]),
        (fitted.probabilities_, clean.probabilities_, [np.nan, 0, np.nan, 0]),
        (fitted.outlier_scores_, clean.outlier_scores_, [np.nan, 1, np.nan, 1]),
    ]:
        assert_array_equal(found, np.insert(expected, [0, 9, 9, 150], inserted))
    assert_array_equal(fitted.medoids_, clean.medoids_)


def test_it_is_a_scikit_learn_estimator():
    check_estimator(HDBSCAN(), on_skip=None)
    assert HDBSCAN().get_params().keys() >= sklearn.cluster.HDBSCAN().get_params().keys()
    frame = pd.DataFrame(blobs(4), columns=["x", "y"]).astype("Float64")
    frame.loc[7, "y"] = pd.NA
    fitted = pickle.loads(pickle.dumps(HDBSCAN(8, metric="minkowski", n_jobs=-2).fit(frame)))
    assert list(fitted.feature_names_in_) == ["x", "y"] and fitted.labels_[7] == -3
    again = clone(fitted).fit(frame.to_numpy(float, na_value=np.nan))
    assert_array_equal(fitted.dbscan_clustering(0.5), again.dbscan_clustering(0.5))


@pytest.mark.parametrize(
    "settings",
    [
        {"metric": "chebyshev"},
        {"device": "cuda"},
        {"store_centers": "medoid", "metric": "precomputed"},
        {"metric": cdist},
        {"metric_params": {"p": 3}, "metric": "minkowski"},
        {"alpha": 1.3},
        {"min_cluster_size": 1},
        {"min_cluster_size": 5.0},
        {"min_samples": 151},
        {"max_cluster_size": 0},
        {"cluster_selection_epsilon": np.nan},
        {"cluster_selection_method": "best"},
        {"store_centers": "mean"},
        {"n_jobs": 0},
    ],
)
def test_what_is_not_supported_is_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        HDBSCAN(**settings).fit(blobs(0))


@pytest.mark.parametrize(
    ("points", "k", "message"),
    [
        ([], 1, "no points"),
        (np.zeros((3, 0)), 1, "no points"),
        (np.zeros((2, 2, 2)), 1, "shape"),
        ([[0, 1], [2, np.nan]], 1, "row 1 has NaN in column 1"),
        (np.ma.array([1, 2, 3], mask=[0, 0, 1]), 1, "row 2 has NaN"),
        (pd.DataFrame({"x": [1, 2], "y": [3, None]}, dtype="Float64"), 1, "row 1 has NaN"),
        ([[0, 1], [2, 3], [4]], 1, "row 2 has length 1"),
        ([[0], [1]], 3, "k is 3"),
        ([[0], [1]], 0, "k must be"),
        ([1j, 2], 1, "real numbers"),
        (sparse.eye(3), 1, "sparse"),
    ],
)
def test_bad_points_are_named(points, k, message):
    with pytest.raises((ValueError, TypeError), match=message):
        mst(points, k)


def test_any_layout_is_read_and_a_contiguous_one_is_not_copied():
    points = np.round(blobs(5, count=60, dimensions=4000) * 4)
    expected = mst(points)[1]
    strided = np.repeat(points, 2, axis=1)[:, ::2]
    others = [points.astype(kind) for kind in (">f8", "f2", "i2", object)]
    for other in [np.asfortranarray(points), strided, pd.DataFrame(points), *others]:
        assert_array_equal(mst(other)[1], expected)
    for kind in ("f4", "f8"):
        array = points.astype(kind)
        array.flags.writeable = False
        tracemalloc.start()
        mst(array), HDBSCAN(copy=False).fit(array)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < array.nbytes / 4


def test_ctrl_c_stops_a_long_call():
    points = np.random.default_rng(0).random((300_000, 48), dtype=np.float32)
    # The timer's thread can only run if the call releases the interpreter's lock.
    threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
    started = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        HDBSCAN(n_jobs=1).fit(points)
    assert time.monotonic() - started < 15


def test_trees_need_neither_torch_nor_scikit_learn():
    script = """
import sys
sys.modules["sklearn"] = sys.modules["torch"] = None
import lowwater
print(lowwater.cluster.mst([0, 2])[1])
lowwater.cluster.HDBSCAN
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stdout == "[2.]\n" and "pip install 'lowwater[sklearn]'" in result.stderr
