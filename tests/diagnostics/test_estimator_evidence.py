"""The diagnostics as the estimators report them."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV

from divide_fast import DIVIDE
from divide_fast.diagnostics import ClusteringWarning
from tests.diagnostics.cases import make_blobs
from tests.helpers.estimator_cases import make_estimator, parametrize_methods

pytestmark = pytest.mark.filterwarnings("error::divide_fast.diagnostics.ClusteringWarning")


@pytest.fixture(scope="module")
def fitted():
    """A model of three clusters, its training views, held-out views, and views of a fourth cluster."""
    views, labels = make_blobs([200] * 4)
    is_training = np.arange(800) % 2 == 0
    subsets = [
        [view[rows] for view in views]
        for rows in (is_training & (labels < 3), ~is_training & (labels < 3), labels == 3)
    ]
    return make_estimator(DIVIDE, "auto", max_steps=5).fit(subsets[0]), *subsets


@parametrize_methods
def test_noise_gets_one_cluster_or_a_warning(method):
    views, _ = make_blobs([150], separation=0)
    with pytest.warns(ClusteringWarning, match="All samples are in one cluster") as record:
        model = make_estimator(method, "auto", max_steps=5).fit(views)
    assert record[0].filename == __file__
    assert (model.n_clusters_, model.has_clusters_) == (1, False)
    assert model.predict_proba(views).tolist() == [[1]] * 150
    with pytest.warns(ClusteringWarning, match="The 3 clusters may be"):
        model.recluster(3)
    assert model.stability_.shape == (3,)
    assert model.stability_.max() < 0.8
    assert model.confidence_.mean() < 0.65
    assert "The 3 clusters" in model.warnings_[0]
    with pytest.warns(ClusteringWarning):
        assert model.recluster("auto").n_clusters_ == 1


def test_separated_clusters_are_stable_and_certain(fitted):
    model, training, _, _ = fitted
    assert (model.n_clusters_, model.has_clusters_, model.warnings_) == (3, True, [])
    assert model.stability_.min() > 0.95
    assert model.confidence_.mean() > 0.97
    np.testing.assert_allclose(model.predict_proba(training).max(1), model.confidence_, atol=1e-4)
    np.testing.assert_array_equal(model.predict_proba(training).argmax(1), model.labels_)


def test_outliers_get_small_p_values_and_low_confidence(fitted):
    model, _, held_out, unseen = fitted
    assert 0.01 < np.mean(model.score_samples(held_out) < 0.05) < 0.1
    for outliers in (unseen, [20 * view for view in held_out]):
        assert model.score_samples(outliers).max() < 0.05
        assert model.predict_proba(outliers).max(1).mean() < 0.4


def test_samples_with_fewer_views_are_less_certain(fitted):
    model, _, held_out, _ = fitted
    assert np.median(model.predict_proba([held_out[0], None]).max(1) - model.predict_proba(held_out).max(1)) < 0


def test_saving_keeps_the_evidence(fitted, tmp_path):
    model, _, held_out, _ = fitted
    model.save(tmp_path / "model")
    loaded = DIVIDE.load(tmp_path / "model")
    for name in ("score_samples", "predict_proba", "score"):
        np.testing.assert_array_equal(getattr(loaded, name)(held_out), getattr(model, name)(held_out))
    for name in ("stability_", "view_agreement_", "has_clusters_", "cluster_p_value_", "warnings_"):
        np.testing.assert_array_equal(getattr(loaded, name), getattr(model, name))


def test_clusters_that_follow_a_missing_view_raise_a_warning():
    views, labels = make_blobs([60] * 3)
    views[1][labels == 0] = np.nan
    with pytest.warns(ClusteringWarning, match="follow which views are missing"):
        make_estimator(DIVIDE, max_steps=5).fit(views)


def test_grid_search_chooses_the_cluster_count_without_a_scorer():
    views, _ = make_blobs([50] * 4)
    estimator = make_estimator(DIVIDE, max_steps=0, view_sizes=[20, 15])
    search = GridSearchCV(estimator, {"n_clusters": [2, 4, 7]}, cv=2, refit=False).fit(np.hstack(views))
    assert search.best_params_ == {"n_clusters": 4}
