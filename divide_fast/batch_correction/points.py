"""Point sets with missing views: distances, weighted means and k-means."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from divide_fast.data import Array

KMEANS_ITERATIONS = 8
NO_SHARED_VIEW_DISTANCE = 1e12


@dataclass(frozen=True)
class PointSet:
    """Points whose views are concatenated.

    `values` has shape (..., n_points, n_columns) and is zero in a missing view. `observed` has shape
    (n_points, n_views) and holds 0 or 1. `view_columns` is the indicator matrix of shape (n_views, n_columns).
    """

    values: Tensor
    observed: Tensor
    view_columns: Tensor

    @classmethod
    def from_arrays(cls, values: Array, observed_mask: Array, view_columns: Tensor) -> Self:
        return cls(view_columns.new_tensor(values), view_columns.new_tensor(observed_mask), view_columns)

    def __len__(self) -> int:
        return len(self.observed)

    @property
    def column_mask(self) -> Tensor:
        return self.observed @ self.view_columns

    def select_rows(self, rows: Tensor | slice) -> Self:
        return replace(self, values=self.values[rows], observed=self.observed[rows])

    def subtract_offsets(self, offsets: Tensor) -> Self:
        return replace(self, values=self.values - offsets * self.column_mask)

    def append_points(self, other: Self) -> Self:
        values, observed = torch.cat([self.values, other.values]), torch.cat([self.observed, other.observed])
        return replace(self, values=values, observed=observed)

    def compute_distances(self, other: Self) -> Tensor:
        """Return the squared Euclidean distances, averaged over the views that both points have."""
        distances = self.values @ (-2 * other.values.T)
        distances += self.values.square() @ self.view_columns.T @ other.observed.T
        distances += self.observed @ (self.view_columns @ other.values.square().T)
        shared_counts = self.observed @ other.observed.T
        distances = distances.clamp_(min=0).div_(shared_counts.clamp(min=1))
        return distances.masked_fill_(shared_counts == 0, NO_SHARED_VIEW_DISTANCE)

    def compute_means(self, memberships: Tensor, min_size: int) -> Self:
        """Return one mean per row of `memberships`. A view that fewer than `min_size` members have is missing."""
        sizes = memberships @ self.observed
        observed = (sizes >= min_size).float()
        factors = (observed / sizes.clamp(min=min_size)) @ self.view_columns
        return replace(self, values=memberships @ self.values * factors, observed=observed)

    def compute_mean(self, min_size: int = 1) -> Self:
        return self.compute_means(self.values.new_ones(1, len(self)), min_size)

    def compute_residual_variances(self, centroids: Self) -> Tensor:
        """Return each view's total variance around the nearest centroid, or 0 without degrees of freedom."""
        nearest = centroids.select_rows(self.compute_distances(centroids).argmin(1))
        shared = self.observed * nearest.observed
        sums = ((self.values - nearest.values).square() @ self.view_columns.T * shared).sum(0)
        degrees_of_freedom = shared.sum(0) - centroids.observed.sum(0)
        return torch.where(degrees_of_freedom > 0, sums / degrees_of_freedom, 0)


def compute_centroids(points: PointSet, count: int, min_size: int, seed: int) -> PointSet:
    """Return up to `count` k-means centroids. Each view of a centroid is a mean of at least `min_size` points."""
    # Sorting makes the seeding independent of the row order.
    points = points.select_rows(points.values.sum(1).argsort())
    centroids = _seed_centroids(points, count, seed)
    for iteration in range(KMEANS_ITERATIONS):
        nearest = points.compute_distances(centroids).argmin(1)
        memberships = (nearest == torch.arange(len(centroids), device="cpu")[:, None]).float()
        # The last two iterations reassign the members of undersized clusters.
        centroids = points.compute_means(memberships, min_size if iteration >= KMEANS_ITERATIONS - 2 else 1)
        if not centroids.observed.any():
            return points.compute_mean(min_size)
        centroids = centroids.select_rows(centroids.observed.any(1))
    return centroids


def _seed_centroids(points: PointSet, count: int, seed: int) -> PointSet:
    """Run k-means++ seeding, with a preference for the points that have the most views."""
    generator = torch.Generator().manual_seed(seed)
    view_counts = points.observed.sum(1)
    priorities = (view_counts / view_counts.max().clamp(min=1)) ** 8
    distances = points.compute_distances(points)
    nearest_distances = torch.full_like(priorities, NO_SHARED_VIEW_DISTANCE)
    indices = []
    for _ in range(count):
        indices.append(torch.multinomial(nearest_distances * priorities + 1e-20, 1, generator=generator))
        nearest_distances = nearest_distances.minimum(distances[indices[-1][0]])
    return points.select_rows(torch.cat(indices))
