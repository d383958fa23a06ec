"""The definition of a missing row, and row selection that marks missing rows."""

from collections.abc import Callable

import numpy as np
import scipy.sparse as sp

from divide_fast.data.dataset import Array, View, make_row_chunks


def compute_observed_mask(view: View) -> Array:
    """Return False for the rows in which every value is NaN. An implicit zero of a sparse view is a value."""
    row_count, feature_count = view.shape
    if view.dtype.kind != "f" or feature_count == 0:
        return np.full(row_count, feature_count > 0)
    if sp.issparse(view):
        return np.bincount(find_entry_rows(view, np.isnan(view.data)), minlength=row_count) < feature_count
    observed_mask = ~np.isnan(view[:, 0])
    if observed_mask.all():
        return observed_mask
    candidates = np.flatnonzero(~observed_mask)
    for chunk in make_row_chunks(len(candidates), feature_count):
        observed_mask[candidates[chunk]] = ~np.isnan(view[candidates[chunk]]).all(axis=1)
    return observed_mask


def find_entry_rows(view: sp.csr_array, entry_mask: Array) -> Array:
    """Return the row index of each stored entry that `entry_mask` selects."""
    return np.searchsorted(view.indptr, np.flatnonzero(entry_mask), side="right") - 1


def find_zero_rows(view: View) -> Array:
    """Return True for the rows in which every value is zero."""
    if sp.issparse(view):
        return view.count_nonzero(axis=1) == 0
    return np.concatenate([~view[chunk].any(axis=1) for chunk in make_row_chunks(*view.shape)])


def gather_rows(view: View, rows: Array, check_allocation: Callable[[int], None] | None = None) -> View:
    """Return `view[rows]`, with a missing row (NaN, or empty if sparse) wherever `rows` is -1.

    `view` itself is returned if it already equals that. `check_allocation` receives a dense copy's size in bytes.
    """
    is_valid = rows >= 0
    if len(rows) == view.shape[0] and np.array_equal(rows[is_valid], np.flatnonzero(is_valid)):
        if is_valid.all():
            return view
        if not (np.diff(view.indptr) if sp.issparse(view) else compute_observed_mask(view))[~is_valid].any():
            return view
    if sp.issparse(view):
        selected, lengths = view[rows[is_valid]], np.zeros(len(rows) + 1, dtype=np.int64)
        lengths[1:][is_valid] = np.diff(selected.indptr)
        indptr = lengths.cumsum().astype(selected.indptr.dtype)
        return sp.csr_array((selected.data, selected.indices, indptr), shape=(len(rows), view.shape[1]))
    dtype = np.result_type(view.dtype, np.float32)
    if check_allocation:
        check_allocation(len(rows) * view.shape[1] * dtype.itemsize)
    result = np.empty((len(rows), view.shape[1]), dtype)
    for chunk in make_row_chunks(*result.shape):
        result[chunk] = view[rows[chunk]]
    result[~is_valid] = np.nan
    return result
