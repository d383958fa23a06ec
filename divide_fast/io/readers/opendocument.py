"""The extent and merged cells of .ods sheets, which calamine does not report, by byte search and not an XML parse."""

import html
import re
from dataclasses import dataclass, field

type MergedRange = tuple[tuple[int, int], tuple[int, int]]  # The row and column of the first cell and of the last.

_SHEET = re.compile(rb'<table:table\s[^>]*?table:name="([^"]*)"')
_ROW = re.compile(rb'<table:table-row(?=[\s/>])(?:[^>]*?rows-repeated="(\d+)")?')
_MERGED_CELL = re.compile(rb'rows-spanned="(?!1")(\d+)"')


@dataclass
class SheetExtent:
    row_count: int = 0
    column_count: int = 0
    merged_ranges: list[MergedRange] = field(default_factory=list)


def scan_sheets(content: bytes) -> dict[str, SheetExtent]:
    """Return the extent of each sheet's values in content.xml, by sheet name."""
    extents, sheets = {}, _SHEET.split(content)
    for name, sheet in zip(sheets[1::2], sheets[2::2], strict=True):
        extents[html.unescape(name.decode())] = extent = SheetExtent()
        top, rows = 0, _ROW.split(sheet)
        for repeat_count, row in zip(rows[1::2], rows[2::2], strict=True):
            bottom = top + int(repeat_count or 1)
            if (last_value := row.rfind(b"office:value-type")) >= 0:
                extent.row_count = bottom
                extent.column_count = max(extent.column_count, _count_columns(row[: row.index(b">", last_value)]))
            for match in _MERGED_CELL.finditer(row):
                tag_start, tag_end = row.rfind(b"<", 0, match.start()), row.index(b">", match.end())
                if not re.search(rb'columns-spanned="(?!1")', row[tag_start:tag_end]):
                    column = _count_columns(row[:tag_start])
                    extent.merged_ranges.append(((top, column), (top + int(match[1]) - 1, column)))
            top = bottom
    return extents


def _count_columns(cells: bytes) -> int:
    tag_count = cells.count(b"<table:table-cell") + cells.count(b"<table:covered-table-cell")
    return tag_count + sum(int(count) - 1 for count in re.findall(rb'columns-repeated="(\d+)"', cells))
