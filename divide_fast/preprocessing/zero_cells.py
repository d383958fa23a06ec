"""Detection of zeros that were filled in for missing cells."""

import numpy as np
import torch

from divide_fast.data import Array
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.preprocessing.noise_spectrum import compute_chance_eigenvalue

MIN_COLUMN_COUNT = 3
MIN_ROW_COUNT = 30
MIN_ZERO_COUNT = 2
MIN_DISTINCT_COUNT = 8
MIN_DETECTION_GAP, MIN_MASKING_GAP = 1.0, 0.5
MAX_ZERO_FRACTION = 0.5
MAX_COLUMNS_CHECKED = 256
MAX_EIGENVALUE_RATIO = 1.1


@np.errstate(over="ignore", divide="ignore", invalid="ignore")
def find_zero_filled_columns(x: Array) -> Array | None:
    """Return a mask of the columns in which zero stands for a missing cell, or None if it does in none.

    Zero must lie a standard deviation outside the other values in most continuous columns that hold it, and those
    columns' zeros must be uncorrelated. Zeros that a group of samples shares are therefore kept as values.
    """
    is_zero = x == 0
    zero_counts = is_zero.sum(0)
    columns = np.flatnonzero((zero_counts >= MIN_ZERO_COUNT) & (zero_counts < MAX_ZERO_FRACTION * len(x)))
    if len(columns) < MIN_COLUMN_COUNT or len(x) < MIN_ROW_COUNT:
        return None
    columns = columns[:: 1 + (len(columns) - 1) // MAX_COLUMNS_CHECKED]
    gaps = _compute_zero_gaps(x[:, columns])
    far_columns = columns[gaps > MIN_DETECTION_GAP]
    if len(far_columns) < max(MIN_COLUMN_COUNT, np.count_nonzero(~np.isnan(gaps)) / 2):
        return None
    indicators = torch.from_numpy(is_zero[:, far_columns]).float()
    indicators = (indicators - indicators.mean(0)) / indicators.std(0, correction=0)
    largest_eigenvalue = compute_principal_components(indicators, 1, 0)[0][0]
    if largest_eigenvalue > MAX_EIGENVALUE_RATIO * compute_chance_eigenvalue(*indicators.shape):
        return None
    return (_compute_zero_gaps(x) > MIN_MASKING_GAP) & (zero_counts < MAX_ZERO_FRACTION * len(x))


def _compute_zero_gaps(x: Array) -> Array:
    """Return how far zero lies outside each column's other values, in their standard deviations; NaN if discrete."""
    others = np.sort(np.where(x == 0, np.nan, x), 0)
    is_continuous = (np.diff(others, axis=0) > 0).sum(0) >= MIN_DISTINCT_COUNT - 1
    others, gaps = others[:, is_continuous], np.full(x.shape[1], np.nan)
    gaps[is_continuous] = np.maximum(others[0], -np.fmax.reduce(others)) / np.nanstd(others, 0)
    return gaps
