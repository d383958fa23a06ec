"""Fusion of per-view embeddings into one embedding per sample."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from torch import Tensor

from divide_fast.data import Array
from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.tensors import concatenate_weighted, to_array, to_tensor

MAX_COMPONENTS = 128


@dataclass
class Fusion:
    """Concatenates the learned embeddings and, given a `view_imputer`, the preprocessed views."""

    weights: Array
    view_imputer: RidgeViewImputer | None = None
    preprocessed_weight: float = 0.0
    components: Array | None = None

    def __call__(self, learned: Sequence[Tensor], preprocessed: Sequence[Tensor], mask: Array) -> Tensor:
        parts, weights = list(learned), self.weights
        if self.view_imputer:
            parts.append(self.view_imputer(preprocessed, mask))
            weights = np.array([*weights, self.preprocessed_weight * (weights @ weights) ** 0.5])
        fused = concatenate_weighted(parts, weights)
        return fused if self.components is None else fused @ to_tensor(self.components, fused.device)

    def fit_components(self, learned: Sequence[Tensor], preprocessed: Sequence[Tensor], mask: Array, seed: int) -> Self:
        """Return a fusion that also projects on principal components, if the concatenation is wide."""
        fused = self(learned, preprocessed, mask)
        if fused.shape[1] <= MAX_COMPONENTS:
            return self
        # Components that span the samples would let a reader of the model test whether a vector is among them.
        count = min(MAX_COMPONENTS, max(2 * len(fused) // 3, 2))
        return replace(self, components=to_array(compute_principal_components(fused, count, seed)[1]))
