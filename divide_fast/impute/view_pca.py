"""The standardization and principal components of one view, with the inverse mapping to its original units."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from divide_fast.data import Array, View, subsample_rows
from divide_fast.data.density import to_dense
from divide_fast.impute.centroids import MIN_GROUP_SIZE
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.preprocessing.column_statistics import compute_moments

MAX_FIT_VALUES = 1 << 22
MIN_FIT_ROWS = 128
_OUTLIER_RANGES = 10


@dataclass
class ViewPCA:
    """Maps a view to codes `(x - center) / std @ components`. A narrow view has no `components`.

    A sparse view is modeled on the `columns` that several samples use, and has `nonzeros_per_row`. Estimates are
    clipped to `low` and `high`. `noise_variance` is the variance per column that the components leave.
    """

    center: Array
    std: Array
    low: Array
    high: Array
    components: Array | None = None
    noise_variance: float = 1.0
    columns: Array | None = None
    nonzeros_per_row: int | None = None

    @classmethod
    def fit_dense(cls, view: View, max_code_size: int, seed: int) -> Self:
        view = subsample_rows(view, MAX_FIT_VALUES, MIN_FIT_ROWS)
        x = to_dense(view)
        low, high, is_outlier = _compute_bounds(x)
        x[is_outlier] = np.nan
        center, std = compute_moments(torch.from_numpy(x)).numpy()
        self = cls(center, std, low, high)
        sample_count, feature_count = x.shape
        if feature_count <= max_code_size:
            return self
        values = self.standardize(view)
        observed_fraction = max(0.05, 1 - values.isnan().float().mean().item())
        values = values.nan_to_num_()
        eigenvalues, components = compute_principal_components(
            values, max(1, min(max_code_size, sample_count // 2)), seed, iteration_count=2
        )
        # Components below the Marchenko-Pastur edge of the remaining variance would fit noise.
        total_variance = values.square().sum().item() / sample_count
        ranks = torch.arange(1, len(eigenvalues) + 1)
        noise_variances = (total_variance - eigenvalues.cumsum(0)) / (
            (feature_count - ranks) * (1 - ranks / (sample_count + 1))
        )
        is_signal = eigenvalues > 1.1 * (1 + (feature_count / sample_count) ** 0.5) ** 2 * noise_variances
        code_size = max(1, int(is_signal.cumprod(0).sum()))
        # Zero-filled cells add the variance of their missing signal to the noise.
        noise_variance = max(1e-3, noise_variances[code_size - 1].item() / observed_fraction)
        return replace(self, components=components[:, :code_size].contiguous().numpy(), noise_variance=noise_variance)

    @classmethod
    def fit_sparse(cls, view: View, max_code_size: int, seed: int) -> Self:
        x = _remove_nan(view)
        sample_count = x.shape[0]
        nonzeros_per_row = -(-x.nnz // sample_count)
        columns, counts = np.unique(x.indices, return_counts=True)
        columns = columns[counts >= MIN_GROUP_SIZE]
        x = select_sparse_columns(x, columns)
        if not len(columns):
            return cls(np.zeros(0), np.zeros(0), np.zeros(0), np.zeros(0), None, 1.0, columns, nonzeros_per_row)
        code_size = max(1, min(max_code_size, sample_count // 4, len(columns)))
        max_abs = float(abs(x.data).max())
        matrix = SparseMatrix.from_scipy((x / max_abs).astype(np.float32), torch.device("cpu"))
        eigenvalues, components = compute_principal_components(matrix, code_size, seed, iteration_count=2)
        std = np.full(len(columns), max_abs * eigenvalues.mean().item() ** 0.5)
        # Each bound is the mean of a column's values of that sign, weighted by their magnitude.
        negative, positive = (abs(x.multiply(sign * x > 0)) / max_abs for sign in (-1, 1))
        low, high = (
            scale * part.multiply(part).sum(0) / part.sum(0).clip(1e-300)
            for scale, part in ((-max_abs, negative), (max_abs, positive))
        )
        return cls(x.mean(0), std, low, high, components.numpy(), 1.0, columns, nonzeros_per_row)

    @property
    def is_sparse(self) -> bool:
        return self.nonzeros_per_row is not None

    @property
    def code_size(self) -> int:
        return len(self.center) if self.components is None else self.components.shape[1]

    def standardize(self, view: View) -> Tensor:
        """Return standardized dense rows, with NaN for missing cells and for values far outside the fitted range."""
        x = to_dense(view)
        margin = _OUTLIER_RANGES * np.maximum(self.high - self.low, self.std)
        x[(x < self.low - margin) | (x > self.high + margin)] = np.nan
        x -= self.center
        x /= np.where(self.std > 0, self.std, np.inf)
        return torch.from_numpy(x.astype(np.float32))

    def encode_sparse(self, view: View) -> Tensor:
        """Return the codes of a sparse view's rows, in which NaN counts as zero."""
        if self.components is None:
            return torch.zeros(view.shape[0], 0, dtype=torch.float32)
        x = _remove_nan(view) if self.columns is None else select_sparse_columns(_remove_nan(view), self.columns)
        x.data /= self.std[x.indices]
        offset = (self.center / self.std).astype(np.float32) @ self.components
        return torch.from_numpy(x.astype(np.float32) @ self.components - offset)

    def project(self, values: Tensor) -> Tensor:
        return values if self.components is None else values @ torch.from_numpy(self.components)

    def expand(self, codes: Tensor) -> Tensor:
        return codes if self.components is None else codes @ torch.from_numpy(self.components).T

    def restore(self, values: Tensor) -> Array:
        """Return standardized `values` in the view's units."""
        return (values.numpy() * self.std + self.center).clip(self.low, self.high)


def select_sparse_columns(x: sp.csr_array, columns: Array) -> sp.csr_array:
    """Return `x[:, columns]` for sorted `columns`, at a cost independent of the number of columns of `x`."""
    positions = np.searchsorted(columns, x.indices)
    is_kept = np.pad(columns, (0, 1), constant_values=-1)[positions] == x.indices
    indptr = np.concatenate([[0], is_kept.cumsum()])[x.indptr]
    return sp.csr_array((x.data[is_kept], positions[is_kept], indptr), shape=(x.shape[0], len(columns)))


def _remove_nan(view: View) -> sp.csr_array:
    x = sp.csr_array(view, dtype=np.float64, copy=True)
    np.nan_to_num(x.data, copy=False)
    x.eliminate_zeros()
    return x


def _compute_bounds(x: Array) -> tuple[Array, Array, Array]:
    """Return each column's bounds, and a mask of the cells far outside its 1st to 99th percentile.

    A bound is the mean of the three values after the most extreme one, so that it is no single sample's value.
    """
    ordered = np.sort(x.T, axis=1)
    last = (~np.isnan(ordered)).sum(1, keepdims=True).clip(1) - 1
    is_large = last >= 2 * MIN_GROUP_SIZE + 3

    def get_extremes(offsets: Array) -> tuple[Array, Array]:
        low, high = (np.take_along_axis(ordered, ranks.clip(0, last), 1) for ranks in (offsets, last - offsets))
        return np.nan_to_num((low / offsets.shape[1]).sum(1)), np.nan_to_num((high / offsets.shape[1]).sum(1))

    low, high = get_extremes(is_large * (1 + last // 100))
    margin = np.where(high > low, _OUTLIER_RANGES * (high - low), np.inf)
    return *get_extremes(is_large + np.arange(MIN_GROUP_SIZE)), (x < low - margin) | (x > high + margin)
