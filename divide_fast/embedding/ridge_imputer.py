"""Imputation of missing views in the preprocessed feature space."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import Array, sample_rows_per_view
from divide_fast.embedding.prototypes import ViewPrototypes
from divide_fast.linalg.dense import fit_ridge
from divide_fast.tensors import concatenate_weighted, normalize_rows, to_array, to_tensor

MAX_ROWS = 4096
NORM_EPSILON = 0.25
PROTOTYPE_FRACTION = 0.65


@dataclass
class RidgeViewImputer:
    """`coefficients[v]` predicts view v from the weighted concatenation of the other views.

    A prediction is scaled by `output_scale` / sqrt(squared norm + `norm_epsilon`). That restores the norm of a typical
    one, and leaves a weak one near zero. It is then blended with that of the `prototypes`, which can
    tell apart more clusters than a view has dimensions.
    """

    weights: Array
    coefficients: list[Array]
    norm_epsilon: float = 0.01
    output_scale: float = 1.0
    prototypes: ViewPrototypes | None = None

    @classmethod
    def fit(cls, views: Sequence[Tensor], mask: Array, weights: Array, seed: int) -> Self:
        rows = sample_rows_per_view(mask, seed, MAX_ROWS)
        views, mask = [x[to_tensor(rows, x.device)] for x in views], mask[rows]
        self = cls(weights, [], NORM_EPSILON, (1 + NORM_EPSILON) ** 0.5)
        for v, paired_mask in enumerate(mask.T & (mask.sum(1) > 1)):
            paired_rows = to_tensor(np.flatnonzero(paired_mask), views[v].device)
            inputs = self._concatenate_others(views, v, paired_rows)
            coefficients = fit_ridge(inputs, views[v][paired_rows])
            mean_squared_norm = (inputs @ coefficients).square().sum() / max(1, len(inputs))
            self.coefficients.append(to_array(coefficients * mean_squared_norm.clamp_min(0.04).rsqrt()))
        self.prototypes = ViewPrototypes.fit(self._fill(views, mask), mask, weights, seed) if len(views) > 1 else None
        return self

    def __call__(self, views: Sequence[Tensor], mask: Array) -> Tensor:
        """Return the weighted concatenation of the views, with missing rows imputed."""
        return concatenate_weighted(self._fill(views, mask), self.weights)

    def _fill(self, views: Sequence[Tensor], mask: Array) -> list[Tensor]:
        filled = list(views)
        if mask.all():
            return filled
        if self.prototypes:
            distances, typical_distances = self.prototypes.compute_distances(views, mask, self.weights)
        for v in np.flatnonzero(~mask.all(0)).tolist():
            rows = to_tensor(np.flatnonzero(~mask[:, v]), views[v].device)
            predictions = self._concatenate_others(views, v, rows) @ to_tensor(self.coefficients[v], rows.device)
            predictions = normalize_rows(predictions, self.norm_epsilon, self.output_scale)
            if self.prototypes:
                local, reliability = self.prototypes.predict(distances[rows], typical_distances[rows], v)
                predictions = predictions.lerp(local, PROTOTYPE_FRACTION) * reliability[:, None]
            filled[v] = views[v].index_copy(0, rows, predictions)
        return filled

    def _concatenate_others(self, views: Sequence[Tensor], view: int, rows: Tensor) -> Tensor:
        others = [float(self.weights[v]) * x[rows] for v, x in enumerate(views) if v != view]
        return torch.cat([views[view][rows, :0], *others], 1)
