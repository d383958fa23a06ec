"""Masks of missing views, from a separate file or stored beside the views."""

import re
from typing import Any

import numpy as np
from scipy import sparse

from divide_fast.data import Array
from divide_fast.data.missing_rows import compute_observed_mask, find_zero_rows
from divide_fast.io.errors import format_list, format_option
from divide_fast.io.options import SourceContext
from divide_fast.io.source_array import SourceArray

MASK_NAME = re.compile(r"(?i).*(mask|fold|missing|present|observed|indicator).*|index|ind|idx|sn")


def is_numeric_array(value: Any) -> bool:
    return hasattr(value, "dtype") and value.dtype.kind in "biuf" and 0 not in value.shape and value.ndim > 0


def select_fold(variables: dict[str, Any], fold: str | None, context: SourceContext) -> Array:
    """Return one mask from a file that holds one, several, a cell array of them or a 3-D stack."""
    named = [value for name, value in variables.items() if MASK_NAME.fullmatch(name)]
    folds = []
    for value in [variables[fold]] if fold in variables else named or variables.values():
        if is_numeric_array(value) and value.ndim == 3:
            # MATLAB stacks along the last axis, and NumPy along the first.
            value = list(np.moveaxis(value, 2, 0) if value.shape[0] == max(value.shape) else value)
        for item in value if isinstance(value, list) else [value]:
            if is_numeric_array(item) and item.ndim == 2 and min(item.shape) > 1:
                folds.append(item.toarray() if sparse.issparse(item) else item)
    if not folds:
        raise context.make_error("it holds no mask, which is a matrix of samples by views with 1 where observed")
    index = "0" if fold is None or fold in variables else fold
    if not index.isdecimal() or int(index) >= len(folds):
        raise context.make_error(f"it has no fold {fold!r}; its folds are 0 to {len(folds) - 1}")
    if len(folds) > 1:
        context.add_note(f"used fold {index} of 0 to {len(folds) - 1}; see {format_option('mask', 'FILE:FOLD')}")
    return folds[int(index)]


def select_mask_columns(mask: SourceArray, views: list[SourceArray], indices: list[int]) -> SourceArray:
    """Return a boolean mask with one column per selected view. `mask` covers all views, or only those."""
    context, values, names = mask.context, np.asarray(mask.values), [views[index].name for index in indices]
    if values.ndim != 2 or not np.isin(values, (0, 1)).all():
        raise context.make_error("a mask is a matrix of samples by views that holds only 1 (observed) and 0 (missing)")
    view_counts = len(views), len(indices)
    if mask.ids is None and values.shape[1] not in view_counts and len(values) in view_counts:
        values = values.T
    if mask.feature_names and set(names) <= set(mask.feature_names):
        columns = [mask.feature_names.index(name) for name in names]
    elif values.shape[1] in view_counts:
        columns = indices if values.shape[1] == len(views) else list(range(len(indices)))
    else:
        example = format_option("views", ",".join(map(str, range(min(*values.shape, len(views))))))
        problem = f"the mask has {min(values.shape)} views, but the data has {len(indices)} ({format_list(names, 8)})"
        raise context.make_error(f"{problem}. Name those that it covers, as in {example}.")
    if not values.any(axis=1).all():
        problem = f"row {values.any(axis=1).argmin() + 1} of the mask has no view"
        raise context.make_error(f"{problem}. A mask holds 1 where a view is observed; if this one holds 0, invert it.")
    return SourceArray(context, mask.name, values[:, columns].astype(bool), mask.ids)


def apply_stored_mask(masks: dict[str, Any], views: list[SourceArray]) -> None:
    """Apply a mask that is stored beside the views. Its name can mislead, so it must agree with the data."""
    if not masks or not views:
        return
    observed = np.column_stack([compute_observed_mask(view.values) for view in views])
    has_values = observed & ~np.column_stack([find_zero_rows(view.values) for view in views])
    for name, value in masks.items():
        stored = _convert_to_mask(value, *observed.shape)
        for mask in () if stored is None else (stored, ~stored):
            is_explicit = name.lower() == "mask" and mask is stored
            if mask.any(axis=1).all() and (is_explicit or not (has_values & ~mask).any()):
                for view, column in zip(views, mask.T, strict=True):
                    view.observed_mask = column
                views[0].context.add_note(f"took the missing samples from {name!r}")
                return
    advice = f"; to apply it, use {format_option('mask', 'FILE[:FOLD]')}" if observed.all() else ""
    views[0].context.add_note(f"ignored {format_list(list(masks))}: inconsistent with the data as a mask{advice}")


def _convert_to_mask(value: Any, sample_count: int, view_count: int) -> Array | None:
    if not isinstance(value, list):
        return next((matrix > 0 for matrix in (value, value.T) if matrix.shape == (sample_count, view_count)), None)
    if len(value) != view_count or any(isinstance(item, list) or item.size != max(item.shape) for item in value):
        return None
    # Each view has either flags, or the 1-based indices of its samples.
    are_flags = all(item.size == sample_count and item.max() <= 1 for item in value)
    indices = np.arange(1, sample_count + 1)
    return np.column_stack([item.ravel() > 0 if are_flags else np.isin(indices, item) for item in value])
