"""The model that fills single cells: a local mean over centroids, and one Gaussian for the residual from it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from divide_fast.data import Array
from divide_fast.impute.centroids import fit_centroids
from divide_fast.linalg.conjugate_gradient import fill_gaussian

MAX_SAMPLE_COUNT = 2048
MAX_VALIDATION_COUNT = 256
_MAX_REFINED_SIZE = 32
_BANDWIDTHS = (0.05, 0.12, 0.3, 0.7, 1.7, 5.0, 30.0)
_SHRINKAGES = (0.003, 0.015, 0.06, 0.2, 0.6, 2.0, 10.0)


@dataclass
class LocalGaussian:
    """A row's local mean is a softmax-weighted mean of `centroids`, by distance over its observed entries.

    The softmax's temperature is `bandwidth` times the squared distance to the nearest centroid. Missing entries get
    the local mean plus the conditional mean of the residual, whose precision matrix is `precision`.
    """

    centroids: Array
    log_counts: Array
    bandwidth: float
    precision: Array

    @classmethod
    def fit(cls, codes: Tensor, observed_mask: Tensor, is_cell: Tensor, rng: np.random.Generator) -> Self:
        """`codes` is zero outside `observed_mask`, and `is_cell` marks its columns that are columns of a view.

        The bandwidth and the covariance's shrinkage minimize the cross-validated error on hidden entries.
        """
        rows = torch.from_numpy(rng.permutation(len(codes))[:MAX_SAMPLE_COUNT])
        codes, observed_mask = codes[rows], observed_mask[rows]
        if not observed_mask.all():
            codes = _complete_linearly(codes, observed_mask)
        # Only cells gain from a second pass: a linear fill leaves curved manifolds, which blurs the centroids.
        if (is_cell & ~observed_mask).any() and is_cell.sum() <= _MAX_REFINED_SIZE:
            codes = cls._fit_completed(codes, observed_mask, is_cell, rng)[1]()
        return cls._fit_completed(codes, observed_mask, is_cell, rng)[0]

    @classmethod
    def _fit_completed(
        cls, codes: Tensor, observed_mask: Tensor, is_cell: Tensor, rng: np.random.Generator
    ) -> tuple[Self, Callable[[], Tensor]]:
        """Return the model, and a function that fills `codes` again without each row's own centroid."""
        centroids, counts, assignments = fit_centroids(codes, MAX_SAMPLE_COUNT, rng)
        hidden_mask = observed_mask & torch.from_numpy(rng.random(codes.shape, np.float32) < 0.2)
        hidden_mask &= is_cell | ~is_cell.any()
        visible_mask = observed_mask & ~hidden_mask

        def compute_held_out_distances(mask: Tensor) -> Tensor:
            distances = _compute_distances(codes, mask, centroids)
            if len(centroids) > 1:  # a new row is no member of any centroid
                distances[torch.arange(len(codes)), assignments] = torch.inf
            return _rescale(distances)

        distances = compute_held_out_distances(visible_mask)
        fold_size = max(1, min(MAX_VALIDATION_COUNT, len(codes) // 3))
        folds = [
            slice(start, start + fold_size) for start in range(0, min(MAX_VALIDATION_COUNT, len(codes)), fold_size)
        ]

        @cache
        def compute_residuals(bandwidth: float) -> tuple[Tensor, Tensor]:
            residuals = codes - _compute_mean(distances, counts.log(), bandwidth, centroids)
            return residuals, residuals.T @ residuals

        @cache
        def compute_error(bandwidth: float, shrinkage: float) -> float:
            (residuals, gram), error = compute_residuals(bandwidth), 0.0
            for fold in folds[:3]:
                targets, visible = residuals[fold], visible_mask[fold]
                precision = _invert((gram - targets.T @ targets) / len(codes), shrinkage)
                filled = fill_gaussian(
                    targets * visible, ~visible, partial(F.linear, weight=precision), max_iterations=15
                )
                error += ((filled - targets).square() * hidden_mask[fold]).sum().item()
            return error

        bandwidth_index, shrinkage_index = _descend(lambda i, j: compute_error(_BANDWIDTHS[i], _SHRINKAGES[j]))
        bandwidth = _BANDWIDTHS[bandwidth_index]
        precision = _invert(compute_residuals(bandwidth)[1] / len(codes), _SHRINKAGES[shrinkage_index])

        def refill() -> Tensor:
            mean = _compute_mean(compute_held_out_distances(observed_mask), counts.log(), bandwidth, centroids)
            return mean + fill_gaussian((codes - mean) * observed_mask, ~observed_mask, lambda x: x @ precision, 15)

        return cls(centroids.numpy(), counts.log().numpy(), bandwidth, precision.numpy()), refill

    def compute_mean(self, codes: Tensor, observed_mask: Tensor) -> Tensor:
        centroids = torch.from_numpy(self.centroids)
        distances = _rescale(_compute_distances(codes, observed_mask, centroids))
        return _compute_mean(distances, torch.from_numpy(self.log_counts), self.bandwidth, centroids)


def _descend(compute_error: Callable[[int, int], float]) -> tuple[int, int]:
    """Return a local minimum on the grid of bandwidth and shrinkage indices, starting from its center."""
    row, column = len(_BANDWIDTHS) // 2, len(_SHRINKAGES) // 2
    while True:
        candidates = [(row, column), (row - 1, column), (row + 1, column), (row, column - 1), (row, column + 1)]
        candidates = [(i, j) for i, j in candidates if 0 <= i < len(_BANDWIDTHS) and 0 <= j < len(_SHRINKAGES)]
        best = min(candidates, key=lambda point: compute_error(*point))
        if best == (row, column):
            return best
        row, column = best


def _complete_linearly(codes: Tensor, observed_mask: Tensor) -> Tensor:
    """Fill the missing entries by a Gaussian whose covariance comes from the pairs of observed entries."""
    weights = observed_mask.to(codes.dtype)
    eigenvalues, eigenvectors = torch.linalg.eigh(codes.T @ codes / (weights.T @ weights).clamp_min(1))
    # The negative eigenvalues measure the sampling noise of the pairwise estimate.
    floor = (-eigenvalues.clamp_max(0).sum() / (eigenvalues < 0).sum().clamp_min(1)).item()
    precision = _invert(eigenvectors * eigenvalues.clamp_min(2 * floor) @ eigenvectors.T, 0.06)
    return fill_gaussian(codes, ~observed_mask, lambda x: x @ precision, max_iterations=10)


def _compute_distances(codes: Tensor, observed_mask: Tensor, centroids: Tensor) -> Tensor:
    observed = codes * observed_mask
    distances = (
        torch.cat([observed, observed_mask.to(codes.dtype)], 1) @ torch.cat([-2 * centroids, centroids.square()], 1).T
    )
    return distances.add_(torch.linalg.vecdot(observed, observed)[:, None])


def _rescale(distances: Tensor) -> Tensor:
    return distances.div_(distances.amin(1, keepdim=True).clamp_min(1e-4))


def _compute_mean(distances: Tensor, log_counts: Tensor, bandwidth: float, centroids: Tensor) -> Tensor:
    # The lower bound keeps the weights out of the subnormal range, where matrix products are slow.
    logits = torch.sub(log_counts + 1 / bandwidth, distances, alpha=1 / bandwidth).clamp_min_(-40)
    return logits.softmax(1) @ centroids


def _invert(covariance: Tensor, shrinkage: float) -> Tensor:
    """Return the inverse of `covariance` after shrinking its off-diagonal entries by 1 / (1 + `shrinkage`)."""
    variances = covariance.diagonal().clamp_min(0)
    system = covariance / (1 + shrinkage)
    system.diagonal().copy_(variances + 0.01 * variances.mean() + 1e-6)
    return torch.cholesky_inverse(torch.linalg.cholesky_ex(system.double()).L).float().contiguous()
