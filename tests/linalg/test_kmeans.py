"""Batched k-means against scikit-learn and against known clusters."""

import numpy as np
import pytest
import torch
from sklearn.cluster import KMeans
from sklearn.metrics import adjusted_rand_score

from divide_fast.linalg.kmeans import run_kmeans
from divide_fast.ops import kmeans


def make_blobs(sample_count, k, feature_count, distance):
    rng = np.random.default_rng(0)
    labels_true = np.arange(sample_count) % k
    points = distance * rng.normal(size=(k, feature_count))[labels_true]
    return torch.from_numpy(points + rng.normal(size=points.shape)).float(), labels_true


@pytest.mark.parametrize("has_kernel", [True, False])
def test_weighted_lloyd_iterations_match_scikit_learn(isa, monkeypatch, has_kernel):
    if not has_kernel:
        monkeypatch.setattr(kmeans, "extension", None)
    points, _ = make_blobs(500, 6, 5, 1.5)
    weights = torch.rand(500, generator=torch.Generator().manual_seed(0))
    initial_centers = points[:14].view(2, 7, 5) + 100
    runs = run_kmeans(points + 100, 7, 0, initial_centers=initial_centers, weights=weights)
    for labels, centers, inertia, init in zip(*runs, initial_centers, strict=True):
        expected = KMeans(7, init=init.numpy(), n_init=1).fit(points.numpy() + 100, sample_weight=weights.numpy())
        np.testing.assert_array_equal(labels, expected.labels_)
        np.testing.assert_allclose(centers, expected.cluster_centers_, atol=1e-3)
        assert inertia == pytest.approx(expected.inertia_, rel=1e-4)


@pytest.mark.parametrize("k", [1, 9, 300])
def test_every_run_recovers_separated_clusters(k):
    points, labels_true = make_blobs(3000, k, 32, 5.0)
    for labels in run_kmeans(points, k, 0, run_count=3).labels:
        assert adjusted_rand_score(labels_true, labels) > 0.99


def test_empty_clusters_are_relocated():
    points, labels_true = make_blobs(90, 3, 8, 10.0)
    initial_centers = torch.stack([points[0], points[1], points[0] + 1000])
    assert adjusted_rand_score(labels_true, run_kmeans(points, 3, 0, initial_centers=initial_centers).labels[0]) == 1


def test_more_clusters_than_distinct_points_gives_finite_centers():
    runs = run_kmeans(torch.eye(3).repeat(20, 1), 40, 0, run_count=2)
    assert runs.centers.isfinite().all()
    assert runs.inertia.max() < 1e-4
