"""Conversion of imputed views to the types, order and columns of the caller's tables."""

from collections.abc import Hashable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch

from divide_fast.data import Array, View
from divide_fast.data.id_columns import has_positional_index
from divide_fast.data.schema import MatchedInput, ViewMatch
from divide_fast.data.tables import is_dataframe, to_pandas
from divide_fast.impute.filling import fill_views
from divide_fast.impute.imputer import Imputer


def complete_views(matched: MatchedInput, imputer: Imputer) -> list[Any]:
    """Return the given views in their order, each completed, and then the fitted views that were left out.

    A view given as None is replaced by the next fitted view that is absent. A single table is returned as its views.
    """
    parsed, data = matched.parsed, matched.data
    targets, column_maps, source_columns = [], [], []
    for view_index, match in enumerate(matched.matches):
        target, column_map, columns = _select_target(matched, match, imputer.pcas[view_index].is_sparse, view_index)
        targets.append(target)
        column_maps.append(column_map)
        source_columns.append(columns)
    views = fill_views(targets, column_maps, data, imputer)

    frame = next(filter(is_dataframe, parsed.tables), None)
    results = []
    for view_index in _order_views(matched):
        view, match = views[view_index], matched.matches[view_index]
        if match is not None:
            table, id_columns = parsed.tables[match.source], parsed.id_columns[match.source]
            ids = data.ids if match.source in parsed.reordered_views else None
            results.append(_convert_like(table, view, ids, id_columns, source_columns[view_index]))
        elif frame is not None:
            result = pd.DataFrame(_to_dense(view), data.ids, data.feature_names[view_index])
            results.append(_convert_frame(result, frame))
        else:
            results.append(view)
    return results


def _select_target(
    matched: MatchedInput, match: ViewMatch | None, is_sparse: bool, view_index: int
) -> tuple[View, Array | None, Array | None]:
    """Return the array to fill, the fitted columns' positions in it, and its columns in the source (None for all)."""
    if match is None:
        view = matched.data.views[view_index]
        return view if is_sparse else np.zeros(view.shape), None, None
    source = matched.parsed.data.views[match.source]
    if match.columns is None or not matched.parsed.is_single_table or sum(map(bool, matched.matches)) == 1:
        return source, match.columns, None
    columns = np.sort(match.columns[match.columns >= 0])
    return source[:, columns], np.where(match.columns >= 0, np.searchsorted(columns, match.columns), -1), columns


def _order_views(matched: MatchedInput) -> list[int]:
    absent = [view_index for view_index, match in enumerate(matched.matches) if match is None]
    order = []
    for source in range(len(matched.parsed.tables)):
        present = [view_index for view_index, match in enumerate(matched.matches) if match and match.source == source]
        order += present or absent[:1]
        absent = absent if present else absent[1:]
    return order + absent


def _convert_like(table: Any, view: View, ids: Array | None, id_columns: list[Hashable], columns: Array | None) -> Any:
    """Return `view` in the type of `table`. `ids` is None unless the rows of `table` were reordered to them."""
    if isinstance(table, torch.Tensor) and not sp.issparse(view):
        return torch.from_numpy(view).to(table.device, table.dtype if table.is_floating_point() else None)
    if not is_dataframe(table):
        return view
    frame = to_pandas(table)
    key = frame[id_columns[0]] if id_columns and has_positional_index(frame) else frame.index
    has_same_rows = ids is None or np.array_equal(ids, key.to_numpy())
    index = frame.index if has_same_rows else pd.Index(list(ids), name=key.name)  # type: ignore[arg-type]
    feature_columns = frame.columns.drop(id_columns)
    result = pd.DataFrame(_to_dense(view), index, feature_columns if columns is None else feature_columns[columns])
    id_values = frame[id_columns] if has_same_rows else frame[id_columns].set_axis(pd.Index(key)).reindex(index)
    for column in sorted(id_columns, key=frame.columns.tolist().index):
        values = index if column == key.name and not has_same_rows else id_values[column].array
        result.insert(min(frame.columns.tolist().index(column), result.shape[1]), column, values)
    return _convert_frame(
        result.reset_index(drop=True) if key is not frame.index and not has_same_rows else result, table
    )


def _convert_frame(frame: pd.DataFrame, like: Any) -> Any:
    """Return `frame` in the DataFrame library of `like`."""
    if isinstance(like, pd.DataFrame):
        return frame
    table = nw.from_native(frame.reset_index(drop=True).rename(columns=str)).to_arrow().replace_schema_metadata()
    return nw.from_arrow(table, backend=nw.get_native_namespace(like)).to_native()


def _to_dense(view: View) -> Array:
    return view.toarray() if sp.issparse(view) else view
