"""The multi-view container, and row chunking and sampling."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]
type View = Any
"""A 2-D NumPy array or a SciPy CSR array, one row a sample."""

ROWS_PER_CHUNK = 16384
VALUES_PER_CHUNK = 1 << 22


@dataclass
class MultiViewData:
    """Several views of the same samples, with their rows aligned.

    Attributes
    ----------
    views : list of arrays of shape (n_samples, n_features_v), dense or CSR
        A missing sample's row is NaN in a dense view and empty in a sparse one.
    mask : bool array of shape (n_samples, n_views)
        True where the sample has the view.
    view_names : list of str
    feature_names : list with a list of str per view, or None for a view whose columns have no names
    ids : array of shape (n_samples,), or None where the samples have no IDs
    labels : array of shape (n_samples,), or None
        Known classes, used only for scoring. An unlabeled sample holds None.
    notes : list of str
        What the reader dropped or inferred, one sentence each.
    batch : array of shape (n_samples,), or None
        Each sample's batch, whose effect the estimators remove.
    """

    views: list[View]
    mask: NDArray[np.bool_]
    view_names: list[str]
    feature_names: list[list[str] | None]
    ids: Array | None = None
    labels: Array | None = None
    notes: list[str] = field(default_factory=list)
    batch: Array | None = None

    @property
    def n_samples(self) -> int:
        return len(self.mask)


def make_row_chunks(row_count: int, feature_count: int = 1) -> list[slice]:
    """Return slices that cover the rows, each with at most ROWS_PER_CHUNK rows and VALUES_PER_CHUNK values."""
    size = max(1, min(ROWS_PER_CHUNK, VALUES_PER_CHUNK // max(feature_count, 1)))
    return [slice(start, min(start + size, row_count)) for start in range(0, row_count, size)]


def sample_row_indices(n: int, seed: int, size: int) -> Array:
    """Return up to `size` of `n` row indices, sampled without replacement and sorted."""
    return np.arange(n) if n <= size else np.sort(np.random.default_rng(seed).choice(n, size, replace=False))


def subsample_rows(view: View, max_values: int, min_rows: int = 1) -> View:
    """Return a fixed random fraction 1 / k of the rows, with about `max_values` values at most, or else `min_rows`.

    Evenly spaced rows would omit whole groups where the rows alternate, as paired samples do.
    """
    row_count = view.shape[0]
    size = max(min_rows, math.ceil(row_count / (1 + math.prod(view.shape) // max_values)))
    return view if size >= row_count else view[sample_row_indices(row_count, 0, size)]


def sample_rows_per_view(mask: Array, seed: int, count: int) -> Array:
    """Return about `count` sorted row indices, including up to 256 observed rows of each view."""
    rare = [rows[sample_row_indices(len(rows), seed, 256)] for rows in map(np.flatnonzero, mask.T)]
    return np.unique(np.concatenate([sample_row_indices(len(mask), seed, count), *rare]))


def convert_to_slice(indices: Array) -> Array | slice:
    """Return a slice for consecutive indices, so that indexing does not copy."""
    return slice(indices[0], indices[-1] + 1) if len(indices) and (np.diff(indices) == 1).all() else indices
