"""The measure that fades out whitening and training."""

import numpy as np
import torch

from divide_fast.cluster import compactness


def test_many_separate_clusters_are_compact_despite_a_modest_silhouette(monkeypatch):
    rng, labels = np.random.default_rng(0), np.arange(640) % 16
    points = torch.from_numpy(8.3 * np.eye(16, 60)[labels] + rng.normal(size=(640, 60))).float()
    assert compactness.measure_compactness(points, 0) > 0.9
    monkeypatch.setattr(compactness, "MANY_CLUSTER_COUNT", 100)
    assert compactness.measure_compactness(points, 0) < 0.6


def test_one_gaussian_is_not_compact():
    assert (
        compactness.measure_compactness(torch.from_numpy(np.random.default_rng(0).normal(size=(640, 8))).float(), 0)
        == 0
    )


def test_a_coarse_division_is_compact_only_without_subgroups():
    rng = np.random.default_rng(0)
    offsets = 9 * np.eye(2, 12)[np.arange(720) % 2]
    subgroups = rng.normal(size=(120, 12))[np.arange(720) % 120] + 0.3 * rng.normal(size=(720, 12))
    assert compactness.measure_compactness(torch.from_numpy(offsets + rng.normal(size=(720, 12))).float(), 0) == 1
    assert compactness.measure_compactness(torch.from_numpy(offsets + subgroups).float(), 0) == 0


def test_slices_of_a_dominant_factor_are_not_compact(monkeypatch):
    rng = np.random.default_rng(0)
    points = torch.from_numpy(rng.normal(0, 5, (640, 1)) + rng.normal(size=(640, 20))).float()
    assert compactness.measure_compactness(points, 0) == 0
    monkeypatch.setattr(compactness, "BOUNDARY_DENSITY_RANGE", (10, 11))
    assert compactness.measure_compactness(points, 0) == 1
