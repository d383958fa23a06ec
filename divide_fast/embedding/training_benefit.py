"""How much a fit can gain from training, judged before it starts."""

from collections.abc import Sequence

import numpy as np
from torch import Tensor

from divide_fast.cluster.compactness import measure_compactness
from divide_fast.data import Array
from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.preprocessing.preprocessor import Preprocessor
from divide_fast.preprocessing.scalers import TfidfScaler
from divide_fast.preprocessing.view_weights import compute_second_weight_ratio

MIN_BENEFIT = 0.2
MAX_MEMORIZED_ROWS = 7500


def estimate_training_benefit(views: Sequence[Tensor], mask: Array, view_imputer: RidgeViewImputer, seed: int) -> float:
    """Return a factor in [MIN_BENEFIT, 1] for the step count and for the weight of the learned embedding.

    The networks learn what views share, so they need two views that count. They add nothing where the preprocessed
    views already form compact clusters, and would then only spread each cluster's noise.
    """
    second_weight = compute_second_weight_ratio(view_imputer.weights)
    if second_weight < MIN_BENEFIT:
        return MIN_BENEFIT
    compactness = measure_compactness(view_imputer(views, mask), seed)
    return float(np.clip(min(second_weight / 0.6, 1 - compactness), MIN_BENEFIT, 1))


def compute_preprocessed_weight(preprocessor: Preprocessor, sample_count: int, training_benefit: float) -> float:
    """Return the weight of the preprocessed features relative to the learned embedding.

    Sparse views and sample counts below 1,000 increase it, because the encoders overfit those.
    """
    size_factor = max(1, 1000 / sample_count) ** 0.5
    return float((1 + _compute_sparse_fraction(preprocessor)) * size_factor / training_benefit)


def can_memorize_samples(preprocessor: Preprocessor, mask: Array) -> bool:
    """Whether the encoders could match views by sample identity: with few complete samples, or with sparse views.

    Incomplete samples count against the complete ones, since their loss has no other view to generalize from.
    """
    complete_count = mask.all(1).sum()
    return bool(2 * complete_count - len(mask) <= MAX_MEMORIZED_ROWS or _compute_sparse_fraction(preprocessor) > 0.5)


def _compute_sparse_fraction(preprocessor: Preprocessor) -> float:
    is_tfidf = [isinstance(projection.scaler, TfidfScaler) for projection in preprocessor.projections]
    return float(np.average(is_tfidf, weights=preprocessor.weights**2))
