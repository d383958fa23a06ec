"""The columns of a table that could hold sample IDs."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from divide_fast.data import Array
from divide_fast.io.inference import patterns
from divide_fast.io.source_array import is_discrete, is_integral
from divide_fast.io.tables.number_parsing import match_regex
from divide_fast.io.tables.table import Table

MAX_CANDIDATE_COUNT = 6
INSPECTED_ROW_COUNT = 1000


@dataclass(eq=False)
class IdCandidate:
    column: int | None  # None for the header, in which case the samples are in columns.
    ids: pa.Array
    score: float
    requires_match: bool = False  # The candidate counts only if another source has the same IDs.
    is_row_counter: bool = False
    orientation_support: int = 0  # 1 if the table's own evidence supports this orientation, and -1 if it opposes it.

    @cached_property
    def distinct_ids(self) -> pa.Array:
        return self.ids.filter(pc.not_equal(self.ids, "")).unique()


def find_column_candidates(table: Table, shared_names: set[str]) -> list[IdCandidate]:
    """Return the best candidates first. `shared_names` are the lowercase names that several tables have."""
    context, options = table.context, table.context.options
    columns = {table.index_column, *np.flatnonzero(table.has_text)[:100].tolist()}
    columns |= {column for column in table.reserved_name_indices if patterns.is_id_name(table.names[column])}
    shared_columns = {c for c, name in enumerate(table.names if shared_names else []) if name.lower() in shared_names}
    columns |= shared_columns if len(shared_columns) <= 5 else set()
    candidates = []
    for column in sorted(columns) if len(table.names) > 1 else []:
        name = table.names[column]
        is_reserved = context.is_listed("drop", name) or context.is_listed("categorical", name)
        if is_reserved or options.is_annotation(name) or patterns.normalize_name(name) in options.fitted_columns:
            continue
        # Some programs call their first column of sample names "Label".
        is_index = column == table.index_column and len(table) >= 8 and table.has_text[column]
        is_label = patterns.LABEL.fullmatch(name) and (not is_index or is_discrete(table.get_text(column).to_pandas()))
        if not is_label and not patterns.REMARK.fullmatch(name) and (candidate := _score_column(table, column)):
            candidate.score += 3 * (column == table.layout.id_column)
            if column in shared_columns and column == table.index_column and not candidate.is_row_counter:
                candidate.requires_match = False
            candidates.append(candidate)
    return sorted(candidates, key=lambda candidate: -candidate.score)[:MAX_CANDIDATE_COUNT]


def _score_column(table: Table, column: int) -> IdCandidate | None:
    name, numbers, is_first = table.names[column], table.numbers[:, column], column == table.index_column
    is_mostly_text = table.is_text[:, column].sum() > (~np.isnan(numbers)).sum()
    has_id_name = patterns.SAMPLE_ID.fullmatch(name) or patterns.GENERIC_ID.fullmatch(name)
    if not is_mostly_text and not is_integral(numbers) and not (has_id_name and "id" in name.lower()):
        return None
    ids = table.get_text(column)
    inspected = ids[:INSPECTED_ROW_COUNT].filter(pc.not_equal(ids[:INSPECTED_ROW_COUNT], ""))
    if not len(inspected):
        return None
    distinct_fraction = len(inspected.unique()) / len(inspected)
    bonus = 2 * (distinct_fraction == 1) + 0.5 * is_first
    if has_id_name and (is_first or distinct_fraction > 0.5 or "id" in name.lower()):
        return IdCandidate(column, ids, 3 + bonus)
    if patterns.OTHER_ID.fullmatch(name) and distinct_fraction > (0.3 if is_first else 0.8):
        return IdCandidate(column, ids, 2.5 + bonus)
    if is_mostly_text or match_regex(inspected, r"^0\d+$").any():
        if distinct_fraction >= (0.7 if is_first else 0.9):
            is_prose = match_regex(inspected, r" |^\d+[-/.]\d+[-/.]\d+").mean() > 0.5
            return IdCandidate(column, ids, 1 + bonus, not is_first and (is_prose or len(inspected) < 8))
        # Too many values for categories: these may be IDs with duplicates.
        has_many_values = is_first and distinct_fraction > 0.3 and len(inspected) >= 30
        return IdCandidate(column, ids, 0, requires_match=True) if has_many_values else None
    if distinct_fraction < 1:
        return None
    counts_rows = is_counter(numbers)
    if table.has_header and patterns.ROW_NUMBER.fullmatch(name):
        return IdCandidate(column, ids, -1 if counts_rows else bonus, counts_rows, is_row_counter=counts_rows)
    is_serial = len(table) >= 20 and np.nanmax(numbers) - np.nanmin(numbers) < 1.5 * len(table) and not counts_rows
    if is_first and (is_serial or (table.has_header and table.context.options.fitted_columns)):
        return IdCandidate(column, ids, -0.5)
    return IdCandidate(column, ids, -0.5, requires_match=True) if len(table) >= 8 else None


def is_counter(numbers: Array) -> bool:
    """Return whether the numbers are 0, 1, 2, ... or 1, 2, 3, ..."""
    numbers = numbers[~np.isnan(numbers)]
    return bool(len(numbers) and numbers[0] in (0, 1) and (np.diff(numbers) == 1).all())


def is_identifier_column(table: Table, column: int) -> bool:
    """Return whether a column other than the ID column holds identifiers or row numbers."""
    name, numbers, is_first = table.names[column], table.numbers[:, column], column == table.index_column
    if is_first and table.has_header and patterns.ROW_NUMBER.fullmatch(name):
        return is_integral(numbers)
    if is_first and table.ids is None and len(table) >= 20 and is_counter(numbers):
        return not table.has_text[column]
    if not patterns.is_id_name(name) or not is_integral(numbers):
        return False
    # Repeated words are categories whatever the column's name, and "case" may be 0 or 1.
    has_repeats = 2 * len(table.get_text(column).unique()) <= len(table)
    return not has_repeats or (not table.has_text[column] and not patterns.SAMPLE_ID.fullmatch(name))
