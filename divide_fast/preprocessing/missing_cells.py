"""Conditional means of NaN cells under a probabilistic PCA model of their view."""

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from divide_fast.data import make_row_chunks
from divide_fast.data.missing_rows import find_entry_rows
from divide_fast.linalg.conjugate_gradient import fill_gaussian
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.tensors import split_for_cache, to_array, to_tensor

MAX_SOLVER_STEPS = 10
EM_STEPS = 8
EM_COMPONENT_COUNT = 32


def fill_missing_cells(x: Tensor, components: Tensor, shrinkage: Tensor) -> Tensor:
    """Replace each NaN by its mean given the row's other cells.

    The model's precision matrix is I - components @ diag(shrinkage) @ components.T.
    """
    if x.is_cpu:  # elsewhere, the selection would synchronize
        components, shrinkage = components[:, shrinkage > 0], shrinkage[shrinkage > 0]
    weighted = (components * shrinkage).T.contiguous()

    def apply_precision(values: Tensor) -> Tensor:
        return values.addmm(values @ components, weighted, alpha=-1)

    blocks = split_for_cache(x, 0)
    return torch.cat([fill_gaussian(b.nan_to_num(), b.isnan(), apply_precision, MAX_SOLVER_STEPS) for b in blocks])


def compute_shrinkage(eigenvalues: Tensor) -> Tensor:
    """Return the fraction of each eigenvalue that exceeds the noise level, taken to be the lower median."""
    noise_level = torch.maximum(eigenvalues.median() * (len(eigenvalues) > 4), 0.02 * eigenvalues[0])
    return (1 - noise_level / eigenvalues.clamp_min(1e-30)).clamp(0, 0.98)


def estimate_missing_cells(x: Tensor, seed: int) -> Tensor:
    """Fill the NaN cells of `x` by expectation maximization.

    Mean filling adds components that describe only the NaN pattern. They are weaker than the components that they
    derive from, so a threshold that starts high and halves at each step never admits them.
    """
    filled = x.nan_to_num()
    for step in range(EM_STEPS):
        eigenvalues, components = compute_principal_components(filled, EM_COMPONENT_COUNT, seed, iteration_count=2)
        is_admitted = eigenvalues >= eigenvalues[0] / 2 ** (step + 1)
        filled = fill_missing_cells(x, components, compute_shrinkage(eigenvalues) * is_admitted)
    return filled


def fill_sparse_cells(x: sp.csr_array, components: Tensor, shrinkage: Tensor) -> None:
    """Apply `fill_missing_cells` to the NaN entries of `x`, in place. Only a chunk of rows is dense at a time."""
    is_nan = np.isnan(x.data)
    rows, row_positions = np.unique(find_entry_rows(x, is_nan), return_inverse=True)
    entries = np.flatnonzero(is_nan)
    for chunk in make_row_chunks(len(rows), x.shape[1]):
        filled = fill_missing_cells(to_tensor(x[rows[chunk]].toarray(), components.device), components, shrinkage)
        span = slice(*np.searchsorted(row_positions, [chunk.start, chunk.stop]))
        x.data[entries[span]] = to_array(filled)[row_positions[span] - chunk.start, x.indices[entries[span]]]
