"""An .ods file, with the runs and merges that a spreadsheet program writes, reads like its CSV."""

import zipfile

import pytest
from numpy.testing import assert_array_equal

from divide_fast.io import load_views, memory_limits

OASIS = "urn:oasis:names:tc:opendocument:xmlns"
COVERED = "<table:covered-table-cell/>"


def format_cell(value=None, repeated=1, spanned=1):
    start = f'<table:table-cell table:number-columns-repeated="{repeated}" table:number-rows-spanned="{spanned}"'
    if value is None:
        return f"{start}/>"
    kind = '"string"' if isinstance(value, str) else f'"float" office:value="{value}"'
    return f"{start} office:value-type={kind}><text:p>{value}</text:p></table:table-cell>"


def format_row(*cells, repeated=1):
    return f'<table:table-row table:number-rows-repeated="{repeated}">{"".join(cells)}</table:table-row>'


def save_ods(path, **sheets):
    namespaces = " ".join(f'xmlns:{name}="{OASIS}:{name}:1.0"' for name in ("office", "table", "text"))
    tables = "".join(f'<table:table table:name="{name}">{"".join(rows)}</table:table>' for name, rows in sheets.items())
    body = f"<office:body><office:spreadsheet>{tables}</office:spreadsheet></office:body>"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f'<manifest:manifest xmlns:manifest="{OASIS}:manifest:1.0"/>')
        archive.writestr("content.xml", f"<office:document-content {namespaces}>{body}</office:document-content>")
    return path


def test_merged_and_repeated_cells_in_a_formatted_sheet(tmp_path, monkeypatch):
    lines, rows = ["id,a,b,site"], [format_row(format_cell(repeated=2), *map(format_cell, ["id", "a", "b", "site"]))]
    for i in range(12):
        site = "north" if i < 6 else "south"
        lines.append(f"{i:04},{i * i / 8},{i * i / 8},{site}")
        merged = COVERED if i % 6 else format_cell(site, spanned=6)
        rows.append(
            format_row(
                format_cell(repeated=2),
                format_cell(f"{i:04}"),
                format_cell(i * i / 8, repeated=2),
                merged,
                format_cell(repeated=1000),
            )
        )
    (tmp_path / "t.csv").write_text("\n".join(lines))
    padded = [format_row(format_cell(), repeated=3), *rows, format_row(format_cell(repeated=1024), repeated=10**6)]
    monkeypatch.setattr(memory_limits, "get_available_memory", lambda: 1e9)

    notes = [format_row(format_cell("Exported on Monday", spanned=2)), format_row(COVERED)]
    clean, data = load_views(tmp_path / "t.csv"), load_views(save_ods(tmp_path / "t.ods", Notes=notes, data=padded))
    assert list(data.ids) == list(clean.ids)
    assert data.feature_names == [["a", "b", "site=north", "site=south"]]
    assert_array_equal(data.views, clean.views)


@pytest.mark.parametrize("filler", [None, 1])
def test_a_small_file_that_expands_beyond_memory(tmp_path, monkeypatch, filler):
    rows = [
        format_row(format_cell(1)),
        format_row(format_cell(filler, repeated=10**4), repeated=2998),
        format_row(format_cell(repeated=9999), format_cell(1)),
    ]
    monkeypatch.setattr(memory_limits, "get_available_memory", lambda: 1e9)
    with pytest.raises(MemoryError, match=r"t\.ods needs about 3\.0 GB.*stray cells"):
        load_views(save_ods(tmp_path / "t.ods", sheet=rows))
