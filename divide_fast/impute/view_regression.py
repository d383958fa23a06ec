"""Prediction of a missing view's code from the codes of the other views."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import Array
from divide_fast.impute.centroids import MIN_GROUP_SIZE, fit_centroids
from divide_fast.linalg.conjugate_gradient import solve_masked

MAX_LANDMARK_COUNT = 384
MAX_TOTAL_EXAMPLE_COUNT = 12288


@dataclass
class ViewRegression:
    """A Gaussian with `covariance` completes any pattern of views; a kernel ridge regression per view corrects it.

    Each view's codes have a total variance of 1. Saved models depend on the constants in `complete` and
    `_compute_features`.
    """

    code_sizes: list[int]
    covariance: Array
    landmarks: list[Array]
    coefficients: list[Array]

    @classmethod
    def fit(cls, codes: Tensor, view_mask: Tensor, code_sizes: list[int], rng: np.random.Generator) -> Self:
        """`codes` holds the views side by side, with zeros where `view_mask`, of shape (n, n_views), is False."""
        column_views = _get_column_views(code_sizes)
        pair_counts = (view_mask.T.float() @ view_mask.float()).clamp_min(1)[column_views][:, column_views]
        eigenvalues, eigenvectors = torch.linalg.eigh(codes.T @ codes / pair_counts)
        self = cls(code_sizes, (eigenvectors * eigenvalues.clamp_min(0) @ eigenvectors.T).numpy(), [], [])
        for view_index in range(len(code_sizes)):
            is_own = column_views == view_index
            rows = (view_mask[:, view_index] & (view_mask.sum(1) > 1)).nonzero()[:, 0]
            rows = rows[torch.from_numpy(rng.permutation(len(rows))[: MAX_TOTAL_EXAMPLE_COUNT // len(code_sizes)])]
            if len(rows) < MIN_GROUP_SIZE or is_own.all():
                self.landmarks.append(np.zeros((0, int((~is_own).sum())), np.float32))
                self.coefficients.append(np.zeros((0, code_sizes[view_index]), np.float32))
                continue
            other_mask = view_mask[rows] & (torch.arange(len(code_sizes)) != view_index)
            other_codes = self.complete(
                codes[rows], other_mask, needed_mask=torch.arange(len(code_sizes)) != view_index
            )[:, ~is_own]
            self.landmarks.append(
                fit_centroids(other_codes[: 4 * MAX_LANDMARK_COUNT], MAX_LANDMARK_COUNT, rng).means.numpy()
            )
            features = self._compute_features(other_codes, view_index)
            self.coefficients.append(_fit_ridge_gcv(features, codes[rows][:, is_own]).numpy())
        return self

    def complete(self, codes: Tensor, view_mask: Tensor, needed_mask: Tensor) -> Tensor:
        """Return `codes` with the views outside `view_mask` set to their conditional means, in rows that need it."""
        rows = (needed_mask & ~view_mask).any(1)
        mask = view_mask[rows][:, _get_column_views(self.code_sizes)]
        covariance = torch.from_numpy(self.covariance)
        penalties = (
            0.2 * (mask * covariance.diagonal()).sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp_min(1) + 1e-9
        )
        solution = solve_masked(lambda x: (x @ covariance).addcmul_(penalties, x), codes[rows], mask)
        return codes.index_put((rows,), torch.where(mask, codes[rows], solution @ covariance))

    def predict(self, codes: Tensor, view_mask: Tensor) -> Tensor:
        """Return `codes` with the views outside `view_mask` replaced by their predictions."""
        column_views = _get_column_views(self.code_sizes)
        # A row that lacks one view has all the inputs of that view's regression.
        completed = self.complete(codes, view_mask, needed_mask=(~view_mask).sum(1, keepdim=True) > 1)
        result = codes.clone()
        for view_index, view_codes in enumerate(result.split(self.code_sizes, 1)):
            rows = ~view_mask[:, view_index]
            features = self._compute_features(completed[rows][:, column_views != view_index], view_index)
            view_codes[rows] = features @ torch.from_numpy(self.coefficients[view_index])
        return result

    def _compute_features(self, other_codes: Tensor, view_index: int) -> Tensor:
        landmarks, view_count = torch.from_numpy(self.landmarks[view_index]), len(self.code_sizes)
        if not len(landmarks):
            return other_codes[:, :0]
        distances = torch.addmm(torch.linalg.vecdot(landmarks, landmarks), other_codes, landmarks.T, alpha=-2)
        distances += torch.linalg.vecdot(other_codes, other_codes)[:, None]
        kernel = distances.clamp_min_(0).mul_(2 / (view_count - 1)).add_(1).reciprocal_()
        return torch.cat([kernel, other_codes / view_count**0.5, other_codes.new_ones(len(other_codes), 1)], 1)


def _get_column_views(code_sizes: list[int]) -> Tensor:
    return torch.from_numpy(np.repeat(np.arange(len(code_sizes)), code_sizes))


def _fit_ridge_gcv(features: Tensor, targets: Tensor) -> Tensor:
    """Return ridge coefficients for the penalty with the least generalized cross-validation error."""
    features, targets = features.double(), targets.double()
    eigenvalues, eigenvectors = torch.linalg.eigh(features.T @ features)
    moments = eigenvectors.T @ (features.T @ targets)
    inverses = 1 / (eigenvalues.clamp_min(0) + torch.logspace(-4, 4, 17, dtype=torch.float64)[:, None])
    errors = targets.square().sum() - (2 - eigenvalues * inverses) * inverses @ moments.square().sum(1)
    residual_degrees = (len(features) - 1.2 * (eigenvalues * inverses).sum(1)).clamp_min(1e-9)
    return (eigenvectors * inverses[(errors / residual_degrees**2).argmin()] @ moments).float()
