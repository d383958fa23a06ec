"""Detection of a row, such as zeros or the column means, that was filled in for the samples that lack a view."""

import numpy as np
import scipy.sparse as sp

from divide_fast.data import Array, MultiViewData, View, make_row_chunks, sample_row_indices
from divide_fast.data.density import is_mostly_zero, to_dense
from divide_fast.data.missing_rows import find_zero_rows

MIN_REPEAT_COUNT = 5
MIN_REPEAT_FRACTION = 0.02
MIN_COLUMN_COUNT = 3
MIN_DIFFERENT_CELLS = 5
MAX_ROWS = 4096
MAX_COMPARED_COLUMNS = 256
ZERO_ROW = np.zeros(1, np.float32)
"""A row of zeros of any width."""


def find_placeholders(data: MultiViewData, seed: int) -> list[Array | None]:
    """Return each view's placeholder, or None. Most samples that hold one must have another view without one."""
    if len(data.views) == 1:
        return [None]
    candidates, mask = [], data.mask.copy()
    for view, is_observed in zip(data.views, mask.T, strict=True):
        rows = np.flatnonzero(is_observed)
        candidates.append(candidate := _find_repeated_row(view, rows[sample_row_indices(len(rows), seed, MAX_ROWS)]))
        if candidate is not None:
            is_observed &= ~match_placeholder(view, candidate)
    return [
        candidate if candidate is not None and mask[is_repeat].any(1).mean() > 0.5 else None
        for candidate, is_repeat in zip(candidates, (data.mask & ~mask).T, strict=True)
    ]


def match_placeholder(view: View, placeholder: Array) -> Array:
    """Return True for the rows that equal `placeholder` in float32."""
    if not placeholder.any():
        return find_zero_rows(view)
    chunks = make_row_chunks(*view.shape)
    return np.concatenate([(_to_float32(view[rows]) == placeholder).all(1) for rows in chunks])


def _find_repeated_row(view: View, rows: Array) -> Array | None:
    """Return the one row that repeats often among `rows`, unless others resemble it, as they do in discrete data."""
    if view.shape[1] < MIN_COLUMN_COUNT or len(rows) < 2 * MIN_REPEAT_COUNT:
        return None
    if is_mostly_zero(view):
        placeholder, different_counts = ZERO_ROW, (view != 0).sum(1)[rows]
    else:
        x = _to_float32(view[:, :: 1 + (view.shape[1] - 1) // MAX_COMPARED_COLUMNS][rows]) + np.float32(0)  # not -0
        row_bytes = np.ascontiguousarray(x).view(f"V{4 * x.shape[1]}")[:, 0]
        _, first_rows, counts = np.unique(row_bytes, return_index=True, return_counts=True)
        if len(counts) < 2 or counts.max() < 4 * np.sort(counts)[-2]:
            return None
        index = first_rows[counts.argmax()]
        placeholder, different_counts = _to_float32(view[rows[[index]]])[0], (x != x[index]).sum(1)
    nonzero_counts = different_counts[different_counts > 0]
    is_frequent = len(rows) - len(nonzero_counts) >= max(MIN_REPEAT_COUNT, MIN_REPEAT_FRACTION * len(rows))
    if not is_frequent or len(nonzero_counts) < MIN_REPEAT_COUNT:
        return None
    if np.quantile(nonzero_counts, 0.05) < min(MIN_DIFFERENT_CELLS, view.shape[1]):
        return None
    if not placeholder.any():
        return ZERO_ROW
    # Only some columns were compared. A row that is unique in the others is a sample, which a model must not store.
    return placeholder if match_placeholder(view[rows], placeholder).sum() >= MIN_REPEAT_COUNT else None


@np.errstate(over="ignore")
def _to_float32(view: View) -> Array:
    return (to_dense(view) if sp.issparse(view) else view).astype(np.float32)
