"""Inference of a table's header, and of the rows above and below its data."""

import re
from collections.abc import Container
from statistics import mode

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from divide_fast.data import Array
from divide_fast.io.errors import format_list
from divide_fast.io.inference import patterns
from divide_fast.io.inference.id_column import is_counter
from divide_fast.io.options import SourceContext
from divide_fast.io.readers.omics_tables import match_specified_format
from divide_fast.io.source_array import is_integral
from divide_fast.io.tables.number_parsing import match_regex, parse_numbers
from divide_fast.io.tables.table import Table, TableLayout, count_fields

HEAD_ROW_COUNT = 200
HEAD_COLUMN_COUNT = 50
MAX_FOOTER_ROW_COUNT = 20
EMPTY, MISSING, NUMBER, TEXT = range(4)


def infer_header(rows: list[list[str]], line_numbers: list[int], context: SourceContext) -> TableLayout:
    """Return the column names and the first data row. The names are not padded to the width of the data."""
    option = context.get_option("header")
    if layout := match_specified_format(rows, context):
        return layout
    head = _TableHead(rows, line_numbers, context)
    if option is None or option == "none":
        header = None if option else head.find_header()
    elif int(option) in line_numbers and any(head.rows[line_numbers.index(int(option))]):
        header = line_numbers.index(int(option))
    else:
        raise context.make_error(f"header is set to line {option}, which is empty or past the table's start")
    if header is None:
        start = max((row + 1 for row in range(head.find_first_full_row()) if TEXT in head.kinds[row]), default=0)
    else:
        start = header + 1
        while start < len(rows) - 1 and head.is_subheader(start):
            start += 1
    skipped = [" ".join(filter(None, head.rows[row])) for row in range(start) if row != header and any(head.rows[row])]
    names = [] if header is None else _align_names(rows[header], [row for row in rows[start:] if any(row)])
    return TableLayout(names, start, reasons=(f"skipped above the data: {format_list(skipped, 3)}",) if skipped else ())


def _align_names(names: list[str], body: list[list[str]]) -> list[str]:
    """Remove NumPy's comment marker, and add the name that R omits above its row names."""
    if names[0].startswith("# "):
        return [names[0][2:], *names[1:]]
    body = body or [names]
    typical_length = mode(map(len, body))
    if names[0] == "#" and len(names) > typical_length:
        return names[1:]
    name_count, long_row_count = count_fields(names), sum(count_fields(row) > count_fields(names) for row in body)
    # A spreadsheet pads the short header at its end. The first name then resembles the second.
    shapes = {re.sub(r"[^\W_]+", "a", name) if re.search(r"\d", name) else name for name in names[:2]}
    is_padded = len(shapes) == 1 and _classify_cell(body[0][0]) == TEXT and 2 * long_row_count > len(body)
    is_short = long_row_count and (len(names) < typical_length or is_padded)
    return ["", *names[:name_count]] if is_short and names[0] else names


def _classify_cell(cell: str, missing_words: Container[str] = ()) -> int:
    kind = NUMBER if patterns.NUMBER_VALUE.fullmatch(cell) else MISSING if cell.lower() in missing_words else TEXT
    return kind if cell else EMPTY


def _is_column_name(cell: str) -> bool:
    is_reserved = patterns.FEATURE_ID.fullmatch(cell) or patterns.LABEL.fullmatch(cell)
    return len(cell) > 1 and (patterns.is_id_name(cell) or bool(is_reserved))


class _TableHead:
    def __init__(self, rows: list[list[str]], line_numbers: list[int], context: SourceContext) -> None:
        """Classify the cells of the first rows, and take the column types from their lower half."""
        width = min(HEAD_COLUMN_COUNT, max(map(len, rows), default=0))
        self.rows = [[patterns.clean_text(cell) for cell in row[:width]] + [""] * (width - len(row)) for row in rows]
        self.line_numbers, self.context = line_numbers, context
        missing_words = frozenset(map(str.lower, (*patterns.MISSING_NUMBER_WORDS, *context.options.na_values)))
        self.kinds = np.array([[_classify_cell(cell, missing_words) for cell in row] for row in self.rows], np.int8)
        if not self.kinds.any():
            raise context.make_error("it is empty")
        self.filled_counts = (self.kinds != EMPTY).sum(axis=1)
        is_comment = np.array([row[0].startswith(patterns.COMMENT_PREFIXES) for row in self.rows])
        is_filled = self.filled_counts >= min(2, int(self.filled_counts.max()))
        candidates = np.flatnonzero(is_filled & ~is_comment if (is_filled & ~is_comment).sum() > 1 else is_filled)
        body = self.kinds[candidates[len(candidates) // 2 :]]
        self.is_numeric = (body == NUMBER).sum(axis=0) > (body == TEXT).sum(axis=0)
        self.is_textual = ~self.is_numeric & (body == TEXT).any(axis=0)
        self.used_columns = np.flatnonzero((body != EMPTY).any(axis=0))
        # For each row, the cells of each kind in the numeric columns.
        self.number_counts = (self.kinds[:, self.is_numeric] == NUMBER).sum(axis=1)
        self.word_counts = (self.kinds[:, self.is_numeric] == TEXT).sum(axis=1)

    def is_complete(self, row: int) -> bool:
        return bool(self.kinds[row, self.used_columns[1:]].all())

    def is_title(self, row: int) -> bool:
        """Return whether a row is empty, or has text in at most half of the columns."""
        if len(self.used_columns) > 1 and self.is_complete(row):
            return False
        is_sparse = 2 * self.filled_counts[row] <= len(self.used_columns)
        return bool(not self.filled_counts[row] or (is_sparse and not self.number_counts[row]))

    def is_comment(self, row: int) -> bool:
        return self.rows[row][0].startswith(patterns.COMMENT_PREFIXES) and not self.number_counts[row]

    def is_subheader(self, row: int) -> bool:
        """Return whether a row below the header holds units, types or more names."""
        cells, text_kinds = self.rows[row], self.kinds[row, self.is_textual]
        if self.filled_counts[row] == 1 and _is_column_name(cells[0]) and not self.rows[row - 1][0]:
            return True  # Below a header of several rows, pandas writes the index name in its own row.
        if self.number_counts[row] or not (self.word_counts[row] or ("-" in cells and EMPTY in text_kinds)):
            return False
        has_name = self.is_comment(row) or (_is_column_name(cells[0]) and not patterns.LABEL.fullmatch(cells[0]))
        has_distinct_words = len(set(cells) - {""}) > self.word_counts[row] == self.is_numeric.sum() > 3
        return bool(TEXT not in text_kinds or has_name or has_distinct_words)

    def list_full_rows(self) -> list[int]:
        full_rows = [row for row in range(len(self.rows)) if not self.is_title(row)]
        # Export details such as "Version,2" may precede an empty row and the header.
        widest = next((row for row in full_rows if self.filled_counts[row] >= len(self.used_columns)), 0)
        if widest and not self.filled_counts[widest - 1] and self.word_counts[widest]:
            return full_rows[full_rows.index(widest) :]
        return full_rows

    def find_first_full_row(self) -> int:
        return next((row for row in self.list_full_rows() if not self.is_comment(row)), 0)

    def find_header(self) -> int | None:
        full_rows = self.list_full_rows()
        for row in full_rows if (fitted_columns := self.context.options.fitted_columns) else []:
            cells = {patterns.normalize_name(cell) for cell in self.rows[row] if cell}
            is_first = row == full_rows[0] < full_rows[-1]
            if is_first and len(cells) == self.filled_counts[row] > 1 and cells <= fitted_columns:
                return row
            # A fitted name in the first cell alone is a feature of a table with samples in columns.
            matches = {cell for cell in cells & fitted_columns if _classify_cell(cell) == TEXT}
            if 2 * len(matches) >= self.filled_counts[row] and matches - {patterns.normalize_name(self.rows[row][0])}:
                return row
        if not self.is_numeric.any():
            first = self.find_first_full_row()
            if not self.has_recurring_values(first):
                return first
            return first - 1 if first and self.filled_counts[first - 1] == len(self.used_columns) > 1 else None
        data_rows = (row for row in full_rows if self.number_counts[row] >= max(1, self.word_counts[row]))
        first_data_row = next(data_rows, len(self.rows) - 1)
        text_rows = [row for row in full_rows if row < first_data_row and self.word_counts[row]]
        if candidates := [row for row in text_rows if not self.is_comment(row)]:
            return self.select_header(candidates)
        if text_rows and self.filled_counts[text_rows[-1]] >= len(self.used_columns):
            return self.select_header([row for row in text_rows if self.is_complete(row)] or text_rows[-1:])
        return first_data_row if self.is_numeric_header(first_data_row) else None

    def select_header(self, candidates: list[int]) -> int:
        """Return the row with the most distinct names: group names and units repeat or leave cells empty."""
        last_empty_row = max((row for row in range(candidates[-1]) if not self.filled_counts[row]), default=-1)
        scores = {row: len(set(self.rows[row]) - {"", "-"}) for row in candidates if row > last_empty_row}
        best_rows = [row for row in scores if scores[row] == max(scores.values())]
        best_rows = [row for row in best_rows if _is_column_name(self.rows[row][self.used_columns[0]])][:1] or best_rows
        if len(best_rows) > 1:
            first, second = (self.line_numbers[row] for row in best_rows[:2])
            problem = f"it has several header rows: lines {first} and {second} could each hold the column names"
            raise self.context.make_error(f"{problem}. Choose one with {self.context.format_option('header', first)}.")
        return best_rows[0]

    def has_recurring_values(self, row: int) -> bool:
        """Return whether a row of a text-only table holds categories that recur below it, and so is data."""
        columns = [[other[column] for other in self.rows[row:]] for column in self.used_columns]
        recurs = [cell in below for cell, *below in columns if len(set(below)) < len(below)]
        return any(recurs) and not any(map(_is_column_name, self.rows[row])) and 2 * sum(recurs) > len(recurs)

    def is_numeric_header(self, row: int) -> bool:
        """Return whether a row of numbers holds names: column numbers, years, wavelengths or numeric IDs."""
        cells, index_column = self.rows[row], self.used_columns[0]
        below = [other for other in self.rows[row + 1 :] if any(other)]
        words = [cells[column] for column in self.used_columns if self.kinds[row, column] == TEXT]
        if not below or any(map(_is_column_name, words)):
            return bool(below)
        row_names = {other[index_column] for other in below}
        has_numeric_ids = len(row_names) == len(below) and all(map(str.isdecimal, row_names))
        has_row_names = "" not in row_names and (self.is_textual[index_column] or has_numeric_ids)
        if self.is_complete(row) and not cells[index_column] and has_row_names:
            return True

        numbers = parse_numbers(pa.chunked_array([cells, *below[:30]]), "point")[0].reshape(-1, len(cells))
        numbers = numbers[:, self.is_numeric & ~np.isnan(numbers[0])]
        names, values = numbers[0], numbers[1:]
        has_other_type = (
            len(set(names)) == len(names) and is_integral(names) and (values > np.floor(values)).mean() > 0.5
        )
        # A label column that was joined at the end restarts the count.
        counter = names[:-1] if len(names) > 3 and names[-1] == names[0] else names
        counts_columns = len(names) > 1 and is_counter(counter) and not any(map(is_counter, values))
        if (counts_columns and len(names) > 2) or (is_counter(names) and has_other_type):
            return True
        if len(names) >= 10 and (has_other_type or (_is_monotonic(names) and not any(map(_is_monotonic, values[:5])))):
            return True
        is_extreme = _is_monotonic(names) and ((names > values).all(axis=0) | (names < values).all(axis=0)).all()
        if is_extreme and len(names) > 1 and words and np.isin(names, np.arange(1900, 2100)).all():
            return True
        is_outlier = len(below) >= 8 and (counts_columns or (len(names) > 2 and (has_other_type or is_extreme)))
        has_digits = [bool(re.search(r"\d", other[index_column])) for other in (cells, *below)]
        is_word_above_ids = cells[index_column] in words and not has_digits[0] and all(has_digits[1:])
        if is_outlier or self.word_counts[row] or is_word_above_ids:
            line = self.line_numbers[row]
            remedies = " or ".join(self.context.format_option("header", value) for value in (line, "none"))
            raise self.context.make_error(
                f"line {line} ({format_list(cells, 4)}) may be names or data. Use {remedies}."
            )
        return False


def _is_monotonic(numbers: Array) -> bool:
    return bool((np.diff(numbers) > 0).all() or (np.diff(numbers) < 0).all())


def drop_non_data_rows(table: Table) -> Table:
    if table.layout.has_comment_rows:
        table = table.select_rows(~match_regex(table.get_text(0), "^#"))
    start = max(len(table) - MAX_FOOTER_ROW_COUNT, 0)
    is_filled = ~np.isnan(table.numbers[start:]) | table.is_text[start:]
    end, skipped = len(table), list[str]()
    for row in range(len(table) - 1, start, -1):
        columns = np.flatnonzero(is_filled[row - start])
        if not len(columns):
            continue
        if not table.is_text[row, columns[0]]:
            break
        cells = table.get_text(int(columns[0]))
        text, is_alone = cells[row].as_py(), len(columns) == 1 and is_filled.any(axis=0).sum() > 1
        is_remark = is_alone and (text.count(" ") > cells[0].as_py().count(" ") or text.startswith(("#", "`")))
        if not (is_remark or patterns.SUMMARY_ROW.fullmatch(text)) or pc.index(cells, text).as_py() < row:
            break
        end, skipped = row, [text, *skipped]
    if skipped:
        table.context.add_note(f"skipped below the data: {format_list(skipped, 3)}")
    return table.select_rows(np.arange(len(table)) < end)
