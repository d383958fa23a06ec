"""Each reader beside what a user would otherwise run.

    pytest benchmarks/test_readers.py --benchmark-columns=min

Text tables are about 100 MB; READER_MB sets another size, and the other files scale with it.
"""

import gzip
import os
import zipfile
from functools import partial

import anndata
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pytest
import scipy.io
from scipy import sparse

from divide_fast.io import load_views

MEGABYTES = float(os.environ.get("READER_MB", "100"))


def make_table(column_count, megabytes=MEGABYTES, counts=False, index_name="id", row_prefix="s", column_prefix="f"):
    rng = np.random.default_rng(0)
    shape = int(megabytes * 1e6 / (column_count * (2 if counts else 9.4) + 10)), column_count
    values = rng.poisson(1, shape) if counts else rng.normal(size=shape).round(6)
    table = pd.DataFrame(values).add_prefix(column_prefix)
    table.insert(0, index_name, [f"{row_prefix}{index}" for index in range(len(table))])
    return table


def write_csv(path, table, with_na=False, european=False):
    """Arrow writes these tables many times faster than pandas."""
    buffer = pa.BufferOutputStream()
    options = pyarrow.csv.WriteOptions(quoting_style="none", batch_size=1 << 16)
    pyarrow.csv.write_csv(pa.Table.from_pandas(table, nthreads=1), buffer, options)
    text = buffer.getvalue().to_pybytes()
    if with_na:
        text = text.replace(b",,", b",NA,")
    if european:
        text = text.translate(bytes.maketrans(b",.", b";,"))
    path.write_bytes(gzip.compress(text, 1) if path.suffix == ".gz" else text)


def make_mixed_table():
    table = make_table(20)
    table.iloc[::7, 1::2] = np.nan
    return table.assign(site=np.resize(["north", "south", "east"], len(table)))


def make_matrix():
    return np.random.default_rng(0).normal(size=(int(MEGABYTES * 1e6 / 800), 100))


def make_anndata():
    return anndata.AnnData(sparse.random_array((int(MEGABYTES * 100), 20_000), density=0.03, format="csr", rng=0))


def write_ods(path):
    """Write the XML directly, since pandas needs odfpy for this format."""
    table, namespace = make_table(100, MEGABYTES / 50), "urn:oasis:names:tc:opendocument:xmlns"
    text = '<table:table-cell office:value-type="string"><text:p>{0}</text:p></table:table-cell>'
    number = '<table:table-cell office:value-type="float" office:value="{0}"><text:p>{0}</text:p></table:table-cell>'
    rows = [map(text.format, table), *([text.format(name), *map(number.format, row)] for name, *row in table.values)]
    sheet = "".join(f"<table:table-row>{''.join(row)}</table:table-row>" for row in rows)
    prefixes = " ".join(f'xmlns:{name}="{namespace}:{name}:1.0"' for name in ("office", "table", "text"))
    body = f'<office:spreadsheet><table:table table:name="data">{sheet}</table:table></office:spreadsheet>'
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", f'<manifest:manifest xmlns:manifest="{namespace}:manifest:1.0"/>')
        archive.writestr("content.xml", f"<office:document-content {prefixes}>{body}</office:document-content>")


read_csv = pd.read_csv
CASES = {
    "tall.csv": (lambda path: write_csv(path, make_table(100)), read_csv),
    "narrow.csv": (lambda path: write_csv(path, make_table(10)), read_csv),
    "wide.csv": (lambda path: write_csv(path, make_table(20_000)), read_csv),
    "counts.csv": (lambda path: write_csv(path, make_table(1000, counts=True)), read_csv),
    "mixed.csv": (lambda path: write_csv(path, make_mixed_table(), with_na=True), read_csv),
    "transposed.csv": (
        lambda path: write_csv(path, make_table(500, index_name="gene", row_prefix="g", column_prefix="s")),
        read_csv,
    ),
    "european.csv": (
        lambda path: write_csv(path, make_table(100), european=True),
        partial(read_csv, sep=";", decimal=","),
    ),
    "tall.csv.gz": (lambda path: write_csv(path, make_table(100)), read_csv),
    "sheet.xlsx": (
        lambda path: make_table(100, MEGABYTES / 50).to_excel(path, index=False),
        partial(pd.read_excel, engine="calamine"),
    ),
    "sheet.ods": (write_ods, partial(pd.read_excel, engine="calamine")),
    "table.parquet": (lambda path: make_table(100).to_parquet(path), pd.read_parquet),
    "views.mat": (
        lambda path: scipy.io.savemat(path, {"X": make_matrix(), "Y": np.arange(len(make_matrix())) % 5}),
        scipy.io.loadmat,
    ),
    "views.npz": (lambda path: np.savez(path, X=make_matrix()), lambda path: dict(np.load(path))),
    "view.npy": (lambda path: np.save(path, make_matrix()), np.load),
    "cells.h5ad": (lambda path: make_anndata().write_h5ad(path), anndata.read_h5ad),
}


@pytest.fixture(scope="module", params=CASES)
def input_path(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("readers") / request.param
    CASES[path.name][0](path)
    yield path
    path.unlink()


@pytest.mark.parametrize("reader", ["load_views", "library"])
def test_reader(benchmark, input_path, reader):
    benchmark.group = input_path.name
    benchmark.pedantic(load_views if reader == "load_views" else CASES[input_path.name][1], (input_path,), rounds=3)
