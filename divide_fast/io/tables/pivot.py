"""Long tables, which have one row for each pair of sample and feature."""

from itertools import product

import numpy as np
import pandas as pd

from divide_fast.data import sample_row_indices
from divide_fast.io.errors import format_list
from divide_fast.io.inference import patterns
from divide_fast.io.inference.label_columns import get_label_values
from divide_fast.io.options import ALL_SOURCES, join_list, parse_list
from divide_fast.io.source_array import SourceArray, SourceContents, convert_to_labels
from divide_fast.io.tables.features import make_cell_error, parse_detection_limits
from divide_fast.io.tables.table import Table

STANDARD_NAMES = ["sample", "feature", "value", "view"]
MAX_LONG_COLUMN_COUNT = 50


def pivot_if_long(table: Table) -> SourceContents | Table:
    """Pivot a table that has the `pivot` option or the standard column names. Raise for any other long table."""
    context, option = table.context, table.context.get_option("pivot")
    if option == "none" or (not option and len(table.names) > MAX_LONG_COLUMN_COUNT):
        return table
    names = parse_list(option) or [name for name in STANDARD_NAMES if table.has_column(name)]
    columns = [column for name in names if (column := table.find_column(name)) is not None]
    if len(columns) == len(names) and (option or names[:3] == STANDARD_NAMES[:3]):
        return _pivot_table(table.select_rows(~table.find_blank_rows()), columns)
    if option and (len(columns) > 1 or option != context.options.by_source["pivot"].get(ALL_SOURCES)):
        raise context.make_error(f"pivot is {option!r}, but the columns are {format_list(table.names, 12)}")
    is_specified = table.layout.samples_in or context.get_option("id_column") == "none"
    if not is_specified and not context.is_excluded(context.name) and (columns := _find_long_columns(table)):
        titles = [table.titles[column] for column in columns]
        problem = f"it is a long table: {titles[0]!r} has duplicate IDs, with one row for each {titles[1]!r}"
        raise context.make_error(f"{problem}. Pivot it with {context.format_option('pivot', join_list(titles))}.")
    return table


def _find_long_columns(table: Table) -> list[int]:
    """Return the sample, feature, value and view columns, if a pair of repeating keys identifies the rows."""
    names = table.names
    keys = [c for c, name in enumerate(names) if table.is_text[:, c].mean() > 0.5 or patterns.is_id_name(name)]
    values = [c for c, name in enumerate(names) if c not in keys and not patterns.ROW_NUMBER.fullmatch(name)]
    values = [column for column in values if patterns.LONG_VALUE.fullmatch(names[column])][:1] or values
    if len(keys) < 2 or len(values) != 1:
        return []
    rows = sample_row_indices(len(table), 0, 5000)
    unique_keys = [column for column in keys if len(table.get_text(column).take(rows).unique()) > 0.99 * len(rows)]
    views = [column for column in keys if patterns.LONG_VIEW.fullmatch(names[column])][:1]
    keys = [column for column in keys if column not in unique_keys + views]
    features = [column for column in keys if patterns.LONG_FEATURE.fullmatch(names[column])]
    samples = [column for column in keys if patterns.is_id_name(names[column]) and column not in features]
    is_named = samples or features or names[values[0]].lower() == "value"
    if not is_named or any(not patterns.GENERIC_ID.fullmatch(names[c]) for c in unique_keys):
        return []
    others = [] if unique_keys else keys
    for sample, feature in product(samples or others, features or others):
        pairs = pd.DataFrame({column: table.get_text(column).to_pandas() for column in (sample, feature, *views)})
        if sample != feature and pairs.duplicated().mean() < 0.1 and pairs[sample].duplicated().mean() > 0.3:
            return [sample, feature, *values, *views]
    return []


def _pivot_table(table: Table, columns: list[int]) -> SourceContents:
    context, (sample_column, feature_column, value_column, *view_columns) = table.context, columns
    keys = [table.get_text(column).to_pandas() for column in (sample_column, feature_column, *view_columns)]
    for row in np.flatnonzero(np.any([key == "" for key in keys], axis=0))[:1]:
        raise context.make_error(f"row {row + 1} has a value, but no sample, feature or view name")
    values = parse_detection_limits(table, value_column)
    if np.isinf(values).any():
        raise make_cell_error(table, value_column, np.isinf(values), "is not finite")
    sample_codes, ids = pd.factorize(keys[0])
    view_codes, view_names = pd.factorize(keys[2]) if view_columns else (np.zeros(len(table)), [context.name])
    contents = SourceContents()
    for view_code, view_name in enumerate(view_names):
        rows = np.flatnonzero(view_codes == view_code)
        feature_codes, feature_names = pd.factorize(keys[1].iloc[rows])
        positions = pd.Index(sample_codes[rows] * len(feature_names) + feature_codes)
        for row in rows[positions.duplicated()][:1]:
            raise context.make_error(f"the sample {keys[0][row]!r} has more than one value of {keys[1][row]!r}")
        context.require_memory(8 * len(ids) * len(feature_names))
        matrix = np.full((len(ids), len(feature_names)), np.nan)
        matrix[sample_codes[rows], feature_codes] = values[rows]
        contents.views.append(SourceArray(context, view_name, matrix, ids, feature_names.tolist()))
    for column, title in enumerate(table.titles):
        if column not in columns and (context.options.is_annotation(title) or patterns.LABEL.fullmatch(title)):
            by_sample = pd.Series(get_label_values(table, column)).groupby(sample_codes)
            if by_sample.nunique().max() == 1:
                contents.annotations.append(SourceArray(context, title, convert_to_labels(by_sample.first()), ids))
    context.add_note(f"pivoted {format_list([table.titles[c] for c in columns])}; absent pairs are missing values")
    return contents
