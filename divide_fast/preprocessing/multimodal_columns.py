"""Single columns that hold the clusters, among columns of independent noise.

Standardization gives such a column the variance of a noise column, so no principal component follows it.
"""

import torch
from torch import Tensor

from divide_fast.data import subsample_rows
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.preprocessing.column_statistics import compute_mean_squares
from divide_fast.preprocessing.noise_spectrum import compute_chance_eigenvalue
from divide_fast.tensors import sort_rows, split_for_cache

MODE_COUNTS = (2, 3, 4, 6)
ROWS_PER_MODE = 15
ITERATION_COUNT = 6
MAX_ROWS = 512
MIN_MODE_FRACTION = 0.03
MAX_ERROR_RATIO = 0.7
"""Relative to the quantization error of a uniform column, which is the lowest of the bell-shaped and flat ones."""
MIN_DISTINCT_FRACTION = 0.25
MAX_EXCESS_EIGENVALUE = 3.0
"""A larger excess over chance takes more correlated columns than standardization can hide."""
MIN_NOISE_COLUMNS = 6
MIN_WITHIN_VARIANCE = 0.01


def compute_mode_scales(x: Tensor, largest_eigenvalue: float, seed: int) -> Tensor | None:
    """Return factors that give the multimodal columns of the standardized `x` unit variance within their modes.

    Return None if there are no such columns, or if the other columns are correlated and so may hold the clusters.
    """
    row_count, column_count = x.shape
    has_strong_factor = largest_eigenvalue > compute_chance_eigenvalue(row_count, column_count) + MAX_EXCESS_EIGENVALUE
    if has_strong_factor or column_count <= MIN_NOISE_COLUMNS:
        return None
    subset = subsample_rows(x, MAX_ROWS * column_count)
    variances = torch.cat([compute_within_variances(block) for block in split_for_cache(subset, 1)])
    if not (variances < 1).any():
        return None
    others = x * (variances == 1)
    other_variances = compute_mean_squares(others)
    other_count = int(other_variances.count_nonzero())
    if other_count < MIN_NOISE_COLUMNS:
        return None
    chance_level = compute_chance_eigenvalue(row_count, other_count) * other_variances.sum() / other_count
    return None if compute_principal_components(others, 1, seed)[0][0] > chance_level else variances.rsqrt()


def compute_within_variances(
    x: Tensor, max_error_ratio: float = MAX_ERROR_RATIO, min_distinct_fraction: float = MIN_DISTINCT_FRACTION
) -> Tensor:
    """Return each column's variance within its modes over its total variance; 1 for a unimodal or discrete column."""
    values = sort_rows((x - x.mean(0)).T)
    column_count, row_count = values.shape
    totals, sums = values.square().sum(1).clamp_min(1e-30), torch.nn.functional.pad(values.cumsum(1), (1, 0))
    is_continuous = (values.diff(dim=1) > 0).sum(1) > min_distinct_fraction * row_count
    variances, best_ratios = values.new_ones(column_count), values.new_full((column_count,), max_error_ratio)
    trim_count = int(MIN_MODE_FRACTION * row_count / 2)
    low, high = values[:, [trim_count]], values[:, [-1 - trim_count]]
    for k in (k for k in MODE_COUNTS if k * ROWS_PER_MODE <= row_count):
        # Lloyd's algorithm on sorted values, from intervals of equal width.
        fractions = torch.arange(1, k, dtype=x.dtype, device=x.device) / k
        thresholds = low.lerp(high, fractions)
        for _ in range(ITERATION_COUNT):
            ends = torch.nn.functional.pad(torch.searchsorted(values, thresholds), (0, 1), value=row_count)
            bounds = torch.nn.functional.pad(ends, (1, 0))
            sizes = bounds.diff(dim=1)
            means = sums.gather(1, bounds).diff(dim=1) / sizes.clamp_min(1)
            thresholds = (means[:, 1:] + means[:, :-1]) / 2
        within = 1 - (sizes * means.square()).sum(1) / totals
        # Adding the standard error keeps small samples and very wide views from finding modes by chance.
        ratios = within * k**2 * (1 + 2 * (k / row_count) ** 0.5)
        is_better = is_continuous & (ratios < best_ratios) & (sizes.amin(1) >= max(5, MIN_MODE_FRACTION * row_count))
        variances = within.clamp_min(MIN_WITHIN_VARIANCE).where(is_better, variances)
        best_ratios = ratios.where(is_better, best_ratios)
    return variances
