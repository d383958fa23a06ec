"""Detection of codes for missing values, such as -999, and their replacement by NaN."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import scipy.sparse as sp

from divide_fast.data import Array, MultiViewData, View, subsample_rows
from divide_fast.data.density import is_mostly_zero, to_dense
from divide_fast.data.validation import select_observed_rows
from divide_fast.preprocessing.placeholder_rows import find_placeholders, match_placeholder
from divide_fast.preprocessing.zero_cells import find_zero_filled_columns

MIN_REPEAT_COUNT = 3
MAX_VALUES_PER_VIEW = 1 << 21
MAX_SENTINELS_PER_SIDE = 3
CONVENTIONAL_CODES = np.array([-9.0, *(sign * (10.0**digits - 1) for digits in range(2, 10) for sign in (1, -1))])


@dataclass
class Sentinels:
    """`values[i]` stands for a missing cell in the columns where `column_masks[i]` is True.

    A mask of one entry applies to every column. A row that equals `placeholder` stands for a missing view.
    """

    values: Array
    column_masks: Array
    placeholder: Array | None = None

    @classmethod
    def fit(cls, view: View, is_sparse: bool) -> Self:
        """Find the values that repeat far outside the range of their columns' other values."""
        if is_sparse:
            # Zeros dominate every column, so only the entries of all columns together have a meaningful range.
            entries = view.data if sp.issparse(view) else view[view != 0]
            x = np.pad(subsample_rows(entries, MAX_VALUES_PER_VIEW), (0, 2)).astype(np.float64)[:, None]
        else:
            x = to_dense(subsample_rows(view, MAX_VALUES_PER_VIEW))
        masks: dict[float, Array] = {}
        for _ in range(MAX_SENTINELS_PER_SIDE):
            if not (outermost := _find_outermost_sentinels(x, conventional_only=is_sparse)):
                break
            for value, column_mask in outermost.items():
                x[(x == value) & column_mask] = np.nan
                masks[value] = masks.get(value, False) | column_mask
        if not is_sparse and (zero_mask := find_zero_filled_columns(x)) is not None:
            masks[0.0] = zero_mask
        return cls(np.array(list(masks)), np.array(list(masks.values()), bool).reshape(len(masks), x.shape[1]))

    def mask_cells(self, view: View) -> View:
        """Return `view` with NaN for each sentinel. It is copied only if it holds one."""
        if not len(self.values):
            return view
        if sp.issparse(view) and 0 in self.values:
            view = view.toarray()
        cells = view.data if sp.issparse(view) else view
        is_sentinel = np.zeros(cells.shape, bool)
        for value, column_mask in zip(self.values.tolist(), self.column_masks, strict=True):
            is_per_entry = sp.issparse(view) and len(column_mask) > 1
            is_sentinel |= (cells == value) & (column_mask[view.indices] if is_per_entry else column_mask)
        if not is_sentinel.any():
            return view
        cells = np.where(is_sentinel, np.nan, cells)
        return sp.csr_array((cells, view.indices, view.indptr), view.shape) if sp.issparse(view) else cells


def fit_sentinels(data: MultiViewData, seed: int) -> list[Sentinels]:
    """Return each view's codes for missing cells, and its placeholder among the rows that those leave."""
    views = (select_observed_rows(data, v, np.arange(data.n_samples)) for v in range(len(data.views)))
    codes = [Sentinels.fit(view, is_mostly_zero(view)) for view in views]
    placeholders = find_placeholders(mask_sentinels(data, codes), seed)
    return [replace(code, placeholder=placeholder) for code, placeholder in zip(codes, placeholders, strict=True)]


def mask_sentinels(data: MultiViewData, sentinels: list[Sentinels]) -> MultiViewData:
    """Return `data` with NaN for each sentinel.

    A row of sentinels or a placeholder is a missing view, unless the sample has no other.
    """
    if not any(len(item.values) or item.placeholder is not None for item in sentinels):
        return data
    views = [view_sentinels.mask_cells(view) for view_sentinels, view in zip(sentinels, data.views, strict=True)]
    mask = data.mask.copy()
    for v, view in enumerate(views):
        if view is not data.views[v] and not sp.issparse(view):
            mask[:, v] &= ~np.isnan(view).all(1)
        if (placeholder := sentinels[v].placeholder) is not None:
            mask[:, v] &= ~match_placeholder(view, placeholder)
    return replace(data, views=views, mask=np.where(mask.any(1, keepdims=True), mask, data.mask))


def describe_sentinels(sentinels: Sequence[Sentinels], view_names: Sequence[str]) -> list[str]:
    """Return a warning for each view that has codes, and for each that has a placeholder. `sentinels` may be empty."""
    messages = []
    for name, item in zip(view_names, sentinels, strict=False):
        if len(item.values):
            messages.append(
                f"view {name!r} repeats {' and '.join(f'{value:.10g}' for value in item.values)} far outside the range "
                "of its columns, so those cells were treated as missing"
            )
        if item.placeholder is not None:
            messages.append(
                f"view {name!r} repeats {'one row' if item.placeholder.any() else 'a row of zeros'} that is unlike its "
                "other rows, so those samples were treated as lacking the view"
            )
    return messages


@np.errstate(over="ignore", invalid="ignore")
def _find_outermost_sentinels(x: Array, conventional_only: bool) -> dict[float, Array]:
    """Test each column's minimum and maximum. Return the column mask of each value that is a sentinel."""
    low, high = np.fmin.reduce(x, initial=np.inf), np.fmax.reduce(x, initial=-np.inf)
    is_inner = (x > low) & (x < high)
    inner_low, inner_high = x.min(0, where=is_inner, initial=np.inf), x.max(0, where=is_inner, initial=-np.inf)
    inner_range = inner_high - inner_low  # -inf in a column of one or two values
    masks = {}
    for extremes, gaps in ((low, inner_low - low), (high, high - inner_high)):
        is_conventional = np.isin(extremes, CONVENTIONAL_CODES)
        is_far = np.where(is_conventional, gaps > 2 * inner_range, (gaps > 10 * inner_range) & (not conventional_only))
        is_far |= is_conventional & (extremes < 0) & (inner_low >= 0)
        is_far &= (inner_range >= 0) & (extremes != 0)
        values, value_indices = np.unique(extremes[is_far], return_inverse=True)
        repeat_counts = (x[:, is_far] == extremes[is_far]).sum(0)
        for value in values[np.bincount(value_indices, repeat_counts, len(values)) >= MIN_REPEAT_COUNT].tolist():
            is_value, far_mask = x == value, is_far & (extremes == value)
            others = np.where(is_value, np.nan, x)
            # A few discrete levels, such as doses, have no range that another level could be far outside of.
            if value not in CONVENTIONAL_CODES and len(np.unique(others[:, far_mask])) < 8:
                continue
            is_outside = ~((others < value).any(0) & (others > value).any(0))
            if 2 * is_value[:, far_mask].sum() >= is_value.sum() or value < 0:
                masks[value] = is_outside
            elif is_value[:, far_mask].mean() > 0.01:
                masks[value] = far_mask
    return masks
