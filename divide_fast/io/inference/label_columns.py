"""Inference of the columns of a table that hold labels or batches, and so are not features."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from divide_fast.data import Array
from divide_fast.io.errors import format_list, format_option
from divide_fast.io.inference import patterns
from divide_fast.io.inference.id_column import is_counter
from divide_fast.io.source_array import SourceArray, convert_to_labels, is_discrete, is_integral
from divide_fast.io.tables.categories import encode_categories
from divide_fast.io.tables.table import Table


def mark_label_columns(tables: list[Table], explicit_arrays: list[SourceArray]) -> list[Table]:
    """Return the tables with `layout.label_columns` set. A file of `explicit_arrays` may also be one of the tables."""
    data_tables = [table for table in tables if not _is_label_file(table)]
    is_shared = len(data_tables) > 1 and _have_same_last_column(data_tables)
    result = []
    for table in tables:
        options, value_columns = table.context.options, _list_value_columns(table)
        columns = set(value_columns) if _is_label_file(table) else _find_named_columns(table)
        for column in value_columns[1:][-1:] if options.infer_labels else []:
            is_fitted = patterns.normalize_name(table.titles[column]) in options.fitted_columns
            # When pandas concatenates labels to unnamed columns, the header restarts at 0.
            restarts = table.names[column] == table.names[0] == "0" and is_integral(table.numbers[:, column])
            if restarts or (not is_fitted and (is_shared or _is_appended_classes(table, column))):
                columns.add(column)
        names = [array.name for array in explicit_arrays if array.context.is_same_source(table.context)]
        columns |= {column for column, title in enumerate(table.titles) if title in names} if names else set()
        result.append(replace(table, layout=replace(table.layout, label_columns=frozenset(columns))))
    return result


def extract_annotations(table: Table) -> list[SourceArray]:
    """Return the label columns, and the metadata rows that `labels` or `batch` names."""
    keys: dict[str, int | str] = {table.titles[column]: column for column in sorted(table.layout.label_columns)}
    keys |= {name: name for name in table.layout.sample_annotations if table.context.options.is_annotation(name)}
    return [table.make_array(name, convert_to_labels(get_label_values(table, key))) for name, key in keys.items()]


def extract_column(keyword: str, table: Table) -> SourceArray:
    """Return the column of a file that was given as `labels` or `batch`. FILE:NAME may also name the sheet."""
    name = table.context.options.references[keyword].name
    name = None if name == table.context.name and not table.has_column(name) else name
    if name in table.layout.sample_annotations:
        return next(array for array in extract_annotations(table) if array.name == name)
    value_columns = _list_value_columns(table)
    if name is None:
        pattern = patterns.LABEL if keyword == "labels" else re.compile("(?i)batch")
        columns = [column for column in value_columns if pattern.fullmatch(table.names[column])] or value_columns
    else:
        columns = [] if (column := table.find_column(name)) is None else [column]
    if len(columns) != 1:
        problem = f"it has no column {name!r}" if name else f"it is not clear which column {keyword} refers to"
        titles = format_list([table.titles[column] for column in value_columns], 8)
        raise table.context.make_error(f"{problem}; it has {titles}. Use {format_option(keyword, 'FILE:COLUMN')}.")
    return table.make_array(table.titles[columns[0]], convert_to_labels(get_label_values(table, columns[0])))


def get_label_values(table: Table, column: int | str) -> Array:
    """Return the values of a column, by index, or of a metadata row, by name."""
    if not isinstance(column, str) and not table.has_text[column]:
        return table.numbers[:, column]
    cells = pa.array(table.layout.sample_annotations[column]) if isinstance(column, str) else table.get_text(column)
    codes, categories = encode_categories(cells, table.context.options.na_values)
    return np.array([*categories, None], dtype=object)[codes]


def _list_value_columns(table: Table) -> list[int]:
    """Return the non-empty columns other than IDs and row numbers."""
    columns = [c for c in np.flatnonzero(table.has_text | table.has_numbers).tolist() if c != table.layout.id_column]
    if len(columns) > 1 and columns[0] == table.index_column:
        name, numbers = table.names[columns[0]], table.numbers[:, columns[0]]
        if patterns.is_id_name(name) or (patterns.ROW_NUMBER.fullmatch(name) and is_counter(numbers)):
            return columns[1:]
    return columns


def _is_label_file(table: Table) -> bool:
    """Return whether a table is only one column of classes. With IDs, its name must say so."""
    options, name, columns = table.context.options, table.context.name, _list_value_columns(table)
    if len(columns) != 1 or patterns.normalize_name(table.titles[columns[0]]) in options.fitted_columns:
        return False
    if options.is_annotation(name) or not options.infer_labels or options.requests_view(name):
        return options.is_annotation(name)
    if patterns.LABEL.fullmatch(name):
        return is_integral(table.numbers[:, columns[0]])
    values, is_unnamed = get_label_values(table, columns[0]), re.fullmatch(r"\d*|x|V1", table.names[columns[0]])
    return table.ids is None and is_discrete(values) and (values.dtype == object or bool(is_unnamed))


def _find_named_columns(table: Table) -> set[int]:
    context, options = table.context, table.context.options
    titles = table.titles if options.annotation_names else []
    columns = {*table.layout.label_columns, *(c for c, title in enumerate(titles) if options.is_annotation(title))}
    for column in table.reserved_name_indices if options.infer_labels else []:
        name = table.names[column]
        is_listed = context.is_listed("drop", name) or context.is_listed("categorical", name)
        is_feature = is_listed or patterns.normalize_name(name) in options.fitted_columns
        if not patterns.LABEL.fullmatch(name) or column == table.layout.id_column or is_feature:
            continue
        # "y" is also a coordinate, and "GT" a measurement.
        values = get_label_values(table, column)
        are_classes = is_discrete(values) and (len(pd.unique(values)) > 1 or len(values) == 1)
        if len(name) > 2 or (are_classes and not (name.lower() == "y" and table.has_column("x"))):
            columns.add(column)
    return columns


def _is_appended_classes(table: Table, column: int) -> bool:
    """Return whether the last column of a table without a header holds classes that follow the measurements."""
    if table.has_header:
        return False
    others, numbers = _list_value_columns(table)[:-1], table.numbers[:, column]
    if counts := [count for count in table.context.options.fitted_schema.values() if isinstance(count, int)]:
        return len(others) in counts and len(others) + 1 not in counts
    if table.has_text[others].any() or len(table) < 8 or not is_discrete(get_label_values(table, column)):
        return False
    if table.has_text[column]:
        return not table.has_numbers[column]
    classes = np.unique(numbers)
    is_numbered = len(classes) > 1 and (is_counter(classes) or classes.tolist() == [-1, 1])
    return is_numbered and not any(is_integral(table.numbers[:100, other]) for other in others[-5:])


def _have_same_last_column(tables: list[Table]) -> bool:
    """Return whether all tables end in a column of classes with equal names and values."""
    columns = [(table, column) for table in tables for column in _list_value_columns(table)[1:][-1:]]
    names = {table.names[column] for table, column in columns}
    if len(columns) < len(tables) or (len(names) > 1 and not all(map(str.isdecimal, names))):
        return False
    series = [pd.Series(get_label_values(table, column), table.ids) for table, column in columns]
    if not all(is_discrete(values.to_numpy()) and values.index.is_unique for values in series):
        return False
    shared = pd.concat(series, axis=1, join="inner", ignore_index=True).dropna()
    return len(shared) >= 8 and shared[0].nunique() > 1 and bool(shared.eq(shared[0], axis=0).all(axis=None))
