"""Predictions, memberships and the fitted trees, against the `hdbscan` package."""

import pickle

import hdbscan
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.cluster import hierarchy
from sklearn.datasets import load_iris, make_moons
from sklearn.exceptions import NotFittedError
from test_cluster import blobs

from lowwater.cluster import HDBSCAN


def peer_on_our_tree(ours, points):
    """The package's model around our tree, which may have cut equal edges differently."""
    theirs = hdbscan.HDBSCAN(ours.min_cluster_size, ours.min_samples - 1, metric=ours.metric)
    theirs.fit(points)
    theirs._condensed_tree, theirs.labels_ = ours.condensed_tree_.to_numpy(), ours.labels_
    return theirs


def assert_predicts_as(theirs, ours, new):
    theirs.generate_prediction_data()
    # The package numbers the clusters in its own order.
    table = theirs.condensed_tree_.to_numpy()
    heads = sorted(theirs.condensed_tree_._select_clusters())
    rows = [
        table["child"][(table["parent"] == head) & (table["child_size"] == 1)] for head in heads
    ]
    ours_of = np.array([*(ours.labels_[own[0]] for own in rows), -1])
    assert len(heads) == ours.labels_.max() + 1 > 1

    labels, probabilities = hdbscan.approximate_predict(theirs, new)
    assert_array_equal(ours.predict(new), ours_of[labels])
    assert_allclose(ours.approximate_predict(new)[1], probabilities, rtol=1e-9)
    for label, exemplars in zip(ours_of, theirs.exemplars_, strict=False):
        assert ours.exemplars_[label].tolist() == sorted(exemplars.tolist())
    for found, expected, is_clustered in [
        (ours.membership_vector(new), hdbscan.membership_vector(theirs, new), labels >= 0),
        (
            ours.all_points_membership_vectors(),
            hdbscan.all_points_membership_vectors(theirs),
            ours.labels_ >= 0,
        ),
    ]:
        found = found[:, ours_of[:-1]]
        # The package rounds a density to float32, and its total for noise follows the rows' order.
        assert_allclose(found[is_clustered], expected[is_clustered], atol=1e-5)
        shares = [each / each.sum(axis=1, keepdims=True) for each in (found, expected)]
        assert_allclose(*shares, atol=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_without_ties_everything_equals_the_package(seed):
    points, new = np.split(blobs(seed, 900, 2 + seed % 3), [600])
    settings = {
        "metric": ["euclidean", "manhattan"][seed // 3],
        "cluster_selection_method": ["eom", "leaf"][seed % 2],
    }
    ours = HDBSCAN(12, 2, **settings).fit(points)
    theirs = hdbscan.HDBSCAN(12, 1, **settings, approx_min_span_tree=False).fit(points)
    assert_predicts_as(theirs, ours, new)
    assert_allclose(sorted(ours.cluster_persistence_), sorted(theirs.cluster_persistence_))
    models = (ours, theirs)
    assert_allclose(*(hierarchy.cophenet(own.single_linkage_tree_.to_numpy()) for own in models))
    tables = [own.condensed_tree_.to_pandas().sort_values("child") for own in models]
    assert_allclose(*(table["lambda_val"][:600] for table in tables))
    assert_array_equal(*(sorted(table["child_size"]) for table in tables))
    for name in ("condensed_tree_", "single_linkage_tree_"):
        assert_array_equal(*(getattr(own, name).to_pandas().columns for own in models))


@pytest.mark.parametrize(("dimensions", "k"), [(1, 4), (2, 5), (3, 16), (5, 11), (60, 6)])
def test_on_one_tree_predictions_equal_the_packages(dimensions, k):
    points, new = np.split(blobs(k, 1100, dimensions), [800])
    new[::3] += np.random.default_rng(0).normal(size=new[::3].shape)
    ours = HDBSCAN(15, k).fit(points)
    assert_predicts_as(peer_on_our_tree(ours, points), ours, new)


@pytest.mark.parametrize(
    "points",
    [load_iris().data, make_moons(600, noise=0.08, random_state=0)[0]],
    ids=["iris", "moons"],
)
def test_memberships_differ_only_by_how_equal_edges_are_cut(points):
    ours = HDBSCAN(5, 6).fit(points)
    theirs = hdbscan.HDBSCAN(5, 5, approx_min_span_tree=False).fit(points)
    models = (ours, theirs)
    assert_allclose(*(hierarchy.cophenet(own.single_linkage_tree_.to_numpy()) for own in models))
    tables = [own.condensed_tree_.to_numpy() for own in models]
    assert sorted(tables[0]["child_size"]) != sorted(tables[1]["child_size"])
    new = points + np.random.default_rng(0).normal(scale=0.05, size=points.shape)
    assert_predicts_as(peer_on_our_tree(ours, points), ours, new)


@pytest.mark.parametrize("metric", ["euclidean", "cosine", "manhattan"])
@pytest.mark.parametrize("step", [1e-9, 0.25, 1])
def test_no_order_of_rows_changes_a_bit(metric, step):
    points, new = np.split(20 + np.round(blobs(1, 1600, 3) / step) * step, [1200])
    new += step / 2
    first = HDBSCAN(10, 3, metric=metric).fit(points)
    order = np.random.default_rng(0).permutation(len(points))
    other = HDBSCAN(10, 3, metric=metric, n_jobs=3).fit(points[order])
    renamed = np.full(first.labels_.max() + 2, -1)
    renamed[first.labels_[order]] = other.labels_
    columns = renamed[:-1]
    assert len(columns) > 1
    labels, probabilities = first.approximate_predict(new)
    assert_array_equal(other.predict(new[::-1])[::-1], renamed[labels])
    assert_array_equal(other.approximate_predict(new)[1], probabilities)
    assert_array_equal(other.cluster_persistence_[columns], first.cluster_persistence_)
    for found, expected in [
        (other.membership_vector(new), first.membership_vector(new)),
        (other.all_points_membership_vectors(), first.all_points_membership_vectors()[order]),
    ]:
        assert_array_equal(found[:, columns], expected)
        assert found.min() >= 0 and found.sum(axis=1).max() < 1 + 1e-12
    for label, column in enumerate(columns):
        assert_array_equal(other.exemplars_[column], first.exemplars_[label])


def test_the_cosine_predicts_by_direction():
    points, new = np.split(blobs(2, 900, 40), [600])
    unit = points / np.linalg.norm(points, axis=1, keepdims=True)
    # Leaves are the same for any rising function of the distance.
    by_angle = HDBSCAN(15, metric="cosine", cluster_selection_method="leaf").fit(points)
    by_chord = HDBSCAN(15, cluster_selection_method="leaf").fit(unit)
    expected = by_chord.predict(new / np.linalg.norm(new, axis=1, keepdims=True))
    assert_array_equal(by_angle.predict(new * 1e6), expected)
    assert expected.max() > 1


def test_a_model_pickles_and_outlives_its_input():
    points, new = np.split(blobs(3, 400), [300])
    expected = HDBSCAN(10, prediction_data=True).fit(points)
    fitted = HDBSCAN(10).fit(points)
    points[:] = 0
    for model in (fitted, pickle.loads(pickle.dumps(expected))):
        assert_array_equal(model.membership_vector(new), expected.membership_vector(new))
        assert_array_equal(model.condensed_tree_, expected.condensed_tree_)


def test_rows_that_are_not_finite_or_far_away():
    points = blobs(3)
    clean, fitted = HDBSCAN().fit(points), HDBSCAN().fit(np.r_[[[np.nan, 0]], points])
    new = [[np.inf, 0], [0, np.nan], [1e308, -1e308], clean.exemplars_[1][0]]
    labels, probabilities = fitted.approximate_predict(new)
    assert labels.tolist() == [-2, -3, -1, 1] and fitted.predict(new[:2]).tolist() == [-2, -3]
    assert_array_equal(probabilities[:3], [0, np.nan, 0])
    totals = fitted.membership_vector(new).sum(axis=1)
    assert totals[0] == 0 and np.isnan(totals[1]) and 0 <= totals[2] < totals[3] <= 1
    shares = fitted.all_points_membership_vectors()
    assert_array_equal(shares[1:], clean.all_points_membership_vectors())
    assert_array_equal(np.vstack(fitted.exemplars_), np.vstack(clean.exemplars_))
    assert fitted.condensed_tree_.to_numpy()[0].tolist() == (151, 0, 0, 1)
    assert fitted.single_linkage_tree_.to_numpy()[-1].tolist() == [0, 299, np.inf, 151]


def test_no_cluster_one_cluster_and_one_point():
    line = np.arange(6.0)[:, None]
    none = HDBSCAN(5, 2).fit(line)
    assert none.predict(line).max() == -1 and none.exemplars_ == []
    assert (
        none.membership_vector(line).shape == none.all_points_membership_vectors().shape == (6, 0)
    )
    one = HDBSCAN(5, 2, allow_single_cluster=True).fit(line)
    assert one.predict([[2.5], [30]]).tolist() == [0, -1]
    equal = HDBSCAN(5, allow_single_cluster=True).fit(line * 0)
    assert equal.membership_vector([[0]]).tolist() == [[1]] and equal.predict([[1]]) == -1
    assert HDBSCAN(2, 1).fit([[3]]).predict([[3]]) == -1


def test_what_cannot_be_predicted_is_named():
    with pytest.raises(NotFittedError):
        HDBSCAN().predict([[0]])
    with pytest.raises(ValueError, match="3 features"):
        HDBSCAN().fit(blobs(0)).predict([[0, 0, 0]])
    fitted = HDBSCAN(2, metric="precomputed").fit(1 - np.eye(4))
    with pytest.raises(ValueError, match="need points"):
        fitted.predict(np.eye(4))
    assert not hasattr(fitted, "exemplars_") and len(fitted.condensed_tree_.to_numpy()) == 4
