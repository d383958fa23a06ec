"""Reduction of the raw views to a bounded number of rows, columns and components."""

from itertools import pairwise

import numpy as np
import scipy.sparse as sp
import torch

from divide_fast.data import Array, View
from divide_fast.data.density import is_mostly_zero, to_dense
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.linalg.sparse import SparseMatrix


def sample_observed_rows(observed_mask: Array, count: int, rng: np.random.Generator) -> list[Array]:
    """Return up to `count` observed row indices per view, in one random order, so that the views share rows."""
    row_count = len(observed_mask)
    order = rng.choice(row_count, min(row_count, 8 * count), replace=False)
    samples = []
    for is_observed in observed_mask.T:
        rows = order[is_observed[order]][:count]
        if len(rows) < count and len(order) < row_count:
            rows = rng.permutation(np.flatnonzero(is_observed))[:count]
        samples.append(rows)
    return samples


def select_columns(block: View, count: int) -> Array:
    """Return the sorted indices of up to `count` columns: the most frequent if sparse, else the most variable."""
    if is_mostly_zero(block):
        columns, priorities = np.unique(block.nonzero()[1], return_counts=True)
    elif block.shape[1] <= count:
        return np.arange(block.shape[1])
    else:
        head = block[:256]
        columns, priorities = np.arange(block.shape[1]), np.zeros(block.shape[1])
        for row, next_row in pairwise(to_dense(head) if sp.issparse(head) else head):
            priorities += np.fmax(np.abs(np.subtract(next_row, row, dtype=np.float64)), 0)  # a NaN adds 0
    return np.sort(columns[np.argsort(-priorities, kind="stable")[:count]])


def fit_components(values: View, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the `count` largest mean squares of the float32 `values`, and their axes as columns."""
    matrix = SparseMatrix.from_scipy(values) if sp.issparse(values) else torch.from_numpy(values)
    variances, axes = compute_principal_components(matrix, count, int(rng.integers(2**31)), iteration_count=3)
    return variances.numpy(), axes.numpy()
