"""Row indices by batch."""

import numpy as np
import pandas as pd

from divide_fast.data import Array, sample_row_indices

MIN_BATCH_SIZE = 3
"""Smaller batches are not corrected: their offset cannot be estimated, and would disclose a single sample."""
MIN_SAMPLED_ROWS, MAX_SAMPLED_ROWS = 128, 1024
TOTAL_SAMPLED_ROWS = 65536


def group_rows_by_batch(batch: Array) -> dict[str, Array]:
    """Return the row indices of each batch, sorted by name. The values 1, 1.0 and "1" are the same batch."""
    value_codes, values = pd.factorize(batch)
    names = [
        str(int(value) if isinstance(value, float | np.floating) and value % 1 == 0 else value) for value in values
    ]
    unique_names, name_codes = np.unique(names, return_inverse=True)
    codes = name_codes[value_codes]
    rows_by_code = np.split(np.argsort(codes, kind="stable"), np.cumsum(np.bincount(codes))[:-1])
    return dict(zip(unique_names.tolist(), rows_by_code, strict=True))


def sample_rows_per_batch(batch: Array, seed: int) -> Array:
    """Return sorted row indices that suffice to estimate the effect of every batch."""
    groups = group_rows_by_batch(batch).values()
    quota = int(np.clip(TOTAL_SAMPLED_ROWS // len(groups), MIN_SAMPLED_ROWS, MAX_SAMPLED_ROWS))
    return np.sort(np.concatenate([rows[sample_row_indices(len(rows), seed, quota)] for rows in groups]))
