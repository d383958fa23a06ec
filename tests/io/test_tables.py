"""Variants of one table give the same result as the clean file, or an error that names the cause."""

import bz2
import gzip

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal

from divide_fast.io import describe, load_views
from divide_fast.io.readers import csv

N = 12
RNG = np.random.default_rng(0)
FRAME = pd.DataFrame(
    {
        "id": [f"{i:04}" for i in RNG.permutation(N)],
        "weight": RNG.normal(0, 3000, N).round(2),
        "ratio": RNG.uniform(1, 9, N).round(3),
        "count": RNG.integers(0, 50, N),
        "sex": ["male", "female", "female"] * 4,
    }
)
FRAME.loc[4, "ratio"] = np.nan
CLEAN = FRAME.to_csv(index=False)
LINES = CLEAN.splitlines()
FEATURES = ["weight", "ratio", "count", "sex=female", "sex=male"]
VALUES = pd.get_dummies(FRAME.drop(columns="id")).to_numpy(float)


def join_lines(*lines):
    return "\n".join(lines) + "\n"


def format_weights(formatter, **options):
    return FRAME.assign(weight=FRAME.weight.map(formatter)).to_csv(index=False, **options)


def assert_clean(data):
    assert data.feature_names == [FEATURES]
    assert data.ids.tolist() == FRAME.id.tolist()
    assert_array_equal(data.views[0], VALUES)
    assert data.labels is None


EQUIVALENT_FILES = {
    "clean": CLEAN,
    "tabs": FRAME.to_csv(index=False, sep="\t"),
    "pipes": FRAME.to_csv(index=False, sep="|"),
    "spaces": FRAME.to_string(index=False, float_format=str),
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "quotes": FRAME.to_csv(index=False, quoting=1),
    "spaces before quotes": FRAME.to_csv(index=False, quoting=1).replace(",", ", "),
    "a late space before a quote": CLEAN.removesuffix("female\n") + ' "female"\n',
    "padding": CLEAN.replace(",", " , "),
    "NA": FRAME.to_csv(index=False, na_rep="NA"),
    "N/A": FRAME.to_csv(index=False, na_rep="N/A"),
    "spreadsheet error": FRAME.to_csv(index=False, na_rep="#DIV/0!"),
    "dash": FRAME.to_csv(index=False, na_rep="-"),
    "empty rows": join_lines("", LINES[0], ",,,,", *LINES[1:5], "", "   ", ",,,,", *LINES[5:], ",,,,"),
    "title": "Results, final\n\n" + CLEAN,
    "padded title": "Results 2024,,,,\n,,,,\n" + CLEAN,
    "comments": "sep=,\n# by: A, B, C, D, E\n" + CLEAN,
    "export details": "Study,Liver,A\nVersion,2,3\n\n" + CLEAN,
    "index name on its own row": join_lines(LINES[0].removeprefix("id"), "id,,,,", *LINES[1:]),
    "full-width letters": CLEAN.replace(",male", ",\uff4d\uff41\uff4c\uff45", 1),
    "serial dates": FRAME.assign(visit_date=45000).to_csv(index=False),
    "group names": "Details,Values,,,\n" + CLEAN,
    "units row": join_lines(LINES[0], ",kg,-,n,", *LINES[1:]),
    "totals": CLEAN + "Total,1,2,3,\n",
    "footnote": CLEAN + "\nSource: the lab\n",
    "padded footnote": CLEAN + "Source: the lab,,,,\n",
    "trailing delimiters": CLEAN.replace("\n", ",\n"),
    "some trailing delimiters": join_lines(*LINES[:3], LINES[3] + ",,", *LINES[4:]),
    "empty first column": join_lines(*("," + line for line in LINES)),
    "row names from R": join_lines(LINES[0].removeprefix("id,"), *LINES[1:]),
    "unnamed index": CLEAN.removeprefix("id"),
    "row numbers": FRAME.to_csv(),
    "IDs last": FRAME[[*FRAME.columns[1:], "id"]].to_csv(index=False),
    "remarks": FRAME.assign(Remarks="checked").to_csv(index=False),
    "dates": FRAME.assign(visit=["2024-01-31", "2024-02-01"] * 6).to_csv(index=False),
    "thousands commas": format_weights("{:,}".format),
    "thousands points": format_weights(lambda x: f"{x:_}".replace(".", ",").replace("_", "."), sep=";", decimal=","),
    "thousands spaces": format_weights(lambda x: f"{x:_}".replace("_", "\u00a0")),
    "minus sign": format_weights(lambda x: str(x).replace("-", "\u2212")),
    "parentheses": format_weights(lambda x: f"({-x})" if x < 0 else str(x)),
    "units in cells": format_weights("{} kg".format),
    "category case": CLEAN.replace(",male", ", Male ", 1),
}


@pytest.fixture(params=["typed", "strings"], autouse=True)
def parse_mode(request, monkeypatch):
    """Parsing every cell as text, the fallback for irregular files, must not change any result or message."""
    if request.param == "strings":
        monkeypatch.setattr(csv._BodyParser, "parse_typed", lambda *_: None)
    return request.param


@pytest.mark.parametrize("variant", EQUIVALENT_FILES)
def test_variant_equals_clean_file(write_file, variant):
    assert_clean(load_views(write_file(EQUIVALENT_FILES[variant])))


@pytest.mark.parametrize(("name", "compress"), [("T.CSV.GZ", gzip.compress), ("t.txt.bz2", bz2.compress)])
def test_compressed(write_file, name, compress):
    data = load_views(write_file(compress(CLEAN.encode()), name))
    assert_clean(data)
    assert data.view_names == [name[0]]


def test_excel_with_title_and_notes_sheet(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        pd.DataFrame(["Exported on Monday"]).to_excel(book, sheet_name="Info", index=False, header=False)
        FRAME.to_excel(book, sheet_name="Sheet1", index=False, startrow=3, startcol=1)
        book.sheets["Sheet1"]["B1"] = "A title"
        book.sheets["Sheet1"]["C5"] = str(FRAME.weight[0]).replace(".", ",")
    data = load_views(tmp_path / "t.xlsx")
    assert_clean(data)
    assert data.view_names == ["t"]


def test_excel_cells_merged_over_rows(tmp_path):
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        FRAME.to_excel(book, index=False)
        book.sheets["Sheet1"].merge_cells("E3:E4")
    assert_clean(load_views(tmp_path / "t.xlsx"))


@pytest.mark.parametrize("frame", [FRAME, FRAME.set_index("id"), FRAME.astype({"sex": "category"})])
def test_parquet_and_dataframes(tmp_path, frame):
    frame.to_parquet(tmp_path / "t.parquet")
    assert_clean(load_views(tmp_path / "t.parquet"))
    assert_clean(load_views(frame))


def test_parquet_vectors_flags_and_range_index(tmp_path):
    frame = pd.DataFrame({"v": [[1.0, 2.0], [3.0, 4.0]], "ok": [True, False]}, pd.RangeIndex(5, 7, name="id"))
    frame.to_parquet(tmp_path / "t.parquet")
    data = load_views(tmp_path / "t.parquet")
    assert data.ids.tolist() == ["5", "6"]
    assert data.views[0].tolist() == [[1, 2, 1], [3, 4, 0]]


def test_samples_in_columns_with_a_row_of_categories(write_file):
    path = write_file(FRAME.rename(columns={"id": "feature"}).T.to_csv(header=False))
    assert_clean(load_views(path))
    assert_clean(load_views(path, samples_in="columns"))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le"])
def test_other_encodings_need_the_option(write_file, encoding):
    path = write_file(("Résumé\n" + CLEAN).encode(encoding))
    with pytest.raises(ValueError, match=r"t\.csv.*UTF-8.*encoding=.*--encoding"):
        load_views(path)
    assert_clean(load_views(path, encoding=encoding))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("\n\n", "empty"),
        (LINES[0], "no rows"),
        (CLEAN + "0099,1.5", "line 14 has 2 fields"),
        (CLEAN.replace(",male\n", "\n", 1), "line 2 has 4 fields"),
        (CLEAN.replace(",male", ',"male', 2), "quote on line 2"),
        (CLEAN + "0099,1,2,3,male,9\n", "line 14 has 6 fields"),
        (CLEAN.replace(",male", ',"male', 1), "quote on line 2"),
        (CLEAN + "0099,about 3,1,1,male\n", "'about 3' in column 'weight'.*0099.*--drop weight"),
        (CLEAN + "0099,1,1,<x,male\n", "'<x' in column 'count'"),
        (CLEAN + "0099,inf,1,1,male\n", "not finite"),
        (CLEAN + ",1,1,1,male\n", "row 13 has values but no ID"),
        (CLEAN + LINES[1], f"duplicate IDs: '{FRAME.id[0]}'.*id_column=.*--id-column"),
        ("id\ta\nx\t1,234\ny\t5,678\n", "'1,234'.*decimal=.*--decimal"),
        ("a,b\nkg,cm\n1,2\n3,4\n5,6\n", "lines 1 and 2.*header=.*--header"),
        ("id,S1,S2\nalpha,1,2\nbeta,3,4\n", "rows.*columns.*samples_in=.*--samples-in"),
    ],
)
def test_errors_name_the_file_and_cause(write_file, text, message):
    with pytest.raises(ValueError, match=rf"t\.csv.*{message}"):
        load_views(write_file(text))


@pytest.mark.parametrize(
    ("text", "options", "values"),
    [
        ("id\ta\nx\t1,234\ny\t5,678\n", {"decimal": "comma"}, [[1.234], [5.678]]),
        ("id\ta\nx\t1,234\ny\t5,678\n", {"decimal": ["t.csv=point"]}, [[1234], [5678]]),
        ("id;a\nx;1,234\ny;5,678\n", {}, [[1.234], [5.678]]),
        ("id;a;b\nx;1.234;0,5\ny;5.678;2\n", {}, [[1234, 0.5], [5678, 2]]),
        ("dose\n1,5\n2,25\n3\n4,5\n", {}, [[1.5], [2.25], [3], [4.5]]),
        ("a,b\nkg,cm\n1,2\n3,4\n5,6\n", {"header": 1}, [[1, 2], [3, 4], [5, 6]]),
        ("id,S1,S2\nalpha,1,2\nbeta,3,4\n", {"samples_in": {"t": "columns"}}, [[1, 3], [2, 4]]),
        ("1.5,2\n3,4.5\n", {}, [[1.5, 2], [3, 4.5]]),
        ("# a b\n1.5 2\n3 4.5\n", {}, [[1.5, 2], [3, 4.5]]),
        ("0,1,2\n5,3,8\n2,2,7\n", {}, [[5, 3, 8], [2, 2, 7]]),
        ("0,1,2\n5,3,8\n", {"header": "none"}, [[0, 1, 2], [5, 3, 8]]),
        ("id,2019,2020\n7,1,2\n9,3,4\n", {}, [[1, 2], [3, 4]]),
        (",0,1\n0,5,3\n1,2,2\n", {}, [[5, 3], [2, 2]]),
        ("Country,2019,2020\nPeru,1,2\nSD,3,4\n", {}, [[1, 2], [3, 4]]),
        (",S1,S2\ng1,1,2\ng2,3,4\n", {}, [[1, 3], [2, 4]]),
        ("A,B,Gene\n1,2,x\n3,4,y\n", {}, [[1, 3], [2, 4]]),
        ("0,1\n5,6\n", {"known": {"t": ["0", "1"]}}, [[5, 6]]),
        ("s1,1,2\ns2,3,4\n", {}, [[1, 2], [3, 4]]),
        ("a,b\n1,2\n3,4\n", {"drop": "a"}, [[2], [4]]),
        ("a,b\n1,-999\nx,4\n", {"na_values": [-999, "x"]}, [[1, np.nan], [np.nan, 4]]),
        ("id,a\n1,<0.5\n2,2.5\n3,>= 9\n", {}, [[0.5], [2.5], [9]]),
        ("id,a,b\n1,<0.5,1\n2,2.5,2\n", {"na_values": "<0.5"}, [[np.nan, 1], [2.5, 2]]),
        ("id,a,b\n1,1,[Not Available]\n2,2,x\n", {}, [[1, np.nan], [2, 1]]),
        ("id,a,b\n1,05,1\n2,5,2\n3,05,3\n", {"categorical": "a"}, [[1, 0, 1], [0, 1, 2], [1, 0, 3]]),
        ("id,a,b\nx,1\ny,2,3\nz,4\n", {}, [[1, np.nan], [2, 3], [4, np.nan]]),
        ("id\ta\tb\nx\t1\ny\t2\t3\n", {}, [[1, np.nan], [2, 3]]),
        ('id,a,notes\nx,1,"two\nlines, quoted"\ny,2,one\n', {}, [[1], [2]]),
        ("x,y\n1,2\n3,2\n", {}, [[1, 2], [3, 2]]),
        ("id,a,g\n1,1,Aa\n2,2,AA\n3,3,Aa\n", {}, [[1, 0, 1], [2, 1, 0], [3, 0, 1]]),
        ("id,a,drug\n1,1,None\n2,2,NA\n3,3,x\n", {}, [[1, 1, 0], [2, np.nan, np.nan], [3, 0, 1]]),
        ("gene,length,A,B\nx,900,1,2\ny,800,3,4\n", {}, [[1, 3], [2, 4]]),
    ],
)
def test_small_tables(write_file, text, options, values):
    assert_array_equal(load_views(write_file(text), **options).views[0], values)


def test_large_count_table(write_file):
    counts = np.random.default_rng(0).poisson(2, (3000, 50))
    data = load_views(write_file(pd.DataFrame(counts).add_prefix("g").to_csv(index=False)))
    assert_array_equal(data.views[0], counts)
    assert data.views[0].flags.writeable


def test_late_decimal_comma_or_text_is_detected(write_file):
    rows = [f"s{i};{i % 7};{i % 5}" for i in range(70_000)]
    data = load_views(write_file(join_lines("id;a;b", *rows, "last;1,5;NA")))
    assert_array_equal(data.views[0][-2:], [[6, 4], [1.5, np.nan]])
    with pytest.raises(ValueError, match=r"'oops'.*70001"):
        load_views(write_file(join_lines("id;a;b", *rows, "last;oops;1")))


@pytest.mark.parametrize("header", [True, False])
@pytest.mark.parametrize("seed", range(12))
def test_random_matrices_round_trip(write_file, seed, header):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rng.integers(10, 300), rng.integers(2, 150))).round(rng.integers(1, 7))
    values[:, 1:][rng.random(values[:, 1:].shape) < 0.3 * (seed % 2)] = np.nan
    delimiter, decimal = [(",", "."), (";", ","), ("\t", ",")][seed % 3]
    text = pd.DataFrame(values).to_csv(index=False, header=header, sep=delimiter, decimal=decimal)
    assert_array_equal(load_views(write_file(text)).views[0], values)


@pytest.mark.parametrize("ids", [["NA", "null", "x"], ["1e3", "1.10", "007"], ["s1", "2", "03"], ["+1", "=A1", "#2"]])
def test_ids_stay_as_written(write_file, ids):
    text = join_lines("id,a", *(f"{name},{index}.5" for index, name in enumerate(ids)))
    assert load_views(write_file(text)).ids.tolist() == ids


def test_describe(write_file):
    text = describe(load_views(write_file(EQUIVALENT_FILES["dates"].replace("visit", "vi\x1bsit"))))
    assert "12 samples in 1 view" in text
    assert "5 features" in text
    assert "dropped 'vi\\x1bsit': dates" in text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"views": "3"}, "names no view.*'t'"),
        ({"views": "rna"}, "names no view.*'t'"),
        ({"labels": "nope"}, "neither a file nor a column.*'weight'"),
        ({"drop": "nope"}, "names no column"),
        ({"id_column": "nope"}, "the columns are 'id'"),
        ({"header": "other.csv=1"}, "other.csv"),
        ({"header": 0}, "line number"),
        ({"samples_in": "cells"}, "'rows' or 'columns'"),
        ({"encoding": "nope"}, "unknown"),
        ({"categorical": "nope"}, "names no column"),
        ({"batch": "nope"}, "neither a file nor a column"),
        ({"pivot": "a,b"}, "SAMPLE,FEATURE,VALUE"),
        ({"pivot": "id,sex,nope"}, "the columns are 'id'"),
    ],
)
def test_invalid_options(write_file, options, message):
    with pytest.raises(ValueError, match=message):
        load_views(write_file(CLEAN), **options)


@pytest.mark.parametrize("variant", ["clean", "tabs", "spaces", "decimal commas", "quotes", "NA", "title", "comments"])
def test_regular_files_are_parsed_as_floats(write_file, monkeypatch, parse_mode, variant):
    calls, parse_as_strings = [], csv._BodyParser.parse_as_strings
    monkeypatch.setattr(csv._BodyParser, "parse_as_strings", lambda self: calls.append(1) or parse_as_strings(self))
    assert_clean(load_views(write_file(EQUIVALENT_FILES[variant])))
    assert len(calls) == (parse_mode == "strings")


def test_blocks_split_only_outside_quotes(write_file, monkeypatch):
    monkeypatch.setattr(csv, "MAX_BLOCK_BYTES", 40)
    assert_clean(load_views(write_file(CLEAN)))
    notes = ["short", "short", "short", "a remark that is long enough to span blocks,\n" * 3] * 3
    assert_clean(load_views(write_file(FRAME.assign(notes=notes).to_csv(index=False))))


@pytest.mark.parametrize("ending", ["", "\n"])
def test_quoted_newline_in_the_last_row(write_file, ending):
    data = load_views(write_file(f'id,a,note\ns1,1.5,x\ns2,2.5,"two\nlines"{ending}'))
    assert (data.ids.tolist(), data.views[0].tolist()) == (["s1", "s2"], [[1.5], [2.5]])
