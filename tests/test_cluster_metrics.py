"""The cosine and Manhattan metrics, and precomputed distances, against scikit-learn and SciPy."""

import numpy as np
import pytest
import sklearn.cluster
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.cluster import hierarchy
from scipy.spatial.distance import cdist, squareform
from sklearn.metrics.pairwise import cosine_similarity
from sklearn.neighbors import kneighbors_graph
from test_cluster import blobs, by_first_row

from lowwater.cluster import HDBSCAN, linkage, mst

METRICS = ["cosine", "cityblock"]


def assert_as_scikit_learn(given, **settings):
    ours = HDBSCAN(6, **settings).fit(given)
    theirs = sklearn.cluster.HDBSCAN(6, **settings, copy=True).fit(given)
    assert ours.labels_.max() > 0
    assert list(ours.labels_) == by_first_row(theirs.labels_)
    assert_allclose(ours.probabilities_, theirs.probabilities_, rtol=1e-6)


@pytest.mark.parametrize("metric", ["cosine", "manhattan"])
@pytest.mark.parametrize("dimensions", [2, 3, 7, 100])
def test_without_ties_a_metric_equals_scikit_learn(metric, dimensions):
    for k in (1, 2):
        assert_as_scikit_learn(blobs(k, 400, dimensions), metric=metric, min_samples=k)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize(("dimensions", "k"), [(2, 1), (3, 7), (20, 30), (384, 5)])
def test_the_hierarchy_is_scipys(metric, dimensions, k):
    points = blobs(k, 600, dimensions)
    lengths = cdist(points, points, metric)
    cores = np.sort(lengths, axis=1)[:, k - 1]
    weights = squareform(np.maximum(lengths, np.maximum.outer(cores, cores)), checks=False)
    expected = hierarchy.cophenet(hierarchy.linkage(weights, "single"))
    for given, name in [(points, metric), (lengths, "precomputed")]:
        found = hierarchy.cophenet(linkage(given, k, metric=name))
        assert_allclose(found, expected, rtol=1e-11, atol=1e-15)


@pytest.mark.parametrize("metric", METRICS)
def test_medoids_follow_the_metric(metric):
    points = blobs(1, 500, 4)
    fitted = HDBSCAN(20, metric=metric, store_centers="medoid").fit(points)
    assert len(fitted.medoids_) > 1
    for label, medoid in enumerate(fitted.medoids_):
        inside = fitted.labels_ == label
        sums = cdist(points[inside], points[inside], metric) @ fitted.probabilities_[inside]
        assert_array_equal(medoid, points[inside][sums.argmin()])


def test_the_cosine_keeps_small_angles_at_any_length():
    points = [[1e300, 0], [1e-300, 1e-310], [-3, 0]]
    assert_allclose(mst(points, metric="cosine")[1], [5e-21, 2], rtol=1e-9)


@pytest.mark.parametrize("seed", range(3))
def test_without_ties_precomputed_distances_equal_scikit_learn(seed):
    points = blobs(seed, 200, 3)
    lengths = cdist(points, points)
    assert_as_scikit_learn(lengths, metric="precomputed", min_samples=2)
    graph = kneighbors_graph(points, 90, mode="distance")
    assert_as_scikit_learn(graph.maximum(graph.T), metric="precomputed", min_samples=1)


def test_sparse_cores_count_the_stored_entries():
    points = blobs(4)
    lengths = cdist(points, points)
    for form in (sparse.csr_matrix, sparse.coo_array, sparse.lil_array):
        assert_array_equal(mst(form(lengths), 4, metric="precomputed")[1], mst(points, 5)[1])
    whole = sparse.coo_array((lengths.ravel(), tuple(np.indices(lengths.shape).reshape(2, -1))))
    assert_array_equal(mst(whole, 4, metric="precomputed")[1], mst(points, 4)[1])


def test_parts_with_no_edge_between_them_are_apart():
    line = np.array([0, 1, 2, 50, 51, 52, 99.0])
    lengths = abs(line[:, None] - line)
    for given in (
        np.where(lengths < 9, lengths, np.inf),
        sparse.csr_array(lengths * (lengths < 9)),
    ):
        fitted = HDBSCAN(3, 1, metric="precomputed").fit(given)
        assert fitted.labels_.tolist() == [0, 0, 0, 1, 1, 1, -1]
        assert fitted.outlier_scores_.tolist() == [0] * 6 + [1]
    assert HDBSCAN(2, metric="precomputed").fit_predict(sparse.csr_array((4, 4))).max() == -1


def test_rounding_errors_pass_and_row_order_changes_no_bit():
    points = np.tile(blobs(5, 150, 30).astype(np.float32), (2, 1))
    lengths = 1 - cosine_similarity(points, points.copy())
    lengths[0, 1] = np.nextafter(lengths[0, 1], np.float32(9))
    assert lengths.min() < 0 and lengths.diagonal().any()
    order = np.random.default_rng(0).permutation(len(points))
    first = HDBSCAN(metric="precomputed").fit(lengths)
    other = HDBSCAN(metric="precomputed").fit(lengths[np.ix_(order, order)])
    assert list(other.labels_) == by_first_row(first.labels_[order])
    assert_array_equal(other.outlier_scores_, first.outlier_scores_[order])


@pytest.mark.parametrize("form", [np.array, sparse.csr_array])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[0, 1, 2], [1, 0, -3], [2, -3, 0]], "row 1 has -3.0 in column 2"),
        ([[0, 1, 2], [1, 0, 3], [np.nan, 3, 0]], "row 2 has NaN in column 0"),
        ([[0, 1, 2], [1, 0, 3], [2, 4, 0]], "not symmetric: row 1 has 3.0 in column 2"),
        ([[0, 1, 2], [1, 0, 3], [2, 0, 0]], "not symmetric: row 1 has 3.0 in column 2"),
        ([[0, 1, 2], [1, 0, np.inf], [2, 3, 0]], "not symmetric: row 1 has inf in column 2"),
        ([[1, 0.5], [0.5, 1]], "row 0 has 1.0 in column 0"),
        ([[0, 1, 2], [1, 0, 3]], "square"),
    ],
)
def test_a_matrix_that_is_no_distance_is_named(form, rows, message):
    with pytest.raises(ValueError, match=message):
        HDBSCAN(2, 1, metric="precomputed").fit(form(np.array(rows, float)))


def test_a_zero_vector_has_no_cosine():
    points = [[1, 0], [np.nan, 0], [0, 1], [0, -0.0]]
    fitted = HDBSCAN(2, 1, metric="cosine").fit(points[:3])
    for call in (fitted.predict, fitted.fit):
        with pytest.raises(ValueError, match="row 3 is all zeros"):
            call(points)
