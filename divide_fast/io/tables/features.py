"""Conversion of a table's columns to the feature matrix of one view."""

from collections import defaultdict
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from divide_fast.data import Array, convert_to_slice, make_row_chunks
from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.inference import patterns
from divide_fast.io.inference.id_column import is_identifier_column
from divide_fast.io.options import join_list
from divide_fast.io.source_array import SourceArray, is_integral
from divide_fast.io.tables.categories import encode_booleans, encode_categories, encode_one_hot
from divide_fast.io.tables.number_parsing import match_regex, parse_numbers
from divide_fast.io.tables.table import Table

MAX_CATEGORY_COUNT = 200
SERIAL_DATE_RANGE = 3650, 73050  # 1910 to 2100, in a spreadsheet's day numbers.
_LIMIT_PREFIX = r"^[<>≤≥]=?\s*"

type Features = tuple[list[str], Array | None]
"""The names and values of the features of one column. The values are None if they are the column's numbers."""
type FittedView = dict[str, tuple[str, list[str]]]
"""By column name, exact or normalized: the model's spelling, and its categories or none for a numeric column."""


def build_view(table: Table) -> SourceArray | None:
    """Return the view of a table's features, or None if it has none."""
    context, layout, fitted = table.context, table.layout, _find_fitted_view(table)
    titles = patterns.make_names_unique(table.titles)
    skipped = {layout.id_column, *layout.label_columns, *layout.ignored_columns}
    special = {table.index_column, *table.reserved_name_indices, *layout.categorical_columns}
    has_options = bool(fitted or context.options.drop or context.options.categorical)
    is_plain = table.has_numbers & ~table.has_text & (not has_options)
    features: dict[int, Features] = {}
    dropped = defaultdict(list)
    for column, (title, plain) in enumerate(zip(titles, is_plain.tolist(), strict=True)):
        if column in skipped or not (table.names[column] or table.has_text[column] or table.has_numbers[column]):
            continue
        result = ([title], None) if plain and column not in special else _convert_column(table, column, title, fitted)
        if isinstance(result, str):
            dropped[result].append(title)
        else:
            features[column] = result
    for reason, columns in dropped.items():
        context.add_note(f"dropped {format_list(columns, 10)}: {reason}")
    if not features:
        return None
    if encoded := [titles[column] for column, (names, _) in features.items() if names[0][len(titles[column]) :]]:
        context.add_note(f"read as categories: {format_list(encoded, 10)}")
    feature_names = [name for names, _ in features.values() for name in names]
    view = table.make_array(context.name, _stack_features(table, features, len(feature_names)))
    view.feature_names = feature_names if table.has_header or encoded else None
    return view


def _stack_features(table: Table, features: dict[int, Features], feature_count: int) -> Array:
    columns = convert_to_slice(np.array(list(features)))
    if isinstance(columns, slice) and all(values is None for _, values in features.values()):
        matrix = table.numbers[:, columns]
    else:
        table.context.require_memory(8 * len(table) * feature_count)
        blocks = [table.numbers[:, c : c + 1] if values is None else values for c, (_, values) in features.items()]
        matrix = np.concatenate(blocks, axis=1, out=np.empty((len(table), feature_count), order="F"))
    contiguous = matrix if matrix.strides[0] > matrix.strides[1] else matrix.T
    if any(np.isinf(contiguous[chunk]).any() for chunk in make_row_chunks(*contiguous.shape)):
        column = next(column for column in features if np.isinf(table.numbers[:, column]).any())
        raise make_cell_error(table, column, np.isinf(table.numbers[:, column]), "is not finite")
    return matrix


def _convert_column(table: Table, column: int, title: str, fitted: FittedView | None) -> Features | str:
    """Return the features of a column, or the reason for dropping it."""
    numbers, is_categorical = table.numbers[:, column], table.context.is_listed("categorical", title)
    if table.context.is_listed("drop", title):
        return "as requested"
    if fitted is not None:
        entry = fitted.get(title) or fitted.get(patterns.normalize_name(title))
        return _convert_fitted_column(table, column, *entry) if entry else "not in the model"
    if not table.has_text[column] and not table.has_numbers[column]:
        return "empty"
    if is_categorical:
        return _encode_column(table, column, title)
    if is_identifier_column(table, column):
        return "IDs or row numbers"
    if patterns.UNASSIGNED_COUNT.fullmatch(title):
        return "counts of unassigned reads"
    if patterns.DATE_NAME.fullmatch(title) and SERIAL_DATE_RANGE[0] < np.fmin.reduce(numbers):
        return "dates or times" if np.fmax.reduce(numbers) < SERIAL_DATE_RANGE[1] else ([title], None)
    if table.has_text[column] or column in table.layout.categorical_columns:
        return _convert_text_column(table, column, title)
    return [title], None


def _convert_text_column(table: Table, column: int, title: str) -> Features | str:
    is_declared = column in table.layout.categorical_columns
    is_word = table.is_text[:, column] | (is_declared & ~np.isnan(table.numbers[:, column]))
    words, numbers = table.get_text(column).filter(is_word), table.numbers[~is_word, column]
    numbers = numbers[np.isfinite(numbers)]
    if patterns.REMARK.fullmatch(title):
        return "free text"
    if len(words) > len(numbers) and match_regex(words, patterns.DATE_VALUE).mean() > 0.8:
        return "dates or times"
    # Grades such as 1, 2, 3, 3b are categories, but text among measurements is an error.
    is_graded = is_integral(numbers) and len(np.unique(numbers)) <= 10 and len(words) > max(1, len(numbers) // 10)
    distinct_count = len(words.unique())
    is_censored = distinct_count == 1 and not is_declared and match_regex(words[:1], _LIMIT_PREFIX + r"[\d.,]+$").all()
    if (10 * len(numbers) > len(words) or is_censored) and not (is_graded and len(numbers)):
        return [title], parse_detection_limits(table, column)[:, None]
    if distinct_count > min(MAX_CATEGORY_COUNT, max(10, len(words) // 2)) or distinct_count == len(words) > 5:
        if not is_declared and match_regex(words, r"^[<>~$€£]?\s*-?\d+([.,]\d+)?\s*[%\p{L}/]*$").mean() > 0.8:
            raise make_cell_error(table, column, is_word, "is not a plain number, and units differ")
        return "text with too many distinct values to be categories"
    return _encode_column(table, column, title)


def _encode_column(table: Table, column: int, title: str) -> Features:
    codes, categories = encode_categories(table.get_text(column), table.context.options.na_values)
    if (booleans := encode_booleans(codes, categories)) is not None:
        return [title], booleans
    table.context.require_memory(17 * len(table) * len(categories), f"Omit the column {title!r}.")
    return [f"{title}={category}" for category in categories], encode_one_hot(codes, categories, categories)


def parse_detection_limits(table: Table, column: int) -> Array:
    """Return a numeric column with values such as <0.5 replaced by their limit. Any other text is an error."""
    numbers, is_text = table.numbers[:, column].copy(), table.is_text[:, column].copy()
    if is_text.any():
        limits = pc.replace_substring_regex(table.get_text(column).filter(is_text), _LIMIT_PREFIX, "")
        numbers[is_text] = parse_numbers(pa.chunked_array([limits]), table.decimal_separator)[0]
        if (is_invalid := is_text & np.isnan(numbers)).any():
            raise make_cell_error(table, column, is_invalid, "is not a number, unlike others in its column")
        table.context.add_note("read values such as '<0.5' as their limit; na_values (--na-values) makes them missing")
    return numbers


def _find_fitted_view(table: Table) -> FittedView | None:
    """Return the model's view of the same name, or else the one that shares the most columns with the table."""
    best_view, best_score = None, 0.0
    for view_name, features in table.context.options.fitted_schema.items():
        view: FittedView = {}
        for feature in [] if isinstance(features, int) else features:
            view[feature] = view[patterns.normalize_name(feature)] = feature, []
            for name, category in ((feature[:i], feature[i + 1 :]) for i, char in enumerate(feature) if char == "="):
                view.setdefault(patterns.normalize_name(name), (name, []))[1].append(category)
        shared_count = len(view.keys() & map(patterns.normalize_name, table.titles))
        score = shared_count and (np.inf if view_name == table.context.name else shared_count * (1 + 1 / len(view)))
        if score > best_score:
            best_view, best_score = view, score
    return best_view


def _convert_fitted_column(table: Table, column: int, name: str, fitted_categories: list[str]) -> Features:
    """Read a column with the type that it had in the fit, regardless of these rows."""
    if not fitted_categories and not table.has_text[column]:
        return [name], None
    codes, categories = encode_categories(table.get_text(column), table.context.options.na_values, fitted_categories)
    if fitted_categories:
        return [f"{name}={c}" for c in fitted_categories], encode_one_hot(codes, categories, fitted_categories)
    booleans = encode_booleans(codes, categories)
    return [name], parse_detection_limits(table, column)[:, None] if booleans is None else booleans


def make_cell_error(table: Table, column: int, is_invalid: Array, problem: str) -> InputError:
    """The remedies also cover other columns of measurements with text, so that following one of them suffices."""
    row, words = int(is_invalid.argmax()), {column: table.get_text(column).filter(is_invalid)}
    for other in np.flatnonzero(table.has_text & table.has_numbers)[:200].tolist():
        cells = table.get_text(other).filter(table.is_text[:, other])
        if not is_integral(table.numbers[:, other]) and not match_regex(cells, _LIMIT_PREFIX).all():
            words.setdefault(other, cells)
    na_values = dict.fromkeys(chain(table.context.options.na_values, *(cells.to_pylist() for cells in words.values())))
    sample = "" if table.ids is None else f" (sample {table.ids[row]!r})"
    message = f"{format_list(words[column][:1])} in column {table.titles[column]!r}, row {row + 1}{sample}, {problem}."
    if len(na_values) <= 10:
        message += f" If it means missing, use {format_option('na_values', join_list(na_values))}."
    if is_integral(table.numbers[~is_invalid, column]):
        message += f" If the column holds codes, use {format_option('categorical', join_list([table.titles[column]]))}."
    if len(words) < min(10, table.has_numbers.sum()):
        message += f" To omit such columns, use {format_option('drop', join_list(table.titles[c] for c in words))}."
    return table.context.make_error(message)
