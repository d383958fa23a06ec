"""Matching of the rows of several tables, and of per-sample arguments, by sample ID."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from divide_fast.data.dataset import Array
from divide_fast.data.id_columns import has_positional_index


class RowAlignment(NamedTuple):
    """The sample IDs in order of first appearance, and each reordered table's row for each of them, or -1."""

    ids: Array | None
    source_rows: dict[str, Array]


def align_rows(tables: Mapping[str, Any], id_columns: Mapping[str, list[Hashable]]) -> RowAlignment:
    """Match pandas DataFrames by index or, where that is positional, by their first ID column.

    Other tables match by position, as does a DataFrame with only a positional index beside one with an ID column.
    """
    id_columns = {name: columns for name, columns in id_columns.items() if has_positional_index(tables[name])}
    indexes = {
        name: pd.Index(table[id_columns[name][0]]) if name in id_columns else table.index
        for name, table in tables.items()
        if isinstance(table, pd.DataFrame) and (name in id_columns or not id_columns or not has_positional_index(table))
    }
    for name, index in indexes.items():
        if name in id_columns and index.hasnans:
            raise ValueError(f"{name} has no value in its ID column {index.name!r} at row {index.isna().argmax()}")
    are_row_numbers = all(index.name is None and index.equals(pd.RangeIndex(len(index))) for index in indexes.values())
    if are_row_numbers and len({len(index) for index in indexes.values()}) != 1:
        return RowAlignment(None, {})
    first, *others = indexes.values()
    if all(index.equals(first) for index in others):
        has_equal_lengths = len({np.shape(table)[0] for table in tables.values()}) == 1
        return RowAlignment(first.to_numpy() if has_equal_lengths else None, {})
    for name in tables:
        if name not in indexes:
            raise ValueError(
                f"{name} has no index or ID column, and the other views' IDs differ: "
                "pass every view as a DataFrame with the sample IDs"
            )
    for name, index in indexes.items():
        if index.has_duplicates:
            raise ValueError(f"{name} has the ID {index[index.duplicated()].tolist()[0]!r} more than once")
        if not any(index.isin(other).any() for other_name, other in indexes.items() if other_name != name):
            source = f"the column {index.name!r}" if name in id_columns else "the index"
            raise ValueError(f"no ID in {source} of {name}, such as {index.tolist()[0]!r}, is in another view")
    union = first.append(others).unique()
    return RowAlignment(union.to_numpy(), {name: index.get_indexer(union) for name, index in indexes.items()})


def align_argument(values: Any, name: str, ids: Array | None, ids_are_index: bool) -> Any:
    """Reorder a pandas Series or DataFrame of per-sample `values` to `ids` by its index; return others unchanged.

    A positional index is matched only if `ids_are_index`, that is, if the IDs are the views' own index.
    """
    if ids is None or not isinstance(values, pd.Series | pd.DataFrame):
        return values
    is_positional = has_positional_index(values)
    if (is_positional and not ids_are_index) or np.array_equal(values.index.to_numpy(), ids):
        return values
    if values.index.has_duplicates:
        raise ValueError(f"{name} has the ID {values.index[values.index.duplicated()][0]!r} more than once")
    positions = values.index.get_indexer(pd.Index(ids))
    if (positions >= 0).all():
        return values.iloc[positions]
    if is_positional and values.index.equals(pd.RangeIndex(len(values))):
        return values
    raise ValueError(f"{name} has no entry for the ID {ids[positions < 0][:1].tolist()[0]!r}")
