"""Column scalers for dense, sparse and adjacency views."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from divide_fast.data import Array, View, make_row_chunks, subsample_rows
from divide_fast.data.density import to_dense
from divide_fast.ops.rows import MAX_SCALED_VALUE, can_scale_columns, scale_columns
from divide_fast.preprocessing.column_statistics import (
    UNBOUNDED,
    are_component_scores,
    compute_binary_steps,
    compute_clip_bounds,
    compute_mean_skewness,
    compute_moments,
)
from divide_fast.tensors import CPU, to_array, to_tensor

WIDE_FEATURE_COUNT = 64
MIN_SKEWNESS_FOR_SQRT = 0.5
MAX_FIT_VALUES = 1 << 24
MIN_FIT_ROWS = 128
MAX_COLUMNS_PER_FIT_ROW = 4


def select_fit_rows(view: View) -> View:
    """Return the rows of a dense view to fit on: all of them if it is wide.

    Means and components that are fitted on far fewer rows than columns hold those rows' own noise, which would separate
    them from the other rows.
    """
    return subsample_rows(view, MAX_FIT_VALUES, view.shape[1] // MAX_COLUMNS_PER_FIT_ROW)


@dataclass
class DenseScaler:
    """Clips, optionally divides by the row total and takes square roots, then standardizes columns.

    A constant column maps to zero. `column_fractions` holds each column's mean fraction of the row total, from which
    the total of a row with NaN cells is estimated.
    """

    low: Array
    high: Array
    normalize_depth: bool
    apply_sqrt: bool
    center: Array
    scale: Array
    column_fractions: Array | None = None

    @classmethod
    def fit(cls, view: View, adaptive: bool, device: torch.device = CPU) -> Self:
        """With `adaptive`, clip outliers, normalize counts by row total, and take roots of skewed non-negative data."""
        x = _copy_to_float64(subsample_rows(view, MAX_FIT_VALUES, MIN_FIT_ROWS), device)
        feature_count = x.shape[1]
        high = x.new_full((feature_count,), UNBOUNDED)
        low, high = compute_clip_bounds(x) if adaptive else (-high, high)
        is_integer = not (x.frac() > 0).any()
        x.clamp_(low, high)
        self = cls(to_array(low), to_array(high), False, False, np.zeros(feature_count), np.ones(feature_count))
        if adaptive and not (x < 0).any():
            self.normalize_depth = is_integer and has_variable_depth(x)
            self.apply_sqrt = self.normalize_depth or compute_mean_skewness(x) > MIN_SKEWNESS_FOR_SQRT
            self.low = self.low.clip(0) if self.apply_sqrt else self.low
            if self.normalize_depth:
                means = x.nanmean(0).nan_to_num()
                self.column_fractions = to_array(means / means.sum())
            x = self._apply_nonlinearity(x)
        center, std = compute_moments(x)
        is_variable = std > 0
        if adaptive:
            if are_component_scores(x):
                std = std.mean().expand(feature_count)  # a common scale preserves their relative variances
            elif feature_count >= WIDE_FEATURE_COUNT:
                std = std.clamp_min(compute_std_floor(std))
            # An indicator keeps a step of 1, so that a one-hot variable weighs as much as one standardized column.
            steps = compute_binary_steps(x)
            std = steps.where(steps > 0, std)
        self.center, self.scale = to_array(center), to_array(std.reciprocal().where(is_variable, 0))
        if len(x) < view.shape[0]:
            self._recenter_columns(view, device)
        return self

    def _recenter_columns(self, view: View, device: torch.device) -> None:
        sums, counts = torch.zeros(2, view.shape[1], dtype=torch.float32, device=device)
        for rows in make_row_chunks(*view.shape):
            x = self.transform(view[rows], device)
            sums += x.nansum(0)
            counts += x.eq(x).sum(0, dtype=torch.int32)
        self.center = self.inverse_transform(to_array(sums / counts.clamp_min(1)))

    def _apply_nonlinearity(self, x: Tensor) -> Tensor:
        if self.normalize_depth:
            totals = x.nansum(1).clamp_min_(1)
            if self.column_fractions is not None:
                totals /= (1 - x.isnan().double() @ to_tensor(self.column_fractions, x.device)).clamp_min_(1e-3)
            x /= totals[:, None]
        return x.sqrt_() if self.apply_sqrt else x

    def transform(self, view: View, device: torch.device) -> Tensor:
        """Return the scaled view in float32. NaN cells stay NaN."""
        if not self.normalize_depth and can_scale_columns(view, device):
            return scale_columns(view, self.low, self.high, self.apply_sqrt, self.center, self.scale)
        chunks = make_row_chunks(*view.shape)
        if len(chunks) <= 1:
            return self._transform_chunk(view, device)
        return torch.cat([self._transform_chunk(view[rows], device) for rows in chunks])

    def _transform_chunk(self, view: View, device: torch.device) -> Tensor:
        x = _copy_to_float64(view, device).clamp_(to_tensor(self.low, device), to_tensor(self.high, device))
        x = self._apply_nonlinearity(x).sub_(to_tensor(self.center, device)).mul_(to_tensor(self.scale, device))
        return x.float().clamp_(-MAX_SCALED_VALUE, MAX_SCALED_VALUE)

    def __call__(self, view: View) -> Array:
        """Return the scaled view as an array, with the column mean for each NaN."""
        return to_array(self.transform(view, CPU).nan_to_num_())

    def inverse_transform(self, x: Array) -> Array:
        """Undo the standardization, but not the clipping and roots of `adaptive=True`."""
        return np.divide(x, self.scale, where=self.scale > 0, out=np.zeros(x.shape)) + self.center

    def __str__(self) -> str:
        if self.normalize_depth:
            return "counts, as root shares"
        return "non-negative values" if self.apply_sqrt else "measurements"


@dataclass
class TfidfScaler:
    """Applies a signed square root, inverse document frequencies and L2 normalization. NaN cells stay NaN.

    The output has only the input's `columns`, which are sorted, or all of them if that is None.
    """

    weights: Array
    columns: Array | None = None

    @classmethod
    def fit(cls, view: View) -> Self:
        x = _compute_signed_sqrt(view)
        is_nan = np.isnan(x.data)
        # Column 0 is always a candidate, so that a view without entries still has one.
        columns, entry_columns = np.unique(np.pad(x.indices, (0, 1)), return_inverse=True)
        entry_columns = entry_columns[:-1]
        document_counts = np.bincount(entry_columns, ~is_nan, len(columns))
        row_counts = x.shape[0] - np.bincount(entry_columns, is_nan, len(columns))
        is_shared = document_counts > min(1, document_counts.max() - 1)
        # In text, a frequent column is a stop word. In denser data, such as pixels or categories, it is not.
        density = document_counts[is_shared].mean() / x.shape[0]
        weights = np.interp(density, (0.04, 0.2), (0.1, 4)) + np.log((1 + row_counts) / document_counts.clip(1))
        # A column in larger units than the rest, such as an age among indicators, must not dominate the row norm.
        magnitudes = np.bincount(entry_columns, np.nan_to_num(np.abs(x.data)), len(columns)) / document_counts.clip(1)
        if document_counts.any():
            limit = 2 * np.median(magnitudes[document_counts > 0])
            weights *= limit / magnitudes.clip(limit)
        return cls(weights[is_shared], columns[is_shared])

    def __call__(self, view: View) -> sp.csr_array:
        x = _compute_signed_sqrt(view)
        if self.columns is not None:
            indices = np.searchsorted(self.columns, x.indices).clip(max=len(self.columns) - 1)
            values = np.where(self.columns[indices] == x.indices, x.data, 0)
            x = sp.csr_array((values, indices, x.indptr), (x.shape[0], len(self.columns)))
            x.eliminate_zeros()
        x.data *= self.weights[x.indices]
        squared_norms = _sum_rows(x, np.nan_to_num(x.data) ** 2)
        if self.columns is not None:
            squared_norms /= (1 - _sum_rows(x, np.isnan(x.data)) / len(self.columns)).clip(1e-3)
        return _divide_rows(x, np.sqrt(squared_norms))

    def __str__(self) -> str:
        return "sparse counts"


@dataclass
class AdjacencyNormalizer:
    """Converts adjacency rows to transition probabilities. NaN maps to zero."""

    def __call__(self, view: View) -> sp.csr_array:
        x = _compute_signed_sqrt(view)
        x.data = np.nan_to_num(np.abs(x.data))
        x.eliminate_zeros()
        return _divide_rows(x, _sum_rows(x, x.data))

    def __str__(self) -> str:
        return "links between the samples"


def _copy_to_float64(view: View, device: torch.device) -> Tensor:
    if device.type == "cpu" or sp.issparse(view) or view.dtype != np.float32:
        return to_tensor(to_dense(view), device)
    return to_tensor(np.ascontiguousarray(view), device).double()


def _compute_signed_sqrt(view: View) -> sp.csr_array:
    x = sp.csr_array(view, dtype=np.float64, copy=True)
    x.data = np.copysign(np.sqrt(np.abs(x.data)), x.data)
    x.eliminate_zeros()
    return x


def _sum_rows(x: sp.csr_array, entries: Array) -> Array:
    return np.bincount(np.repeat(np.arange(x.shape[0]), np.diff(x.indptr)), entries, x.shape[0]).astype(np.float64)


def _divide_rows(x: sp.csr_array, divisors: Array) -> sp.csr_array:
    x.data = (x.data / np.repeat(divisors.clip(1e-300), np.diff(x.indptr))).astype(np.float32)
    return x


def compute_std_floor(std: Tensor) -> float:
    """Return a lower bound for a wide view's standard deviations, so that columns of low variance weigh less.

    Among columns with one unit, such as pixels or genes, those are mostly noise. Standard deviations that span orders
    of magnitude indicate different units, and get a bound of 0.
    """
    values = to_array(std)
    if not values.any():
        return 0.0
    median, high = np.log10(np.quantile(values[values > 0], (0.5, 0.9)))
    return float(10**median * np.interp(high - median, (1, 1.5), (1, 0)))


def has_variable_depth(x: Tensor) -> bool:
    """Whether the integers in `x` are counts whose row totals vary, as they do with sequencing depth."""
    if x.shape[1] < 10:
        return False
    means = x.nanmean(0).nan_to_num()
    totals = x.nansum(1) / ((~x.isnan()).double() @ means).clamp_min(1e-300)
    maximum = x.nan_to_num().max()
    is_counts = (maximum > 30) & (maximum < 2**53)
    return bool(is_counts & (totals.std(correction=0) > 0.3 * totals.mean()) & (means.max() < 0.5 * means.sum()))
