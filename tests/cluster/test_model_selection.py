"""The choice of the number of clusters."""

import numpy as np
import pytest
import torch
from sklearn.datasets import make_circles, make_moons

from divide_fast.cluster.model_selection import score_cluster_counts


@pytest.mark.parametrize(("k", "distance", "width"), [(2, 2.5, 2), (4, 4, 30), (9, 5, 20)])
def test_overlapping_gaussians_get_their_count(k, distance, width):
    for seed in range(3):
        points = distance * np.eye(k, width)[np.arange(900) % k] + np.random.default_rng(seed).normal(size=(900, width))
        scores = score_cluster_counts(torch.from_numpy(points).float(), np.ones(900, bool))
        assert max(scores, key=scores.get) == k


@pytest.mark.parametrize("row_count", [500, 2000])
@pytest.mark.parametrize(
    "make_shapes", [lambda n, **kwargs: make_circles(n, factor=0.5, **kwargs), make_moons], ids=["circles", "moons"]
)
def test_curved_clusters_are_not_sliced(make_shapes, row_count):
    for seed in range(3):
        points = make_shapes(row_count, noise=0.05, random_state=seed)[0]
        scores = score_cluster_counts(torch.from_numpy(points).float(), np.ones(row_count, bool))
        assert max(scores, key=scores.get) == 2
