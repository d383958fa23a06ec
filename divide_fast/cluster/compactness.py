"""A quick measure of how clearly points already form clusters."""

import numpy as np
import torch
from torch import Tensor

from divide_fast.cluster.hierarchy import build_tree, cut_tree
from divide_fast.cluster.knn_graph import average_by_label
from divide_fast.cluster.silhouette import compute_silhouette
from divide_fast.data import Array, sample_row_indices
from divide_fast.linalg.dense import decompose_symmetric
from divide_fast.linalg.neighbors import find_nearest
from divide_fast.tensors import to_array, to_tensor

SAMPLE_COUNT = 768
CLUSTER_COUNTS = (2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26, 32, 48, 64)
SILHOUETTE_RANGE = (0.28, 0.38)
DISTANCE_RATIO_RANGE = (0.75, 0.85)
BOUNDARY_DENSITY_RANGE = (0.5, 0.8)
WINDOW_WIDTH = 0.15
"""The width of the counting windows, as a fraction of the distance between two cluster centers."""
MANY_CLUSTER_COUNT = 8


def measure_compactness(points: Tensor, seed: int) -> float:
    """Return 1 if a cut of a Ward tree gives compact clusters, falling to 0 as its silhouette does.

    A heavy tail alone gives a high silhouette. Each cluster must therefore hold nearly all of its points' neighbors,
    and the more so the more lopsided the cut is. The nearest of many clusters is close, which lowers the silhouette, so
    a cut into many clusters that separates almost no neighbors is credited with the width of SILHOUETTE_RANGE.
    A coarse division whose clusters have structure of their own does not count, nor do slices of one dominant
    continuous factor, such as overall size, which have no drop in density between them.
    """
    points = points[to_tensor(sample_row_indices(len(points), seed, SAMPLE_COUNT), points.device)]
    if len(points) < 8:
        return 1.0
    tree, neighbors = build_tree(points, "ward"), to_array(find_nearest(points, points, 4)[1][:, 1:])
    silhouettes, densities, cuts = [], [], []
    for k in (k for k in CLUSTER_COUNTS if 4 * k <= len(points)):
        labels = cut_tree(tree, k)
        is_internal = (labels[neighbors] == labels[:, None]).mean(1)
        internal_fractions = np.bincount(labels, is_internal) / np.bincount(labels)
        largest_fraction = np.bincount(labels).max() / len(labels)
        required_fraction = np.interp(largest_fraction, (0.7, 0.9), (0.9, 0.98))
        if internal_fractions.min() >= required_fraction and largest_fraction < 0.96:
            credit = float(np.ptp(SILHOUETTE_RANGE)) if k >= MANY_CLUSTER_COUNT and is_internal.mean() > 0.993 else 0.0
            label_tensor = to_tensor(labels, points.device)
            silhouettes.append(compute_silhouette(points, label_tensor, k) + credit)
            densities.append(compute_boundary_density(points, label_tensor, k))
            cuts.append(labels)
    if not cuts:
        return 0.0
    scores = np.interp(to_array(torch.stack(silhouettes)), SILHOUETTE_RANGE, (0, 1))
    scores *= np.interp(to_array(torch.stack(densities)), BOUNDARY_DENSITY_RANGE, (1, 0))
    if not scores.any():
        return 0.0
    finest = cuts[np.flatnonzero(scores >= scores.max() / 2)[-1]]
    return float(scores.max() * np.interp(compute_distance_ratio(points, finest, seed), DISTANCE_RATIO_RANGE, (0, 1)))


def compute_boundary_density(points: Tensor, labels: Tensor, k: int) -> Tensor:
    """Return the density halfway to the nearest other cluster, relative to that at the own center.

    It is 1 for slices of uniform data, and about 0.4 for Gaussian clusters that are 4 standard deviations apart.
    """
    centers = average_by_label(points, labels, k)[0]
    nearest = find_nearest(points, centers, 2)[1]
    axes = centers[nearest[:, 0].where(nearest[:, 0] != labels, nearest[:, 1])] - centers[labels]
    positions = ((points - centers[labels]) * axes).sum(1) / axes.square().sum(1).clamp_min(1e-30)
    return (positions > 0.5 - WINDOW_WIDTH).sum() / (((positions > 0) & (positions < WINDOW_WIDTH)).sum() + 1)


def compute_distance_ratio(points: Tensor, labels: Array, seed: int) -> float:
    """Return the mean neighbor distance over that after permuting each principal component within the clusters.

    It is about 1 if the clusters hold only noise, and lower if they hold subgroups or curved shapes.
    """
    order = np.argsort(labels, kind="stable")
    points, labels = points[to_tensor(order, points.device)], labels[order]
    label_tensor = to_tensor(labels, points.device)
    residuals = points - average_by_label(points, label_tensor, int(labels[-1]) + 1)[0][label_tensor]
    rotated = points @ decompose_symmetric(residuals.T @ residuals)[1]
    permutations = np.argsort(labels[:, None] + np.random.default_rng(seed).random(rotated.shape), 0)
    permuted = rotated.gather(0, to_tensor(permutations, points.device))
    actual, expected = (find_nearest(x, x, 4)[0][:, -1].sqrt().mean() + 1e-3 for x in (rotated, permuted))
    return float(actual / expected)
