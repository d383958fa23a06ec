"""Joint choice of every table's orientation and ID column, from the IDs that the sources share."""

import re
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import zip_longest

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from divide_fast.data import Array
from divide_fast.io.errors import format_list
from divide_fast.io.inference import orientation, patterns
from divide_fast.io.inference.id_column import IdCandidate, find_column_candidates
from divide_fast.io.inference.orientation import OrientationHint
from divide_fast.io.options import ALL_SOURCES
from divide_fast.io.source_array import IdIndex
from divide_fast.io.tables.number_parsing import convert_to_text, match_regex
from divide_fast.io.tables.table import Table, TableLayout

CERTAIN_SCORE = 10


def infer_layouts(tables: list[Table], other_ids: list[IdIndex]) -> list[Table]:
    """Return the tables with one row per sample and their IDs set. `other_ids` are those of the other sources."""
    counts = Counter(name for table in tables if len(tables) > 1 for name in set(map(str.lower, table.names)))
    shared_names = {name for name, count in counts.items() if count > 1 and name and not name[-1].isdigit()}
    hints = [orientation.infer_orientation_hint(table, 2 * len(shared_names) > len(counts)) for table in tables]
    candidates = [_find_candidates(table, hint, shared_names) for table, hint in zip(tables, hints, strict=True)]
    _check_id_column_option(tables)
    fixed = [
        [IdCandidate(0, convert_to_text(ids), CERTAIN_SCORE, orientation_support=1)] for ids in other_ids if tables
    ]
    best = _find_best_assignment(candidates + fixed)
    # Shared IDs decide the orientation, unless every table that shares them may be transposed.
    matches = [(candidate, hint) for candidate, hint in zip_longest(best, hints) if candidate]
    is_decided = len(matches) > 1 and any(h is not OrientationHint.AMBIGUOUS or c.column is None for c, h in matches)
    result = []
    for table, hint, own_candidates, candidate in zip(tables, hints, candidates, best, strict=False):
        if hint is OrientationHint.AMBIGUOUS and not (candidate and (is_decided or candidate.score == CERTAIN_SCORE)):
            remedies = " or ".join(table.context.format_option("samples_in", axis) for axis in ("rows", "columns"))
            rows, columns = format_list(table.get_text(table.index_column), 2), format_list(table.titles, 3)
            raise table.context.make_error(f"samples may be rows ({rows}) or columns ({columns}). Use {remedies}.")
        candidate = candidate or next((c for c in own_candidates if not c.requires_match), None)
        is_transposed = hint is OrientationHint.COLUMNS if candidate is None else candidate.column is None
        result.append(_transpose_table(table) if is_transposed else _set_id_column(table, candidate))
    return result


def _find_candidates(table: Table, hint: OrientationHint, shared_names: set[str]) -> list[IdCandidate]:
    context, option = table.context, table.context.get_option("id_column")
    axis, name_column = context.get_option("samples_in") or table.layout.samples_in, orientation.find_name_column(table)
    column = None if option is None or option == "none" else table.find_column(option)
    if column is not None:
        context.diagnostics.used_options.add(("id_column", ALL_SOURCES))
        # The option may name a transposed table's column of feature names.
        if hint is not OrientationHint.COLUMNS or (column != name_column and not axis):
            return [IdCandidate(column, table.get_text(column), CERTAIN_SCORE, orientation_support=1)]
    row_support = {OrientationHint.ROWS: 1, OrientationHint.COLUMNS: -1}.get(hint, 0)
    candidates = [] if axis == "columns" else find_column_candidates(table, shared_names)
    if axis != "rows" and table.has_header and (name_column is not None or not candidates or axis):
        ids = pa.array([table.names[column] for column in orientation.find_sample_columns(table)], pa.string())
        # Column numbers above unnamed rows would match any numeric IDs.
        if len(ids) and (table.has_text[table.index_column] or row_support < 0 or not match_regex(ids, r"^\d+$").all()):
            candidates.append(IdCandidate(None, ids, -2, requires_match=row_support >= 0))
    # With id_column="none", a column that clearly holds IDs is still not a feature.
    candidates = [c for c in candidates if option != "none" or c.column is None or c.score >= 2.5]
    for candidate in candidates:
        candidate.orientation_support = -row_support if candidate.column is None else row_support
        candidate.score += 8 * candidate.orientation_support
        candidate.requires_match |= candidate.orientation_support < 0
    return candidates


def _find_best_assignment(candidates_by_source: list[list[IdCandidate]]) -> list[IdCandidate | None]:
    """Return one candidate per source such that the most sources share IDs, or None where a source shares none."""

    @cache
    def have_same_ids(first: IdCandidate, second: IdCandidate) -> bool:
        shared_count = pc.sum(pc.is_in(first.distinct_ids, second.distinct_ids), min_count=0).as_py()
        if first.is_row_counter or second.is_row_counter:
            # Row numbers are IDs only if another table's column is a shuffled or partial copy of them.
            other = second if first.is_row_counter else first
            return not other.is_row_counter and other.column is not None and shared_count == len(other.distinct_ids)
        smaller_count = min(len(first.distinct_ids), len(second.distinct_ids))
        return bool(shared_count > (smaller_count // 2 if first.requires_match or second.requires_match else 0))

    def find_match(anchor: IdCandidate, candidates: list[IdCandidate]) -> IdCandidate | None:
        matches = (c for c in candidates if have_same_ids(*sorted((anchor, c), key=id)))
        return anchor if anchor in candidates else max(matches, key=lambda match: match.score, default=None)

    best, best_score = list[IdCandidate | None]([None] * len(candidates_by_source)), (0, 0.0)
    for anchor in (candidate for candidates in candidates_by_source for candidate in candidates):
        assignment = [find_match(anchor, candidates) for candidates in candidates_by_source]
        members = [candidate for candidate in assignment if candidate]
        supports = [member.orientation_support for member in members]
        # Tables often share feature names, so a match of headers, or one against a table's evidence, needs support.
        needs_support = min(supports) < 0 or all(member.column is None for member in members)
        is_valid = (max(supports) > 0 or not needs_support) and (len(members) > 1 or not anchor.requires_match)
        if is_valid and (score := (len(members), sum(member.score for member in members))) > best_score:
            best, best_score = assignment, score
    return best


def _check_id_column_option(tables: list[Table]) -> None:
    """An ID column that is named for one file must be in it, and one that is named for all files in at least one."""
    for table in tables:
        context, name = table.context, table.context.get_option("id_column")
        if name is not None and name != "none" and table.find_column(name) is None:
            is_global = context.options.by_source["id_column"].get(ALL_SOURCES) == name
            if not is_global or ("id_column", ALL_SOURCES) not in context.diagnostics.used_options:
                raise context.make_error(f"id_column is {name!r}, but the columns are {format_list(table.names, 8)}")


def _set_id_column(table: Table, candidate: IdCandidate | None) -> Table:
    column = None if candidate is None else candidate.column
    table = replace(table, layout=replace(table.layout, samples_in="rows", id_column=column))
    if column is None or table.context.get_option("id_column") == "none":
        return table
    table = table.select_rows(~table.find_blank_rows() | (pc.binary_length(table.get_text(column)).to_numpy() > 0))
    ids = table.get_text(column)
    if not table.has_text[column] and pc.all(pc.ends_with(ids, ".0")).as_py():
        ids = pc.utf8_slice_codeunits(ids, 0, -2)  # Integers that passed through a float column.
    if (row := pc.index(ids, "").as_py()) >= 0:
        remedy = f"Fill it in, or name another column with {table.context.format_option('id_column', 'COLUMN')}"
        raise table.context.make_error(f"row {row + 1} has values but no ID in {table.titles[column]!r}. {remedy}.")
    return replace(table, ids=pd.Index(ids.to_pandas(), dtype="str"), id_column_name=table.titles[column])


def _transpose_table(table: Table) -> Table:
    context, option = table.context, table.context.get_option("id_column")
    table = table.select_rows(~table.find_blank_rows())
    name_column = table.find_column(option) if option and option != "none" else None
    name_column = orientation.find_name_column(table) if name_column is None else name_column
    columns = orientation.find_sample_columns(table)
    columns, ids = _select_measure_columns(table, columns[columns != name_column])
    use_rows = context.format_option("samples_in", "rows")
    if not len(columns):
        raise context.make_error(f"no column holds numbers. If samples are rows, use {use_rows}.")
    if not (context.get_option("samples_in") or table.layout.samples_in):
        context.add_note(f"read with samples in columns; if they are rows, use {use_rows}")
    if dropped := [table.titles[c] for c in np.setdiff1d(range(len(table.names)), columns) if c != name_column]:
        context.add_note(f"dropped {format_list(dropped)}: not samples")
    names = [""] * len(table) if name_column is None else table.get_text(name_column).to_pylist()
    annotations = {name: [row[column] for column in columns] for name, row in table.layout.sample_annotations.items()}
    labels = frozenset([0] if context.options.infer_labels and patterns.CLASS_ROW.fullmatch(names[0]) else [])
    layout = TableLayout(names, samples_in="columns", label_columns=labels, sample_annotations=annotations)
    index = pd.Index(ids, dtype="str") if table.has_header and option != "none" else None
    return replace(table.transpose(columns, layout), ids=index, id_column_name=table.titles[name_column or 0])


def _select_measure_columns(table: Table, columns: Array) -> tuple[Array, list[str]]:
    """Return the sample columns and their IDs, without the columns that hold other measures."""
    names = [table.names[column] for column in columns]
    for pattern in patterns.SAMPLE_MEASURES:
        matches = [match for name in names if (match := re.fullmatch(pattern, name))]
        if len(matches) > 1:
            return columns[np.isin(names, [match[0] for match in matches])], [match[1] for match in matches]
    # A column whose name has no digit, among numbered samples, is an annotation if its values are on another scale.
    is_sample = np.array([bool(re.search(r"\d", name)) for name in names], dtype=bool)
    if is_sample.sum() < max(3, len(names) / 2) or table.layout.samples_in or len(table) < 8:
        return columns, names
    low, high = np.nanquantile(table.numbers[:: len(table) // 500 + 1, columns[is_sample][:200]], [0.1, 0.9])
    for index in np.flatnonzero(~is_sample):
        values = table.numbers[:, columns[index]]
        is_sample[index] = max((values < low).mean(), (values > high).mean()) < 0.7
    return columns[is_sample], [name for name, keep in zip(names, is_sample, strict=True) if keep]
