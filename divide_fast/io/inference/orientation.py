"""The evidence that one table gives about whether its samples are rows or columns."""

import re
from collections import Counter
from enum import Enum

import numpy as np
import pandas as pd

from divide_fast.data import Array, sample_row_indices
from divide_fast.io.inference import patterns
from divide_fast.io.inference.id_column import INSPECTED_ROW_COUNT, is_counter
from divide_fast.io.inference.patterns import compute_match_fraction
from divide_fast.io.tables.table import Table


class OrientationHint(Enum):
    ROWS = "rows"
    COLUMNS = "columns"
    AMBIGUOUS = "ambiguous"  # The table may be transposed. Another file or an option must decide.
    NONE = "none"  # An ordinary table: its samples are rows, unless its header matches another file's IDs.


def find_name_column(table: Table) -> int | None:
    """Return the column that names the rows. Row numbers, a category or measurements may precede it."""
    first, names = table.layout.id_column or table.index_column, table.names
    text_columns = [c for c in np.flatnonzero(table.has_text)[:6].tolist() if table.is_text[:, c].mean() > 0.5]
    distinct = [c for c in text_columns if 2 * len(table.get_text(c)[:1000].unique()) > min(len(table), 1000)]
    if first in distinct or patterns.SAMPLE_ID.fullmatch(names[first]) or patterns.FEATURE_ID.fullmatch(names[first]):
        return first
    columns = [column for column in distinct if patterns.FEATURE_ID.fullmatch(names[column])]
    columns += [first] * patterns.is_id_name(names[first]) + [column for column in distinct if column < first + 3]
    is_unnamed = table.has_header and not names[first]
    return next(iter(columns), first if is_unnamed or first in text_columns else None)


def infer_orientation_hint(table: Table, is_header_shared: bool) -> OrientationHint:
    if orientation := table.context.get_option("samples_in") or table.layout.samples_in:
        return OrientationHint(orientation)
    name_column, fitted_columns = find_name_column(table), table.context.options.fitted_columns
    columns = sample_row_indices(len(table.names), 0, INSPECTED_ROW_COUNT)
    column_names = [table.names[c] for c in columns if table.has_numbers[c] and c != name_column]
    has_sample_header = compute_match_fraction(patterns.SAMPLE_ACCESSION, column_names) > 0.5
    has_coordinates = any(patterns.FEATURE_COORDINATE.fullmatch(table.names[c]) for c in table.reserved_name_indices)
    if name_column is None:
        is_ambiguous = has_sample_header or has_coordinates or _has_sample_columns(table, column_names)
        return OrientationHint.AMBIGUOUS if is_ambiguous and not fitted_columns else OrientationHint.NONE
    index, index_name = table.get_text(name_column), table.names[name_column]
    row_names = index.take(sample_row_indices(len(table), 0, INSPECTED_ROW_COUNT)).to_pylist()
    if fitted_columns:
        all_names = index.to_pylist(), table.names
        in_rows, in_header = (len(fitted_columns.intersection(map(patterns.normalize_name, n))) for n in all_names)
        if in_rows != in_header:
            return OrientationHint.COLUMNS if in_rows > in_header else OrientationHint.ROWS
    if compute_match_fraction(patterns.SAMPLE_NAME, row_names) > 0.5:
        return OrientationHint.ROWS
    if has_sample_header or compute_match_fraction(patterns.FEATURE_ACCESSION, row_names) > 0.5:
        return OrientationHint.COLUMNS
    if compute_match_fraction(patterns.FEATURE_ACCESSION, column_names) > 0.5:
        return OrientationHint.ROWS
    # "protein" or "peak" may also be the name of a measurement.
    is_measurement = not table.has_text[name_column] and not patterns.is_id_name(index_name)
    has_distinct_names = 2 * len(set(row_names)) > len(row_names)
    if patterns.FEATURE_ID.fullmatch(index_name) and has_distinct_names and not is_measurement:
        has_other_ids = name_column > 0 and patterns.is_id_name(table.names[0])
        return OrientationHint.AMBIGUOUS if has_other_ids else OrientationHint.COLUMNS
    if patterns.CLASS_ROW.fullmatch(index[0].as_py()) and has_distinct_names and len(table) > 3:
        return OrientationHint.COLUMNS
    if has_coordinates and not patterns.SAMPLE_ID.fullmatch(index_name):
        return OrientationHint.AMBIGUOUS
    return _weigh_evidence(table, name_column, row_names, column_names, is_header_shared)


def _weigh_evidence(table: Table, index: int, rows: list[str], header: list[str], is_shared: bool) -> OrientationHint:
    """Decide whether a table without decisive names resembles a matrix of features by samples."""
    columns, index_name = find_sample_columns(table), table.names[index]
    default = OrientationHint.ROWS if patterns.SAMPLE_ID.fullmatch(index_name) else OrientationHint.NONE
    if len(columns) < 2 or is_counter(table.numbers[:, index]) or 2 * len(set(rows)) <= len(rows):
        return OrientationHint.AMBIGUOUS if _has_sample_columns(table, header) else default
    row_effect, column_effect = _compute_effects(table.numbers, columns)
    if column_effect > max(0.25, row_effect) or _are_symbols(header):
        return default  # Unlike samples, these columns differ in scale, or are named like genes.
    is_systematic, are_symbols = _are_systematic_ids(rows), _are_symbols(rows)
    has_sample_names = compute_match_fraction(patterns.SAMPLE_NAME, header) > 0.5
    is_numbered = compute_match_fraction(patterns.NUMBERED_FEATURE, header) > 0.5
    has_codes = compute_match_fraction(re.compile(r".*(\d.*|[_.-][A-Za-z])"), header) > 0.7 and not is_numbered
    if default is OrientationHint.ROWS:
        is_ambiguous = (not is_systematic and (has_sample_names or row_effect > 0.7)) or (has_codes and are_symbols)
    elif has_sample_names and (are_symbols or compute_match_fraction(re.compile(r"[fgvx]_?\d+"), rows) > 0.5):
        return OrientationHint.COLUMNS
    elif has_sample_names or patterns.POSSIBLE_FEATURE_ID.fullmatch(index_name) or are_symbols:
        is_ambiguous = True
    else:
        is_unnamed = patterns.ROW_NUMBER.fullmatch(index_name) is not None
        is_ambiguous = (is_unnamed or patterns.is_id_name(index_name)) and row_effect > 0.7 and not is_numbered
        is_ambiguous |= not is_systematic and (has_codes or (is_unnamed and is_shared and not is_numbered))
    return OrientationHint.AMBIGUOUS if is_ambiguous else default


def _has_sample_columns(table: Table, header: list[str]) -> bool:
    """Return whether a table without row names has columns on one scale that are named like samples or replicates."""
    stems = Counter(re.sub(r"[\W_]*(\d+|(?<=[\W_])[A-Z])$", "", name) for name in header)
    has_sample_names = compute_match_fraction(patterns.SAMPLE_NAME, header) > 0.5
    is_decided = table.context.options.fitted_columns or patterns.SAMPLE_ID.fullmatch(table.names[table.index_column])
    if is_decided or len(header) < 4 or not (has_sample_names or (len(stems) > 1 and min(stems.values()) > 1)):
        return False
    row_effect, column_effect = _compute_effects(table.numbers, find_sample_columns(table))
    # s1, s2, ... also name sensors, and a_1, a_2, b_1, ... repeated measures, so these need rows on distinct scales.
    return row_effect > 0.7 or (has_sample_names and column_effect <= 0.25 and not stems.keys() & {"s", "S"})


def _are_systematic_ids(names: list[str]) -> bool:
    """Return whether names follow a few templates or have one length, as generated IDs do."""
    has_one_length = len(set(map(len, names))) == 1 and len(names) > 2 and len(names[0]) > 3
    is_systematic = has_one_length or len({re.sub(r"\d+", "0", name) for name in names}) <= max(1, len(names) // 4)
    return is_systematic and compute_match_fraction(patterns.UNIPROT_ACCESSION, names) < 0.8


def _are_symbols(names: list[str]) -> bool:
    """Return whether names resemble gene symbols: short, capitalized and varied, and many with a digit."""
    symbols = [name for name in names if re.fullmatch(r"[A-Z][A-Za-z0-9.-]{1,14}", name)]
    template_count = len({re.sub(r"\d+", "0", name) for name in names})
    is_varied = 3 * template_count > len(names) > 3 and len(set(map(len, names))) > 1
    return is_varied and len(symbols) > 0.7 * len(names) and 4 * sum(not s.isalpha() for s in symbols) > len(names)


def _compute_effects(numbers: Array, columns: Array) -> tuple[float, float]:
    """Return the fractions of rank variance that the row means and the column means explain, beyond chance."""
    block = numbers[np.ix_(sample_row_indices(len(numbers), 0, 500), columns[sample_row_indices(len(columns), 0, 50)])]
    ranks = pd.Series(block.ravel()).rank(pct=True).fillna(0.5).to_numpy().reshape(block.shape)
    if len(block) < 8 or not ranks.var():
        return 0, 0
    counts = np.array(block.shape[::-1])
    effects = (np.array([ranks.mean(axis=1).var(), ranks.mean(axis=0).var()]) / ranks.var() * counts - 1) / (counts - 1)
    return effects[0] * (len(columns) > 3), effects[1]


def find_sample_columns(table: Table) -> Array:
    """Return the columns that are samples if the table is transposed, and not names or annotations of features."""
    is_sample = table.has_numbers | (~table.has_text & table.has_header) | (not table.has_numbers.any())
    is_sample &= np.array([bool(name) for name in table.names]) | (not table.has_header)
    is_sample[[c for c in (find_name_column(table), *table.layout.ignored_columns) if c is not None]] = False
    if (is_sample & table.has_text).any():
        text_fractions = table.is_text.mean(axis=0)
        is_sample &= text_fractions < np.median(text_fractions[is_sample]) + 0.3
    for column in range(len(table.names)) if table.context.options.drop else table.reserved_name_indices:
        name = table.names[column]
        is_annotation = not table.layout.samples_in and patterns.FEATURE_ANNOTATION.fullmatch(name)
        is_sample[column] &= not (table.context.is_listed("drop", name) or is_annotation)
    return np.flatnonzero(is_sample)
