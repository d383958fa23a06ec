"""Clusters that differ less than a continuous factor varies."""

import numpy as np
import pytest
import torch
from sklearn import datasets

from divide_fast import DIVIDE
from divide_fast.linalg.mixture import fit_mixture
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs


def make_shared_factors(seed, missing=0.0):
    """Two views of four clusters, and three continuous factors that both share."""
    views, labels = make_multiview_blobs(500, 4, (20, 12), distance=0.8, missing=missing, seed=seed)
    rng = np.random.default_rng([1, seed])
    factors = rng.normal(size=(500, 3))
    return [view + factors @ rng.normal(0, 2, (3, view.shape[1])) for view in views], labels


def make_overall_size(seed):
    """One table of three clusters in which a size factor has four times the noise's standard deviation."""
    (view,), labels = make_multiview_blobs(600, 3, (15,), distance=1.1, seed=seed)
    return [view + np.random.default_rng([1, seed]).normal(0, 4, (600, 1))], labels


def make_size_and_indicators(seed):
    (view,), labels = make_overall_size(seed)
    return [np.hstack([view, np.random.default_rng([2, seed]).integers(2, size=(600, 3))])], labels


def make_size_and_outliers(seed):
    (view,), labels = make_overall_size(seed)
    view[:4] += np.random.default_rng([2, seed]).normal(0, 6, (4, 15))
    return [view], labels


@pytest.mark.parametrize(
    "make_views", [make_shared_factors, make_overall_size, make_size_and_indicators, make_size_and_outliers]
)
def test_clusters_under_dominant_factors_are_found(make_views):
    accuracies_without_mixture = []
    for seed in range(3):
        views, labels = make_views(seed)
        k = int(labels.max()) + 1
        model = make_estimator(DIVIDE, "auto").fit(views)
        assert model.n_clusters_ == k
        assert compute_accuracy(labels, model.labels_) > 0.95
        without = make_estimator(DIVIDE, k, without=["mixture_metric"]).fit_predict(views)
        accuracies_without_mixture.append(compute_accuracy(labels, without))
    assert min(accuracies_without_mixture) < 0.85


def test_samples_that_lack_a_view_and_new_samples_follow():
    views, labels = make_shared_factors(0, missing=0.3)
    model = make_estimator(DIVIDE, 4).fit([view[:400] for view in views])
    assert compute_accuracy(labels[:400], model.labels_) > 0.9
    assert compute_accuracy(labels[400:], model.predict([view[400:] for view in views])) > 0.9


def test_given_view_weights_are_kept():
    model = make_estimator(DIVIDE, 4, view_weights=[1, 3]).fit(make_shared_factors(0)[0])
    np.testing.assert_allclose(model.view_weights_, [0.25, 0.75])


def make_random_indicators():
    (view,), _ = make_multiview_blobs(400, 3, (8,), distance=1.0)
    return np.hstack([view, np.random.default_rng(1).integers(2, size=(400, 8))])


@pytest.mark.parametrize("load_view", [make_random_indicators, lambda: datasets.load_breast_cancer().data])
def test_a_mixture_of_discrete_values_or_heavy_tails_is_rejected(load_view):
    default, without = (make_estimator(DIVIDE, without=parts).fit([load_view()]) for parts in ((), ["mixture_metric"]))
    np.testing.assert_array_equal(default.embedding_, without.embedding_)


def test_the_likelihood_is_that_of_the_returned_parameters():
    (view,), labels = make_multiview_blobs(300, 3, (4,), distance=3.0)
    points = torch.from_numpy(view)
    starts = torch.from_numpy(np.stack([np.arange(300) // 100, labels]))
    mixture = fit_mixture(points, starts, 3, iteration_count=3, prior_count=1)
    assert compute_accuracy(labels, mixture.memberships.argmax(0).numpy()) > 0.98
    components = torch.distributions.MultivariateNormal(mixture.means, precision_matrix=mixture.precision)
    expected = (components.log_prob(points[:, None]) + mixture.memberships.mean(1).log()).logsumexp(1).mean()
    assert float(mixture.log_likelihood) == pytest.approx(float(expected) + 2 * np.log(2 * np.pi), abs=1e-3)
