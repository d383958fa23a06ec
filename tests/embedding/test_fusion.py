"""Imputation of missing views in feature space, and the expected benefit of training."""

import numpy as np
import pytest
import torch

from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.embedding.training_benefit import MIN_BENEFIT, estimate_training_benefit
from tests.helpers.estimator_cases import make_multiview_blobs


def to_features(views):
    return [torch.from_numpy((x - x.mean(0)) / x.var(0).sum() ** 0.5).float() for x in views]


def fill_second_view(views, is_missing):
    mask = np.column_stack([np.ones_like(is_missing), ~is_missing])
    observed = [views[0], views[1] * torch.from_numpy(mask[:, 1:])]
    filled = RidgeViewImputer.fit(observed, mask, np.ones(2), seed=0)(observed, mask)
    return filled[is_missing, views[0].shape[1] :] * 2**0.5


def test_a_view_is_predicted_with_more_clusters_than_dimensions():
    views = to_features(make_multiview_blobs(1200, 30, (4, 20), distance=20)[0])
    is_missing = np.arange(1200) % 4 == 0
    assert (fill_second_view(views, is_missing) - views[1][is_missing]).square().sum(1).mean() < 0.2


def test_a_view_is_not_invented_for_a_cluster_that_never_has_it():
    views, labels = make_multiview_blobs(400, 4, (16, 16), distance=3)
    assert fill_second_view(to_features(views), labels == 0).abs().max() < 0.01


@pytest.mark.parametrize(
    ("distance", "weights", "expected"), [(0.3, [1, 1], 1), (3, [1, 1], MIN_BENEFIT), (0.3, [1, 0.02], MIN_BENEFIT)]
)
def test_training_counts_only_for_overlapping_clusters_in_several_views(distance, weights, expected):
    views, mask = to_features(make_multiview_blobs(300, 4, (16, 16), distance)[0]), np.ones((300, 2), bool)
    view_imputer = RidgeViewImputer.fit(views, mask, np.array(weights), seed=0)
    assert estimate_training_benefit(views, mask, view_imputer, seed=0) == expected


def test_clusters_with_disjoint_views_are_not_linked_by_extrapolation():
    """Regression on the one paired cluster maps its opposite in one view to its opposite in the other."""
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    views = [np.where(labels[:, None] == 0, 1, -1) * 0.25 + 0.1 * rng.normal(size=(300, 16)) for _ in range(2)]
    mask = np.column_stack([labels != 2, labels != 1])
    observed = [
        torch.from_numpy(x * is_observed[:, None]).float() for x, is_observed in zip(views, mask.T, strict=True)
    ]
    filled = RidgeViewImputer.fit(observed, mask, np.ones(2), seed=0)(observed, mask)
    assert filled[labels == 1, 16:].abs().max() < 0.01
