"""Views above MAX_FIT_VALUES, which the tests lower, must cluster as well as smaller ones."""

import numpy as np
import pytest

from divide_fast import DIVIDE
from divide_fast.preprocessing import reduction, scalers
from divide_fast.tensors import CPU
from tests.helpers.estimator_cases import compute_accuracy, make_estimator


@pytest.fixture(autouse=True)
def lower_fit_limit(monkeypatch):
    for module in (scalers, reduction):
        monkeypatch.setattr(module, "MAX_FIT_VALUES", 150_000)


def make_view(labels_true, width, center_std):
    rng = np.random.default_rng(0)
    centers = rng.normal(0, center_std, (labels_true.max() + 1, width))
    return centers[labels_true] + rng.normal(size=(len(labels_true), width))


def test_alternating_groups_all_reach_the_fit():
    labels_true = np.arange(1600) % 4
    model = make_estimator(DIVIDE, 4, max_steps=0).fit([make_view(labels_true, 300, 0.4)])
    assert compute_accuracy(labels_true, model.labels_) > 0.99


def test_wide_view_is_not_divided_into_fitted_and_other_rows():
    labels_true = np.random.default_rng(0).permutation(np.repeat(np.arange(5), [120, 80, 50, 30, 20]))
    model = make_estimator(DIVIDE, 5, max_steps=0).fit([make_view(labels_true, 12_000, 0.15)])
    assert compute_accuracy(labels_true, model.labels_) > 0.99


def test_sparse_view_with_missing_cells_is_not_divided_into_fitted_and_other_rows():
    rng = np.random.default_rng(0)
    labels_true = rng.permutation(np.arange(400) % 4)
    view = rng.poisson(0.05 * rng.lognormal(0, 0.6, (4, 4000))[labels_true]).astype(float)
    view[rng.random(view.shape) < 0.01] = np.nan
    model = make_estimator(DIVIDE, 4, max_steps=0).fit([view])
    assert compute_accuracy(labels_true, model.labels_) > 0.99


@pytest.mark.parametrize("is_counts", [False, True])
def test_scaler_centers_all_rows(is_counts):
    rng = np.random.default_rng(0)
    view = rng.poisson(20 * rng.lognormal(size=(400, 1)), (400, 2000)) if is_counts else rng.normal(size=(400, 2000))
    view = np.where(rng.random(view.shape) < 0.1, np.nan, view)
    scaler = scalers.DenseScaler.fit(view, adaptive=True)
    assert scaler.normalize_depth == is_counts
    assert scaler.transform(view, CPU).nanmean(0).abs().max() < 1e-4
