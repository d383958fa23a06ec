"""Excel and OpenDocument workbooks, with one table per sheet."""

import re
import zipfile
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from python_calamine import CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

from divide_fast.io import memory_limits
from divide_fast.io.errors import InputError
from divide_fast.io.inference.header import HEAD_ROW_COUNT, infer_header
from divide_fast.io.inference.patterns import REMARK
from divide_fast.io.options import SourceContext
from divide_fast.io.readers.opendocument import MergedRange, SheetExtent, scan_sheets
from divide_fast.io.tables.table import Table, build_table

BYTES_PER_CELL = 100  # A cell in the parser, as a Python object, and in the table.
_ADVICE = "Delete any stray cells far outside the table, or save the sheet as CSV."


def read_workbook(path: Path, context: SourceContext) -> list[Table]:
    extents = _check_archive_size(path, context) if zipfile.is_zipfile(path) else {}
    sheets, skipped_names = {}, []
    with CalamineWorkbook.from_path(path) as book:
        for metadata in (metadata for metadata in book.sheets_metadata if metadata.typ == SheetTypeEnum.WorkSheet):
            name, sheet = metadata.name, book.get_sheet_by_name(metadata.name, load_merged_cells=not extents)
            if sheet.start is None:
                continue
            rows = sheet.to_python()
            _fill_merged_cells(rows, extents[name].merged_ranges if extents else sheet.merged_cell_ranges, sheet.start)
            sheets[name] = rows, sheet.start[0] + 1
            is_hidden = metadata.visible != SheetVisibleEnum.Visible
            if (is_hidden or _is_notes_sheet(name, rows)) and not context.options.requests_view(name):
                skipped_names.append(name)
    if not sheets:
        raise context.make_error("it is empty")
    for name in skipped_names if len(skipped_names) < len(sheets) else []:
        del sheets[name]
        context.add_note(f"skipped the sheet {name!r}, which is hidden or holds no data")
    is_single = len(sheets) == 1 and not any(map(context.options.requests_view, sheets))
    tables = []
    for name, (rows, first_line) in sheets.items():
        sheet_context = context if is_single else replace(context, name=name, sheet=name)
        try:
            tables.append(_convert_sheet(rows, first_line, sheet_context))
        except InputError:
            if is_single or not context.is_excluded(name):
                raise
    return tables


def _fill_merged_cells(rows: list[list[Any]], merged_ranges: list[MergedRange], start: tuple[int, int]) -> None:
    """Copy the value of a cell that is merged over several rows to each of them."""
    for (top, left), (bottom, right) in merged_ranges:
        first_row, column = top - start[0], left - start[1]
        if left == right and 0 <= first_row < len(rows) and 0 <= column < len(rows[0]):
            for row in rows[first_row + 1 : bottom - start[0] + 1]:
                row[column] = rows[first_row][column]


def _is_notes_sheet(name: str, rows: list[list[Any]]) -> bool:
    """Return whether a sheet is named like notes, or holds only sentences and no repeated category."""
    columns = [[cell for cell in column if cell != ""] for column in zip(*rows[:HEAD_ROW_COUNT], strict=True)]
    is_prose = all(len(set(c)) == len(c) and not {float, int, bool} & set(map(type, c)) for c in columns)
    has_sentences = is_prose and (len(rows) == 1 or any(" " in str(cell) for column in columns for cell in column[1:]))
    return has_sentences or bool(REMARK.fullmatch(name))


def _convert_sheet(rows: list[list[Any]], first_line: int, context: SourceContext) -> Table:
    width = len(rows[0])
    head = [list(map(_format_cell, row)) for row in rows[: max(12, min(HEAD_ROW_COUNT, 20_000 // width))]]
    layout = infer_header(head, list(range(first_line, first_line + len(head))), context)
    columns = [_convert_column(cells) for cells in zip(*rows[layout.data_start :], strict=True)]
    layout = replace(layout, names=[*layout.names, *[""] * width][:width])
    return build_table(context, layout, pa.table(columns, [""] * len(columns)))


def _format_cell(cell: Any) -> str:
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)


def _convert_column(cells: Sequence[Any]) -> pa.Array:
    if set(map(type, cells)) <= {float, int} or all(type(cell) is float or cell == "" for cell in cells):
        return pa.array(np.array([np.nan if cell == "" else cell for cell in cells] if "" in cells else cells, float))
    # A stored 1.234 is formatted as 1.2340, which cannot be read as 1234.
    return pa.array(
        text + "0" if type(cell) is float and text[-4:-3] == "." and "e" not in text else text
        for cell, text in zip(cells, map(_format_cell, cells), strict=True)
    )


def _check_archive_size(path: Path, context: SourceContext) -> dict[str, SheetExtent]:
    """Raise if the rectangle around a sheet's values would not fit. Return the extents of OpenDocument sheets."""
    extents = {}
    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if member.filename == "content.xml":
                context.require_memory(3 * member.file_size)
                extents = scan_sheets(archive.read(member))
            elif member.filename.startswith("xl/sharedStrings"):
                context.require_memory(member.file_size)
            elif re.fullmatch(r"xl/worksheets/[^/]+\.xml", member.filename):
                context.require_memory(_count_excel_cells(archive, member) * BYTES_PER_CELL, _ADVICE)
    context.require_memory(sum(e.row_count * e.column_count for e in extents.values()) * BYTES_PER_CELL, _ADVICE)
    return extents


def _count_excel_cells(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> int:
    """Use the declared dimension if that fits. It also counts formatted cells, so otherwise find the filled ones."""
    with archive.open(member) as sheet:
        block = sheet.read(4096)
        row_count, column_count = _find_extent(re.findall(rb'<dimension ref="\w+:([A-Z]+)(\d+)"', block))
        if not row_count or row_count * column_count * BYTES_PER_CELL > memory_limits.get_available_memory():
            filled = re.compile(rb'<c r="([A-Z]+)(\d+)"[^>]*(?<!/)>(?!</c>)')
            blocks = chain([block], iter(lambda: sheet.read(1 << 22), b""))
            row_count, column_count = np.max([_find_extent(filled.findall(block)) for block in blocks], axis=0)
    return int(row_count * column_count)


def _find_extent(cells: list[tuple[bytes, bytes]]) -> tuple[int, int]:
    """Return the largest row and column numbers of cell references such as (b"AB", b"12")."""
    letters = max({column for column, _ in cells}, key=lambda column: (len(column), column), default=b"")
    column_count = sum((letter - 64) * 26**power for power, letter in enumerate(reversed(letters)))
    return max((int(row) for _, row in cells), default=0), column_count
