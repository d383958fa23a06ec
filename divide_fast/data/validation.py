"""Conversion of `Xs`, `mask` and `batch` to a validated `MultiViewData`."""

from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from divide_fast.data.alignment import align_argument, align_rows
from divide_fast.data.dataset import Array, MultiViewData, View, make_row_chunks
from divide_fast.data.id_columns import find_id_columns, has_positional_index
from divide_fast.data.missing_rows import compute_observed_mask, find_entry_rows, gather_rows
from divide_fast.data.tables import convert_to_view, get_column_names, is_dataframe, to_pandas


@dataclass(frozen=True)
class ParsedInput:
    """The aligned views of `Xs`, with the caller's table (None if absent) and its ID columns for each."""

    data: MultiViewData
    tables: list[Any]
    id_columns: list[list[Hashable]]
    reordered_views: list[int]
    ids_are_index: bool
    is_single_table: bool


def validate_views(Xs: Any, mask: Any, view_sizes: Sequence[int] | None) -> MultiViewData:
    """Return the aligned views of `Xs`, with a mask that is False for every missing row."""
    return validate_training_input(Xs, mask, None, view_sizes)[0]


def validate_training_input(
    Xs: Any, mask: Any, batch: Any, view_sizes: Sequence[int] | None
) -> tuple[MultiViewData, ParsedInput]:
    parsed = parse_input(Xs)
    data = parsed.data
    if parsed.is_single_table and view_sizes is not None:
        if sum(view_sizes) != (feature_count := data.views[0].shape[1]):
            raise ValueError(
                f"X has {feature_count} features, but view_sizes={list(view_sizes)} adds up to {sum(view_sizes)}"
            )
        data = split_columns(data, view_sizes)
    return check_values(attach_arguments(data, mask, batch, parsed.ids_are_index)), parsed


def parse_input(Xs: Any, feature_names: Collection[str] = (), fitted_id_names: Collection[str] = ()) -> ParsedInput:
    """Convert and align the tables of `Xs`. A view given as None has no columns. See `find_id_columns`."""
    if isinstance(Xs, MultiViewData):
        return ParsedInput(Xs, Xs.views, [[] for _ in Xs.views], [], False, False)
    is_single = is_single_table(Xs)
    is_named = not is_single and isinstance(Xs, Mapping)
    originals = [Xs] if is_single else list(Xs.values() if is_named else Xs)
    names = [str(name) for name in Xs] if is_named else [*map(get_default_name, range(len(originals)))]
    tables = {name: to_pandas(table) for name, table in zip(names, originals, strict=True) if table is not None}
    if not tables:
        raise ValueError("Xs holds no view")
    frames = {name: table for name, table in tables.items() if isinstance(table, pd.DataFrame)}
    id_columns = find_id_columns(frames, feature_names, fitted_id_names) if frames else {}
    features = tables | {name: frames[name].drop(columns=columns) for name, columns in id_columns.items()}
    views = {name: convert_to_view(table, "X" if is_single else name) for name, table in features.items()}
    ids, source_rows = align_rows(tables, id_columns) if frames else (None, {})
    views |= {name: gather_rows(views[name], rows) for name, rows in source_rows.items()}
    row_counts = {view.shape[0] for view in views.values()}
    if len(row_counts) > 1:
        listed = ", ".join(f"{name} has {view.shape[0]} rows" for name, view in views.items())
        raise ValueError(
            f"every view needs one row per sample, but {listed}. "
            "Give a missing sample a row of NaN, or pass DataFrames indexed by sample ID"
        )
    (row_count,) = row_counts
    mask = np.ones((row_count, len(names)), bool)
    for name, rows in source_rows.items():
        mask[:, names.index(name)] = rows >= 0
    data = MultiViewData(
        [views[name] if name in views else np.empty((row_count, 0)) for name in names],
        mask,
        names,
        [get_column_names(features.get(name)) for name in names],
        ids,
    )
    ids_are_index = not any(has_positional_index(frames[name]) for name in id_columns)
    return ParsedInput(
        data,
        originals,
        [id_columns.get(name, []) for name in names],
        [*map(names.index, source_rows)],
        ids_are_index,
        is_single,
    )


def is_single_table(Xs: Any) -> bool:
    if isinstance(Xs, list | tuple):
        return not any(item is None or _count_dimensions(item) >= 2 for item in Xs[:64])
    if sp.issparse(Xs):  # a DOK matrix is also a Mapping
        return True
    return not isinstance(Xs, MultiViewData | Mapping) and getattr(Xs, "ndim", 2) != 3


def split_columns(data: MultiViewData, view_sizes: Sequence[int]) -> MultiViewData:
    """Split the single view of `data` into consecutive views of `view_sizes` columns."""
    (table,), (names,) = data.views, data.feature_names
    slices = [slice(*bounds) for bounds in pairwise(np.cumsum([0, *view_sizes]))]
    return replace(
        data,
        views=[table] if len(slices) == 1 else [table[:, columns] for columns in slices],
        mask=np.ones((data.n_samples, len(slices)), bool),
        view_names=[get_default_name(index) for index in range(len(slices))],
        feature_names=[names and names[columns] for columns in slices],
    )


def attach_arguments(data: MultiViewData, mask: Any, batch: Any, ids_are_index: bool) -> MultiViewData:
    """Return `data` with the arguments `mask` and `batch` validated and applied."""
    if mask is not None:
        mask = _validate_mask(align_argument(mask, "mask", data.ids, ids_are_index), data.mask.shape)
        data = replace(data, mask=data.mask & mask)
    batch = data.batch if batch is None else align_argument(batch, "batch", data.ids, ids_are_index)
    return data if batch is None else replace(data, batch=_validate_batch(batch, data))


def check_values(data: MultiViewData) -> MultiViewData:
    """Mark all-NaN rows as missing. Raise for an infinite value, and for a sample without a view."""
    mask = data.mask.copy()
    for index, view in enumerate(data.views):
        if not is_small_and_finite(view) and mask[:, index].any():
            mask[:, index] &= compute_observed_mask(view)
            _check_finite(data, index, mask[:, index])
    if not (has_view := mask.any(1)).all():
        empty_rows = np.flatnonzero(~has_view)
        others = f" (and {len(empty_rows) - 1} more)" if len(empty_rows) > 1 else ""
        raise ValueError(
            f"{describe_row(data, int(empty_rows[0]))}{others} has no view: it is all NaN or masked in each. "
            "Every sample needs at least one view"
        )
    return replace(data, mask=mask)


def is_small_and_finite(view: View) -> bool:
    """Return whether one pass without chunks shows that a dense view has no NaN or infinity."""
    return isinstance(view, np.ndarray) and 0 < view.size < 65536 and np.count_nonzero(np.isfinite(view)) == view.size


def describe_view(data: MultiViewData, view_index: int) -> str:
    name = data.view_names[view_index]
    return name if name == get_default_name(view_index) else f"view {view_index} ({name!r})"


def describe_row(data: MultiViewData, row: int) -> str:
    return f"row {row}" if data.ids is None else f"row {row} (ID {data.ids[row : row + 1].tolist()[0]!r})"


def get_default_name(view_index: int) -> str:
    return f"view {view_index}"


def select_rows(data: MultiViewData, rows: Array | slice) -> MultiViewData:
    ids, batch = (None if values is None else values[rows] for values in (data.ids, data.batch))
    views = [view[rows] for view in data.views]
    return replace(data, views=views, mask=data.mask[rows], ids=ids, labels=None, batch=batch)


def select_observed_rows(data: MultiViewData, view_index: int, rows: Array) -> View:
    """Return those of `rows` that are observed in the view."""
    return data.views[view_index][rows[data.mask[rows, view_index]]]


def count_missing_cells(view: View, observed_mask: Array) -> int:
    """Count the NaN values in the observed rows."""
    if view.dtype.kind != "f":
        return 0
    if sp.issparse(view):
        return int(observed_mask[find_entry_rows(view, np.isnan(view.data))].sum())
    chunks = make_row_chunks(*view.shape)
    return sum(int(np.count_nonzero(np.isnan(view[rows])[observed_mask[rows]])) for rows in chunks)


def _count_dimensions(item: Any) -> int:
    if isinstance(item, list | tuple):
        return 1 + (_count_dimensions(item[0]) if item else 0)
    return item.ndim if hasattr(item, "ndim") else 2 * is_dataframe(item)


def _validate_mask(mask: Any, shape: tuple[int, ...]) -> Array:
    mask = np.asarray(mask.cpu() if isinstance(mask, torch.Tensor) else mask)
    if mask.shape != shape or (mask.dtype != bool and not np.isin(mask, (0, 1)).all()):
        raise ValueError(
            f"mask must be boolean, True where a sample has a view, with shape (n_samples, n_views) = {shape}; "
            f"got {mask.dtype} with shape {mask.shape}"
        )
    return mask.astype(bool)


def _validate_batch(batch: Any, data: MultiViewData) -> Array:
    # A list is converted by pandas, because NumPy would turn a NaN among strings into the string "nan".
    batch = pd.Series(batch) if isinstance(batch, list | tuple) else batch
    batch = np.asarray(batch.cpu() if isinstance(batch, torch.Tensor) else batch)
    batch = batch[:, 0] if batch.shape[1:] == (1,) else batch
    if batch.shape != (data.n_samples,):
        raise ValueError(f"batch must have one label per sample, shape ({data.n_samples},); got shape {batch.shape}")
    missing_mask = pd.isna(batch)
    if not missing_mask.any() and batch.dtype.kind in "OUT":
        missing_mask = batch == ""
    if missing_mask.any():
        raise ValueError(
            f"batch has {missing_mask.sum()} missing values, the first at "
            f"{describe_row(data, int(missing_mask.argmax()))}. Every sample needs a batch"
        )
    return batch


def _check_finite(data: MultiViewData, view_index: int, observed_mask: Array) -> None:
    view = data.views[view_index]
    if view.dtype.kind != "f":
        return
    is_sparse = sp.issparse(view)
    for chunk in [slice(0, None)] if is_sparse else make_row_chunks(*view.shape):
        inf_mask = np.isinf(view.data if is_sparse else view[chunk])
        if not inf_mask.any():
            continue
        rows, columns = (find_entry_rows(view, inf_mask), view.indices[inf_mask]) if is_sparse else inf_mask.nonzero()
        for row, column in zip(rows + chunk.start, columns, strict=True):
            if observed_mask[row]:
                names = data.feature_names[view_index]
                raise ValueError(
                    f"{describe_view(data, view_index)}, {describe_row(data, row)}, "
                    f"column {repr(names[column]) if names else column} holds infinity; "
                    "use a finite number, or NaN for a missing value"
                )
