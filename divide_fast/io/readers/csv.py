"""Delimited text. The first lines determine the delimiter and the layout, and Arrow parses the rows."""

import bz2
import csv
import gzip
import io
import lzma
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mode
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv

from divide_fast.io.errors import InputError, format_list
from divide_fast.io.inference import patterns
from divide_fast.io.inference.header import HEAD_ROW_COUNT, infer_header
from divide_fast.io.options import SourceContext
from divide_fast.io.tables.number_parsing import (
    COMMON_NULL_VALUES,
    concatenate_strings,
    contains_character,
    infer_decimal_separator,
)
from divide_fast.io.tables.table import BYTES_PER_CELL, Table, TableLayout, build_table, count_fields

DELIMITERS = "\t;|, "  # In order of preference: commas also occur in numbers, and spaces in any text.
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
HEAD_BYTES = 1 << 16
MAX_BLOCK_BYTES = 1 << 24
_STRING_POOL = pa.default_memory_pool()  # Text columns fragment the system allocator, which configure_arrow may set.
_NULL_PATTERN = "|".join(map(re.escape, COMMON_NULL_VALUES))
_PLAIN_CELL = re.compile(r"-?(0|[1-9]\d{0,14})([.,]\d+)?([eE][+-]?\d+)?|" + _NULL_PATTERN)


def read_csv(path: Path, context: SourceContext) -> list[Table]:
    content = _decode_content(_read_content(path, context), context)
    delimiter = _infer_delimiter(_read_head(content, context))
    content = _remove_padding(content, delimiter)
    lines = _read_head(content, context)
    reader = _split_fields(lines, delimiter)
    rows_with_next_line = [(row, reader.line_num + 1) for row in reader]
    rows, line_numbers = [row for row, _ in rows_with_next_line], [1, *(line for _, line in rows_with_next_line)]
    layout = infer_header(rows, line_numbers[:-1], context)
    body = [row for row in rows[layout.data_start :] if any(row) and not _is_remark(row[0], len(row))]
    width = max(count_fields(layout.names), mode(map(len, body or [[""]])))
    layout = replace(layout, names=[*layout.names, *[""] * width][:width])

    first_line = line_numbers[layout.data_start]
    if (end := content.rfind(layout.end_marker.encode())) < 0:
        raise context.make_error(f"it is truncated: the line {layout.end_marker} is absent")
    start = len("".join(lines[: first_line - 1]).encode())
    blocks = _split_blocks(content, start, end, min(max(1 << 20, 2048 * len(lines[-1])), MAX_BLOCK_BYTES))
    parser = _BodyParser(context, layout, list(blocks), first_line, delimiter)
    # These options can name any column, whose text must then be preserved.
    needs_text = context.options.categorical or context.get_option("id_column") or context.get_option("pivot")
    data, decimal = (None if needs_text else parser.parse_typed(body)) or parser.parse_as_strings()
    del content, parser
    return [build_table(context, layout, data, decimal)]


def _read_content(path: Path, context: SourceContext) -> bytes:
    """Return the decompressed bytes. The first block predicts the memory that the whole table needs."""
    with path.open("rb") as file, DECOMPRESSORS.get(path.suffix.lower(), lambda stream: stream)(file) as stream:
        blocks = [head := stream.read(HEAD_BYTES)]
        cell_count = head.count(b"\n") + max(head.count(delimiter.encode()) for delimiter in DELIMITERS)
        cells_per_byte = min(cell_count / max(len(head), 1), 1)
        expansion = max(1 + 8 * cells_per_byte, BYTES_PER_CELL * cells_per_byte)
        if stream is file and file.seekable():
            context.require_memory(expansion * path.stat().st_size)
            return path.read_bytes()
        while block := stream.read(1 << 22):
            blocks.append(block)
            size, fraction = sum(map(len, blocks)), file.tell() / path.stat().st_size if file.seekable() else 1
            context.require_memory(max(2, expansion) * size / fraction - size)
    return b"".join(blocks)


def _decode_content(content: bytes, context: SourceContext) -> bytes:
    """Return valid UTF-8 without a byte-order mark. UTF-16 text is valid UTF-8 if it is ASCII, but has null bytes."""
    encoding = context.get_option("encoding")
    with suppress(UnicodeError):
        if encoding or not content.isascii():
            content = content.decode(encoding or "utf-8").removeprefix("\ufeff").encode()
        if 4 * content[:200].count(0) <= len(content[:200]):
            return content
    ansi, utf16 = (context.format_option("encoding", name) for name in ("cp1252", "utf-16"))
    raise context.make_error(f"it is not {encoding or 'UTF-8'} text. For Excel's CSV use {ansi}, or else {utf16}.")


def _read_head(content: bytes, context: SourceContext) -> list[str]:
    """Return enough lines to show the layout: many short ones, or a few long ones. Comments do not count."""
    option = context.get_option("header") or ""
    lines, row_count, byte_count = [], -int(option) if option.isdecimal() else 0, 0
    for line in io.TextIOWrapper(io.BytesIO(content), "utf-8", newline=""):
        lines.append(line)
        if not line.startswith(patterns.COMMENT_PREFIXES) or len(lines) > 10 * HEAD_ROW_COUNT:
            row_count, byte_count = row_count + 1, byte_count + len(line)
        if row_count >= HEAD_ROW_COUNT or (byte_count > HEAD_BYTES and row_count >= 12):
            break
    return lines


def _split_fields(lines: Iterable[str], delimiter: str) -> Any:
    """Split the head's lines, whose field counts vary. An unpaired quote in a comment is plain text."""
    lines = (line.replace('"', "") if line[0] in "#!" and line.count('"') % 2 else line for line in lines)
    lines = (line.strip() for line in lines) if delimiter == " " else lines
    return csv.reader(lines, delimiter=delimiter, skipinitialspace=True)


def _infer_delimiter(head: list[str]) -> str:
    """Return the delimiter that splits the most lines into equally many fields."""
    lines = [line for line in head if line.strip()]
    lines = [line for line in lines if not line.startswith(patterns.COMMENT_PREFIXES)] or lines
    best_delimiter, best_count = "\t", 0
    for delimiter in DELIMITERS:
        if not any(delimiter in line for line in lines) or (delimiter == " " and best_count):
            continue
        try:
            rows = list(_split_fields(lines, delimiter))
        except csv.Error:  # With the wrong delimiter, a wide row is one overlong field.
            continue
        counts = Counter(map(len, rows))
        width = max(counts, key=lambda length: (length > 1) * length * (counts[length] + 0.5))
        below = rows[list(map(len, rows)).index(width) :]
        is_plausible = 2 * sum(len(row) > 1 for row in below) > len(below)
        is_plausible &= counts[width] > 1 or len(rows) <= 2 or not counts[1]
        if delimiter == " ":
            is_plausible &= 2 * sum(bool(patterns.NUMBER_VALUE.fullmatch(cell)) for cell in below[-1]) > width
        elif delimiter == "," and width == 2 and len(rows[0]) == 1:  # Perhaps one column with decimal commas.
            is_plausible &= not all(re.fullmatch(r"-?\d+(,\d+)?\s*", line) for line in lines[1:])
        # Text rarely contains tabs, so lines that all have one are tab-separated even if they are ragged.
        count = len(below) if delimiter == "\t" and min(map(len, below)) > 1 else counts[width]
        if is_plausible and count > best_count:
            best_delimiter, best_count = delimiter, count
    return best_delimiter


def _remove_padding(content: bytes, delimiter: str) -> bytes:
    """Remove the spaces that Arrow would misread: those that align columns, and those before an opening quote."""
    if delimiter == " ":
        for padding, replacement in ((b"  ", b" "), (b"\n ", b"\n"), (b" \n", b"\n"), (b" \r", b"\r")):
            while padding in content:
                content = content.replace(padding, replacement)
        return content.strip(b" ")
    if b' "' in content[: content.rfind(b'"') + 1]:
        return re.sub(rb'([%s\n]) +"' % delimiter.encode(), rb'\1"', content)
    return content


def _split_blocks(content: bytes, start: int, end: int, size: int) -> Iterator[pa.Buffer]:
    """Split at newlines outside quotes. Arrow's own threads would hold every tokenized block in memory at once."""
    while start < end:
        stop = content.find(b"\n", start + size, end) + 1 or end
        stop = end if content.find(b'"', start, stop) >= 0 and content.count(b'"', start, stop) % 2 else stop
        yield pa.py_buffer(content)[start:stop]
        start = stop


def _is_remark(first_field: str, field_count: int) -> bool:
    """Return whether a line that does not fit the table is a comment or a footnote, and not a malformed row."""
    text = first_field.strip()
    is_sentence = field_count == 1 and " " in text and text[0].isalpha()
    return is_sentence or text.startswith((*patterns.COMMENT_PREFIXES, "*"))


@dataclass
class _BodyParser:
    context: SourceContext
    layout: TableLayout
    blocks: list[pa.Buffer]
    first_line: int
    delimiter: str

    def parse_typed(self, head: list[list[str]]) -> tuple[pa.Table, str] | None:
        """Return the columns and decimal separator, with floats where the head has them, or None if a row differs."""
        context, width = self.context, len(self.layout.names)
        head = head[: max(2, 10_000 // width)]
        text_columns = {0, *self.layout.categorical_columns, *patterns.find_reserved_names(self.layout.names)}
        text_columns |= {column for row in head for column, cell in enumerate(row) if not _PLAIN_CELL.fullmatch(cell)}
        head_cells = pa.chunked_array([[cell for row in head for cell in row]], pa.string())
        try:
            decimal = infer_decimal_separator(head_cells, context, self.delimiter)
            conversion = arrow_csv.ConvertOptions(default_column_type=pa.float64(), null_values=COMMON_NULL_VALUES)
            conversion.column_types = {str(column): pa.string() for column in text_columns}
            conversion.decimal_point = "," if decimal == "comma" else "."
            data = self._parse(width, conversion)
        except (InputError, pa.ArrowInvalid):
            return None
        cells = concatenate_strings([head_cells, *(data[column] for column in text_columns if column < width)])
        self._check_quotes(cells)
        return (data, decimal) if infer_decimal_separator(cells, context, self.delimiter) == decimal else None

    def parse_as_strings(self) -> tuple[pa.Table, str]:
        """Parse every cell as text. Absent fields are null, so that rows of any length can be validated."""

        def record_long_row(row: Any) -> str:
            long_widths.append(row.actual_columns)
            return "skip"

        width, long_widths = len(self.layout.names), list[int]()
        conversion = arrow_csv.ConvertOptions(default_column_type=pa.string())
        self.context.require_memory(2 * sum(map(len, self.blocks)))
        data = self._parse(width, conversion, pad_short_rows=True, invalid_row_handler=record_long_row)
        if long_widths:
            self.context.require_memory(4 * (len(data) + len(long_widths)) * max(long_widths))
            data = self._parse(max(long_widths), conversion, pad_short_rows=True)
        self._check_quotes(concatenate_strings(data.columns))
        data = pa.table([column.fill_null("") for column in self._validate_rows(data).columns[:width]], [""] * width)
        return data, infer_decimal_separator(concatenate_strings(data.columns), self.context, self.delimiter)

    def _parse(self, width: int, conversion: Any, **ragged: Any) -> pa.Table:
        blocks = self.blocks or [pa.py_buffer(b"\n")]
        reading = arrow_csv.ReadOptions(use_threads=False, column_names=list(map(str, range(width))))
        reading.block_size = min(max(map(len, blocks)) + 1, 1 << 30)
        parsing = arrow_csv.ParseOptions(delimiter=self.delimiter, newlines_in_values=True, **ragged)
        options = reading, parsing, conversion, _STRING_POOL if ragged else None
        return pa.concat_tables(self.context.map_in_threads(lambda block: arrow_csv.read_csv(block, *options), blocks))

    def _check_quotes(self, cells: pa.ChunkedArray) -> None:
        """If a field spans lines, check the quoting strictly: Arrow lets an unclosed quote absorb the later rows."""
        if any(contains_character(chunk, "\n") for chunk in cells.chunks):
            lines = io.TextIOWrapper(io.BytesIO(b"".join(self.blocks)), "utf-8", newline="")
            reader, line = csv.reader(lines, delimiter=self.delimiter, strict=True), self.first_line
            try:
                for _ in reader:
                    line = self.first_line + reader.line_num
            except csv.Error as error:
                raise self.context.make_error(f"a quote on line {line} is not closed ({error})") from None

    def _validate_rows(self, data: pa.Table) -> pa.Table:
        """Drop empty lines and remarks, and raise for a row with too few or too many fields."""
        width, required_count = len(self.layout.names), count_fields(self.layout.names) or len(self.layout.names)
        field_counts, filled_counts = np.zeros((2, len(data)), int)
        for index, column in enumerate(data.columns):
            field_counts += column.is_valid().to_numpy()
            is_filled = pc.binary_length(pc.ascii_trim_whitespace(column)).fill_null(0).to_numpy() > 0
            filled_counts[is_filled] = index + 1
        is_kept, is_short = (field_counts > 1) | (filled_counts > 0), field_counts < required_count
        misfits = np.flatnonzero(is_kept & (is_short | (filled_counts > width)))
        for row, first_field in zip(misfits, data[0].take(misfits).to_pylist(), strict=True):
            is_kept[row] = filled_counts[row] > 0 and not _is_remark(first_field, field_counts[row])
        if remarks := [data[0][row].as_py() for row in misfits[~is_kept[misfits]][:100] if filled_counts[row]]:
            self.context.add_note(f"skipped among the data: {format_list(remarks, 3)}")
        # A writer that trims trailing empty fields leaves none, but a truncated file ends without a newline.
        short_count, ends_with_newline = (is_kept & is_short).sum(), b"".join(self.blocks[-1:]).endswith(b"\n")
        has_empty_ending = (is_kept & (filled_counts < np.minimum(field_counts, required_count))).any()
        is_trimmed = self.delimiter != " " and not has_empty_ending
        if short_count and is_trimmed and (short_count > 1 or (self.delimiter == "\t" and ends_with_newline)):
            self.context.add_note(f"read the absent trailing fields of {short_count:,} lines as missing")
            is_short[:] = False
        for row in np.flatnonzero(is_kept & (is_short | (filled_counts > width)))[:1]:
            lines = [n for n, line in enumerate(b"".join(self.blocks).splitlines(), self.first_line) if line]
            problem = f"line {lines[row]} has {field_counts[row]} fields where the table has {width}"
            raise self.context.make_error(f"{problem}. Fix it, or use {self.context.format_option('header', 'LINE')}.")
        return data if is_kept.all() else data.filter(is_kept)
