"""Centroids of small groups of similar samples, which the imputer stores in place of single samples."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

MIN_GROUP_SIZE = 3
"""The least number of samples that a stored value averages."""


class Centroids(NamedTuple):
    means: Tensor
    counts: Tensor
    assignments: Tensor


def fit_centroids(points: Tensor, max_count: int, rng: np.random.Generator) -> Centroids:
    """Run two k-means iterations from random rows, dissolving groups of fewer than MIN_GROUP_SIZE rows."""
    count = max(1, min(max_count, len(points) // MIN_GROUP_SIZE))
    means = points[torch.from_numpy(rng.choice(len(points), count, replace=False))]
    for min_size in (2, MIN_GROUP_SIZE):
        scores = torch.addmm(torch.linalg.vecdot(means, means) / -2, points, means.T)
        assignments = torch.from_numpy(scores.numpy().argmax(1))
        counts = torch.bincount(assignments, minlength=len(means))
        is_kept = counts >= min_size
        is_kept[counts.argmax()] = True
        is_moved = ~is_kept[assignments]
        assignments[is_moved] = scores[is_moved].masked_fill_(~is_kept, -torch.inf).argmax(1)
        assignments = (is_kept.cumsum(0) - 1)[assignments]
        counts = torch.bincount(assignments).to(points.dtype)
        means = points.new_zeros(len(counts), points.shape[1]).index_add_(0, assignments, points) / counts[:, None]
    return Centroids(means, counts, assignments)
