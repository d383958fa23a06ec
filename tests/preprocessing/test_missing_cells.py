"""Filling of NaN cells before the projection."""

import numpy as np
import torch

from divide_fast import DIVIDE
from divide_fast.preprocessing.missing_cells import fill_missing_cells
from tests.helpers.estimator_cases import compute_accuracy, make_estimator


def test_filled_cells_equal_the_conditional_mean():
    rng = np.random.default_rng(0)
    components, shrinkage = np.linalg.qr(rng.normal(size=(12, 4)))[0], np.array([0.95, 0.9, 0.5, 0.1])
    covariance = np.linalg.inv(np.eye(12) - components * shrinkage @ components.T)
    x = np.where(rng.random((20, 12)) < 0.4, np.nan, rng.normal(size=(20, 12)))
    filled = fill_missing_cells(*map(torch.from_numpy, (x, components, shrinkage))).numpy()
    for row, filled_row in zip(x, filled, strict=True):
        observed = ~np.isnan(row)
        expected = covariance[:, observed] @ np.linalg.solve(covariance[observed][:, observed], row[observed])
        np.testing.assert_allclose(filled_row, expected, atol=1e-6)


def test_a_smaller_panel_of_sparse_counts_is_not_a_cluster():
    rng, labels_true = np.random.default_rng(0), np.arange(300) % 3
    counts = rng.poisson(rng.gamma(0.15, 1, (3, 300))[labels_true]).astype(float)
    counts[:150, :100] = np.nan
    counts[:, 200:] *= rng.random((300, 100)) < 0.2
    model = make_estimator(DIVIDE, "auto").fit([counts])
    assert model.preparation_[0].startswith("sparse counts")
    assert compute_accuracy(labels_true, model.labels_) > 0.97
