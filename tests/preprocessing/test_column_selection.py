"""Columns of independent noise must not hide the clusters in the other columns."""

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA

from divide_fast import DIVIDE
from tests.helpers.estimator_cases import compute_accuracy, make_estimator


def make_sparse_signal(row_count, signal_count, noise_count, k, distance, seed=0):
    """Gaussian clusters whose centers are about `distance` apart in the first `signal_count` columns."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % k
    x = rng.normal(size=(row_count, signal_count + noise_count))
    x[:, :signal_count] += rng.normal(0, distance / (2 * signal_count) ** 0.5, (k, signal_count))[labels]
    return x, labels


def get_used_columns(model):
    return np.flatnonzero(model._encoder.preprocessor.projections[0].scaler.scale)


@pytest.mark.parametrize("shape", [(200, 30, 3000, 4, 10), (600, 6, 400, 4, 8)], ids=str)
def test_few_informative_columns_are_found(shape):
    x, labels = make_sparse_signal(*shape)
    model = make_estimator(DIVIDE, "auto").fit([x])
    assert model.n_clusters_ == 4
    assert compute_accuracy(labels, model.labels_) > 0.95
    assert len(get_used_columns(model)) < 2 * shape[1]
    assert model.preparation_[0].endswith(f"from {len(get_used_columns(model))} selected columns")
    without = make_estimator(DIVIDE, 4, without=["column_selection"]).fit_predict([x])
    assert compute_accuracy(labels, without) < 0.85


def test_new_samples_are_assigned_from_the_selected_columns():
    x, labels = make_sparse_signal(400, 30, 2000, 4, 10)
    model = make_estimator(DIVIDE, 4).fit([x[:200]])
    new = np.where(np.random.default_rng(1).random(x[200:].shape) < 0.1, np.nan, x[200:])
    assert compute_accuracy(labels[200:], model.predict([new])) > 0.95


@pytest.mark.parametrize("distance", [0, 7])
def test_no_column_is_dropped_from_noise_or_from_a_weak_signal_in_all_columns(distance):
    x = make_sparse_signal(300, 800, 0, 3, distance)[0]
    assert len(get_used_columns(make_estimator(DIVIDE, max_steps=0).fit([x]))) == 800


def test_the_column_of_a_rare_group_is_kept():
    x, labels = make_sparse_signal(1000, 10, 100, 3, 12)
    x[:24:3, -1] += 40
    labels[:24:3] = 3
    model = make_estimator(DIVIDE, 4).fit([x])
    assert len(get_used_columns(model)) < 20
    assert 109 in get_used_columns(model)
    assert compute_accuracy(labels, model.labels_) == 1


@pytest.mark.parametrize(("level_counts", "noise_count"), [((3,), 40), ((2, 2), 60)], ids=str)
def test_clusters_in_single_columns_are_found(level_counts, noise_count):
    rng = np.random.default_rng(0)
    levels = rng.integers(level_counts, size=(500, len(level_counts)))
    labels = np.ravel_multi_index(levels.T, level_counts)
    x = np.hstack([7 * levels, np.zeros((500, noise_count))]) + rng.normal(size=(500, len(level_counts) + noise_count))
    model = make_estimator(DIVIDE, "auto").fit([x])
    assert model.n_clusters_ == labels.max() + 1
    assert compute_accuracy(labels, model.labels_) > 0.98
    without = make_estimator(DIVIDE, model.n_clusters_, without=["column_selection"]).fit_predict([x])
    assert compute_accuracy(labels, without) < 0.7


def test_a_bimodal_column_does_not_outweigh_correlated_columns():
    x, labels = make_sparse_signal(600, 12, 0, 3, 6)
    rng = np.random.default_rng(1)
    bimodal = 9 * rng.integers(2, size=(600, 1)) + rng.normal(size=(600, 1))
    assert compute_accuracy(labels, make_estimator(DIVIDE).fit_predict([np.hstack([x, bimodal])])) > 0.95


@pytest.mark.parametrize("step", [1, 2], ids=["all rows", "a subset"])
def test_principal_components_keep_their_variances(step):
    x, labels = make_sparse_signal(400, 300, 0, 5, 7)
    scores = PCA(50, random_state=0).fit_transform(x)[::step]
    assert compute_accuracy(labels[::step], make_estimator(DIVIDE, "auto").fit_predict([scores])) > 0.9
    assert compute_accuracy(labels[::step], make_estimator(DIVIDE, 5).fit_predict([scores / scores.std(0)])) < 0.9


def test_uncorrelated_but_dependent_columns_are_kept():
    scores = PCA(50, whiten=True, random_state=0).fit_transform(load_digits().data)
    scores[:, 1] += 2 * scores[:, 0]
    assert len(get_used_columns(make_estimator(DIVIDE, max_steps=0).fit([scores]))) == 50
