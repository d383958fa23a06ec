"""Fitted and user-given view weights."""

import numpy as np
import pytest
from sklearn.datasets import load_wine

from divide_fast import DIVIDE
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs


def fit_weights(views, **parameters):
    return make_estimator(DIVIDE, max_steps=0, **parameters).fit(views).view_weights_


@pytest.mark.parametrize("feature_counts", [(10,), (10, 8)])
@pytest.mark.parametrize("noise_feature_count", [2, 50])
def test_a_noise_view_gets_no_weight(feature_counts, noise_feature_count):
    views, labels_true = make_multiview_blobs(300, widths=feature_counts, distance=1.5)
    views.append(np.random.default_rng(1).random((300, noise_feature_count)))
    model = make_estimator(DIVIDE).fit(views)
    assert model.view_weights_[-1] < 0.01
    assert compute_accuracy(labels_true, model.labels_) > 0.97


def test_weights_can_be_switched_off():
    views = [*make_multiview_blobs()[0], np.random.default_rng(1).random((120, 5))]
    np.testing.assert_allclose(fit_weights(views, without=["view_weights"]), 1 / 3)


def test_copies_of_a_noise_view_do_not_confirm_each_other():
    noise = np.random.default_rng(1).normal(size=(300, 12))
    assert (
        fit_weights([*make_multiview_blobs(300, widths=[12], distance=1.5)[0], noise, noise**3 + 3 * noise])[0] > 0.99
    )


def test_a_copy_shares_the_weight_of_its_original():
    views, _ = make_multiview_blobs(300, widths=(14, 14), distance=1.5)
    np.testing.assert_allclose(fit_weights([*views, 2 * views[0] + 1]), [0.25, 0.5, 0.25], atol=0.03)


def test_a_weak_view_gets_less_weight():
    rng, labels_true = np.random.default_rng(0), np.arange(400) % 8
    views = [distance * rng.normal(size=(8, 30))[labels_true] + rng.normal(size=(400, 30)) for distance in (1.5, 0.25)]
    assert 0 < fit_weights(views)[1] < 0.25


@pytest.mark.parametrize("factor_view_count", [1, 3])
@pytest.mark.parametrize("signal", [0, 0.25])
def test_views_of_continuous_factors_do_not_outweigh_a_view_with_clusters(factor_view_count, signal):
    rng, labels_true = np.random.default_rng(0), np.arange(600) % 6
    views = [rng.normal(size=(6, 25))[labels_true] + rng.normal(size=(600, 25))]
    for _ in range(factor_view_count):
        factors = rng.normal(size=(600, 3)) @ rng.normal(size=(3, 40))
        views.append(signal * rng.normal(size=(6, 40))[labels_true] + factors + rng.normal(size=(600, 40)))
    model = make_estimator(DIVIDE, 6).fit(views)
    assert model.view_weights_[0] > 0.9
    assert compute_accuracy(labels_true, model.labels_) > 0.95


def test_weak_views_that_have_clusters_only_together_keep_their_weight():
    rng, labels_true = np.random.default_rng(0), np.arange(500) % 4
    views = [scale * rng.normal(size=(4, 8))[labels_true] + rng.normal(size=(500, 8)) for scale in (1.3, *[0.55] * 8)]
    assert fit_weights(views)[1:].sum() > 0.5


@pytest.mark.parametrize("nan_fraction", [0, 0.1])
@pytest.mark.parametrize(
    ("level_counts", "related_fraction"), [((3,), 0), ((2, 4), 0), ((8, 6, 12, 5, 4), 0), ((3, 2), 0.5)]
)
def test_a_table_of_categories_does_not_outweigh_measurements(level_counts, related_fraction, nan_fraction):
    measurements, labels_true = load_wine(return_X_y=True)
    rng = np.random.default_rng(0)
    levels = [rng.integers(count, size=len(labels_true)) for count in level_counts]
    levels[0] = np.where(rng.random(len(labels_true)) < related_fraction, labels_true, levels[0])
    categories = np.hstack([np.eye(count)[level] for count, level in zip(level_counts, levels, strict=True)])
    is_nan = np.random.default_rng(1).random((len(categories), len(level_counts))) < nan_fraction
    categories[is_nan.repeat(level_counts, 1)] = np.nan
    model = DIVIDE(3, random_state=0).fit([measurements, categories])
    assert compute_accuracy(labels_true, model.labels_) > 0.9


def test_identical_rows_do_not_confirm_a_noise_view():
    views, _ = make_multiview_blobs(300, widths=(10, 8), distance=1.5)
    views[1][:150] = views[1][0]
    assert fit_weights([*views, np.random.default_rng(1).normal(size=(300, 50))])[-1] < 0.001


@pytest.mark.parametrize(("view_weights", "deciding_view"), [([1, 0], 0), ({"b": 20, "a": 1}, 1)])
def test_given_weights_decide_between_conflicting_views(view_weights, deciding_view):
    (first,), first_labels = make_multiview_blobs(widths=[8], seed=0)
    (second,), second_labels = make_multiview_blobs(widths=[8], seed=1)
    model = make_estimator(DIVIDE, view_weights=view_weights).fit({"a": first, "b": second})
    assert compute_accuracy((first_labels, second_labels)[deciding_view], model.labels_) == 1
    np.testing.assert_allclose(model.view_weights_, [[1, 0], [1 / 21, 20 / 21]][deciding_view], atol=1e-6)


@pytest.mark.parametrize("view_weights", [[1], [0, 0], [1, -1], [1, np.nan], "ab", {"a": 1, "c": 1}])
def test_invalid_weights_are_refused(view_weights):
    views = dict(zip("ab", make_multiview_blobs()[0], strict=True))
    with pytest.raises(ValueError, match="view_weights"):
        make_estimator(DIVIDE, view_weights=view_weights).fit(views)
