"""Conformal p-values for the hypothesis that a sample comes from the distribution of the training samples."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy.special import ndtr, ndtri

from divide_fast.data import Array, View
from divide_fast.diagnostics.subsampling import sample_observed_rows
from divide_fast.diagnostics.view_space import MIN_AGGREGATE_SIZE, SparseColumnScaler, ViewSpace

MAX_ROWS = 3072
FOLD_COUNT = 4
MIN_CALIBRATION_ROWS = 400
"""Further folds are held out in turn until a view has this many calibration samples, or the folds run out."""
QUANTILE_COUNT = 64


@dataclass
class ViewOutlierModel:
    """Maps the distances in `space`, summed with `weights`, to normal scores through held-out `quantiles`."""

    space: ViewSpace
    weights: Array
    quantiles: Array
    normal_scores: Array

    @classmethod
    def fit(cls, space: ViewSpace, held_out_distances: Array) -> Self:
        # Sparse rows have unit norm, so their direction says more than their distance.
        weights: Array = np.array([1, 3 if isinstance(space.scaler, SparseColumnScaler) else 1])
        weights = weights / held_out_distances.std(0).clip(0.02) / weights.sum()
        row_count = len(held_out_distances)
        limit = ndtri(1 - 1 / (row_count + 1))
        normal_scores = np.linspace(-limit, limit, QUANTILE_COUNT)
        return cls(space, weights, np.quantile(held_out_distances @ weights, ndtr(normal_scores)), normal_scores)

    def compute_normal_scores(self, distances: Array) -> Array:
        values = distances @ self.weights
        # The margin keeps rounding from moving a repeated value across a step of the quantiles.
        return np.interp(values - 1e-2, self.quantiles, self.normal_scores) + (values - self.quantiles[-1]).clip(0)


@dataclass
class OutlierModel:
    """Scores a sample by the sum of its views' normal scores, standardized for the views that it has.

    `correlations` is between the views' normal scores. `calibration_scores` are the sorted scores of training samples
    under models that were fitted without them. A view with too few samples, or no variation, has no model.
    """

    view_models: list[ViewOutlierModel | None]
    correlations: Array
    calibration_scores: Array

    @classmethod
    def fit(cls, views: Sequence[View], observed_mask: Array, seed: int, batch_codes: Array | None = None) -> Self:
        rng = np.random.default_rng(seed)
        rows_per_view = sample_observed_rows(observed_mask, MAX_ROWS, rng)
        sampled_rows = np.unique(np.concatenate(rows_per_view))
        folds = rng.permutation(len(sampled_rows)) % FOLD_COUNT
        normal_scores = np.full((len(sampled_rows), len(views)), np.nan)
        view_models = []
        for index, (view, rows) in enumerate(zip(views, rows_per_view, strict=True)):
            positions = np.searchsorted(sampled_rows, rows)
            model, normal_scores[positions, index] = _cross_fit(view, rows, folds[positions], batch_codes, rng)
            view_models.append(model)

        is_scored = ~np.isnan(normal_scores)
        normal_scores = np.nan_to_num(normal_scores)
        # The added count shrinks the correlation of views that rarely occur together.
        correlations = (normal_scores.T @ normal_scores / (is_scored.T @ is_scored.astype(float) + 1)).clip(0, 1)
        np.fill_diagonal(correlations, 1)
        self = cls(view_models, correlations, np.empty(0, np.float32))
        is_expected = observed_mask[sampled_rows] & self._get_modeled_views()
        is_held_out = (is_scored == is_expected).all(1) & is_scored.any(1)
        is_held_out = is_held_out if is_held_out.sum() >= is_scored.any(1).sum() / 4 else is_scored.any(1)
        self.calibration_scores = np.sort(self._combine(normal_scores[is_held_out], is_scored[is_held_out]))
        return self

    def compute_scores(
        self,
        views: Sequence[View],
        observed_mask: Array,
        batch_codes: Array | None = None,
        device: torch.device | str = "cpu",
    ) -> Array:
        """Return an outlier score per sample, about N(0, 1) for samples from the training distribution.

        A batch code beyond those of the fit marks a new batch, which is centered on its own mean.
        """
        is_scored = observed_mask & self._get_modeled_views()
        normal_scores = np.zeros(is_scored.shape, np.float32)
        for index, model in enumerate(self.view_models):
            rows = np.flatnonzero(is_scored[:, index])
            if model is not None and len(rows):
                distances = model.space.compute_distances(views[index], rows, get_codes(batch_codes, rows), device)
                normal_scores[rows, index] = model.compute_normal_scores(distances)
        return self._combine(normal_scores, is_scored)

    def compute_p_values(self, scores: Array) -> Array:
        """Return the fraction of calibration scores that are at least as large, counting the sample's own."""
        count = len(self.calibration_scores)
        return (1 + count - np.searchsorted(self.calibration_scores, scores - 1e-4)) / (1 + count)

    def project_views(
        self, views: Sequence[View], observed_mask: Array, rows: Array, batch_codes: Array | None = None
    ) -> tuple[list[Array], Array]:
        """Return each view's component scores at `rows`, and the mask of those that exist. The others are 0."""
        is_scored = observed_mask[rows] & self._get_modeled_views()
        features = []
        for view, model, is_observed in zip(views, self.view_models, is_scored.T, strict=True):
            features.append(np.zeros((len(rows), 0 if model is None else model.space.components.shape[1]), np.float32))
            if model is not None and is_observed.any():
                observed_rows = rows[is_observed]
                features[-1][is_observed] = model.space.project(
                    view, observed_rows, get_codes(batch_codes, observed_rows)
                )
        return features, is_scored

    def _get_modeled_views(self) -> Array:
        return np.array([model is not None for model in self.view_models])

    def _combine(self, normal_scores: Array, is_scored: Array) -> Array:
        indicators = is_scored.astype(np.float32)
        variances = np.einsum("ij,ij->i", indicators @ self.correlations.astype(np.float32), indicators)
        return (normal_scores.sum(1) / np.sqrt(variances.clip(1))).astype(np.float32)


def get_codes(batch_codes: Array | None, rows: Array) -> Array:
    """Return the batch codes at `rows`; -1 stands for no batch."""
    return np.full(len(rows), -1) if batch_codes is None else batch_codes[rows].astype(np.int64)


def _cross_fit(
    view: View, rows: Array, folds: Array, batch_codes: Array | None, rng: np.random.Generator
) -> tuple[ViewOutlierModel | None, Array]:
    """Return the view's model, and the held-out normal score of each of `rows`, NaN where it was not held out.

    The model is that of the first fold, so that it has seen as many samples as those that calibrate it.
    """
    block, codes = view[rows], get_codes(batch_codes, rows)
    batch_count = 0 if batch_codes is None else int(batch_codes.max()) + 1
    distances = np.full((len(rows), 2), np.nan)
    spaces = []
    for fold in np.unique(folds):
        held_out, training = np.flatnonzero(folds == fold), np.flatnonzero(folds != fold)
        if len(training) < MIN_AGGREGATE_SIZE or np.isfinite(distances[:, 0]).sum() >= MIN_CALIBRATION_ROWS:
            continue
        if (space := ViewSpace.fit(block[training], codes[training], batch_count, rng)) is not None:
            spaces.append(space)
            distances[held_out] = space.compute_distances(block, held_out, codes[held_out], "cpu")
    if not spaces:
        return None, distances[:, 0]
    model = ViewOutlierModel.fit(spaces[0], distances[np.isfinite(distances[:, 0])])
    return model, model.compute_normal_scores(distances)
