"""Joint refinement of the batches' translations, by expectation maximization of a Gaussian mixture.

Registration matches a few centroids of one batch at a time. That finds the right groups, but is imprecise where they
overlap or samples are few. Here a sample is its component's mean, plus its batch's offset, plus noise. Each batch has
its own mixing proportions, so the offsets do not depend on the class proportions.
"""

from collections.abc import Sequence
from functools import reduce

import numpy as np
import torch
from torch import Tensor

from divide_fast.batch_correction.points import PointSet, compute_centroids
from divide_fast.batch_correction.registration import compute_softmin
from divide_fast.linalg.pca import compute_principal_components

MIN_COMPONENTS, MAX_COMPONENTS = 6, 24
MAX_AXES_PER_VIEW = 12
MAX_SEEDING_ROWS = 1024
RUN_COUNT = 4
ITERATION_COUNT = 20
OFFSET_RIDGE = 0.5
"""The number of samples that the prior of a zero offset is worth. It keeps an unidentifiable offset at zero."""
PROPORTION_PRIOR = 1.0
"""The number of samples per component with which the pooled proportions count in each batch."""


def estimate_residual_offsets(batches: Sequence[PointSet], seed: int) -> Tensor:
    """Return the remaining offset of each roughly aligned batch, as the mean of several runs."""
    points = reduce(PointSet.append_points, batches)
    codes = torch.from_numpy(np.arange(len(batches)).repeat([len(batch) for batch in batches]))
    centered = reduce(
        PointSet.append_points, (batch.subtract_offsets(batch.compute_mean().values) for batch in batches)
    )
    axes, axis_views = _compute_leading_axes(centered)
    reduced = PointSet(points.values @ axes, points.observed, axis_views)
    component_count = int(np.clip(0.6 * len(points) ** 0.5, MIN_COMPONENTS, MAX_COMPONENTS))
    memberships = (_fit_memberships(reduced, codes, component_count, seed + run) for run in range(RUN_COUNT))
    return torch.stack([_fit_means(points, codes, weights)[1] for weights in memberships]).mean(0)


def _compute_leading_axes(centered: PointSet) -> tuple[Tensor, Tensor]:
    """Return the leading principal axes of every view as columns, and their indicator matrix by view."""
    blocks = []
    for columns in centered.view_columns.bool():
        values = centered.values[:, columns]
        blocks.append(compute_principal_components(values, min(MAX_AXES_PER_VIEW, *values.shape), 0)[1])
    return torch.block_diag(*blocks), torch.block_diag(*(torch.ones_like(block[:1]) for block in blocks))


def _fit_memberships(points: PointSet, codes: Tensor, component_count: int, seed: int) -> Tensor:
    """Return each point's posterior probabilities of the components. `codes` are the points' batch indices."""
    seeding_points = points.select_rows(points.values.sum(1).argsort()[:: 1 + len(points) // (MAX_SEEDING_ROWS + 1)])
    centroids = compute_centroids(seeding_points, component_count, 1, seed)
    memberships = torch.nn.functional.one_hot(points.compute_distances(centroids).argmin(1), len(centroids)).float()
    column_mask, value_counts = points.column_mask, points.observed.sum(0) * points.view_columns.sum(1)
    for _ in range(ITERATION_COUNT):
        means, offsets = _fit_means(points, codes, memberships)
        values = points.values - offsets[codes] * column_mask
        squares = values.square().sum(0) - (memberships.T @ column_mask * means.square()).sum(0)
        variances = (points.view_columns @ squares / value_counts.clamp(min=1)).clamp(min=1e-6)
        weighted_means = means * (variances.reciprocal() @ points.view_columns)
        costs = column_mask @ (weighted_means * means / 2).T - values @ weighted_means.T
        counts = _sum_by_batch(memberships, codes) + PROPORTION_PRIOR * len(means) * memberships.mean(0)
        memberships = compute_softmin(costs - counts.log()[codes])
    return memberships


def _fit_means(points: PointSet, codes: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor]:
    """Return the components' means and the batches' offsets, by least squares with the offsets eliminated."""
    component_sums, batch_sums = memberships.T @ points.values, _sum_by_batch(points.values, codes)
    means, offsets = torch.empty_like(component_sums), torch.empty_like(batch_sums)
    for observed, columns in zip(points.observed.T, points.view_columns.bool(), strict=True):
        counts = _sum_by_batch(memberships * observed[:, None], codes).double()
        sizes = counts.sum(1, keepdim=True) + OFFSET_RIDGE
        sums = batch_sums[:, columns].double()
        normal_matrix = (counts.sum(0) + 1e-6).diag() - counts.T @ (counts / sizes)
        solution = torch.linalg.solve(normal_matrix, component_sums[:, columns] - counts.T @ (sums / sizes))
        means[:, columns], offsets[:, columns] = solution.float(), ((sums - counts @ solution) / sizes).float()
    return means, offsets


def _sum_by_batch(values: Tensor, codes: Tensor) -> Tensor:
    return values.new_zeros(int(codes[-1]) + 1, values.shape[1]).index_add_(0, codes, values)
