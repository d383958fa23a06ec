"""Dispatch of each source to the reader for its format."""

import errno
import os
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd

from divide_fast.io.errors import InputError
from divide_fast.io.inference.header import drop_non_data_rows
from divide_fast.io.inference.variables import join_splits
from divide_fast.io.options import SourceContext, split_file_name
from divide_fast.io.readers import csv, matlab, numpy_files, parquet, single_cell, tenx, workbook
from divide_fast.io.source_array import SourceContents
from divide_fast.io.tables.table import Table

type SourceData = list[Table] | dict[str, Any] | SourceContents
"""Tables, named variables, or views that need no inference."""
type Reader = Callable[[Path, SourceContext], SourceData]

READERS: dict[str, Reader] = {
    **dict.fromkeys((".csv", ".tsv", ".tab", ".txt", ".dat", ".data", ".gct", ".res", ""), csv.read_csv),
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), workbook.read_workbook),
    **dict.fromkeys((".parquet", ".pq"), parquet.read_parquet),
    **dict.fromkeys((".h5ad", ".h5mu", ".zarr"), single_cell.read_single_cell),
    ".h5": tenx.read_hdf5,
    ".mtx": tenx.read_matrix_market,
    ".mat": matlab.read_matlab,
    ".npy": numpy_files.read_npy,
    ".npz": numpy_files.read_npz,
}


def open_source(source: object, context: SourceContext) -> tuple[SourceContext, SourceData]:
    """Read a source. A path replaces the name in `context`."""
    data: SourceData
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        context = replace(context, name=split_file_name(path.resolve() if path.is_dir() else path)[0], path=path)
        reader = _find_reader(path, context)
        try:
            data = reader(path, context)
        except ImportError as error:
            raise ImportError(f"{path} needs the hdf5 extra: pip install 'divide-fast[hdf5]'") from error
        except (InputError, MemoryError, PermissionError):
            raise
        except Exception as error:
            raise InputError(f"{path} cannot be read: it is corrupt, truncated or misnamed ({error})") from error
    elif isinstance(source, pd.DataFrame):
        data = [parquet.convert_dataframe(source, context)]
    elif single_cell.is_single_cell(source):
        data = single_cell.convert_single_cell(source, context)
    else:
        raise TypeError(f"a source must be a path, DataFrame, AnnData or MuData, not {type(source).__name__}")
    if isinstance(data, list):
        context.diagnostics.notes += [f"{t.context.name}: {reason}" for t in data for reason in t.layout.reasons]
        return context, list(map(drop_non_data_rows, data))
    return context, join_splits(data, context) if isinstance(data, dict) else data


def _find_reader(path: Path, context: SourceContext) -> Reader:
    if not path.exists():
        raise FileNotFoundError(errno.ENOENT, "No such file", str(path))
    if path.is_dir():
        if (path / "zarr.json").exists() or (path / ".zgroup").exists():
            return single_cell.read_single_cell
        if any(path.glob(tenx.MATRIX_GLOB)):
            return tenx.read_matrix_market
        if parquet.list_fragments(path):
            return parquet.read_parquet
        raise IsADirectoryError(errno.EISDIR, "Not a 10x, Zarr or Parquet directory; name its files", str(path))
    if (extension := split_file_name(path)[1]) not in READERS:
        raise context.make_error(f"{extension} files cannot be read. The formats are {' '.join(READERS)}.")
    if READERS[extension] not in (csv.read_csv, tenx.read_matrix_market) and path.suffix.lower() != extension:
        raise context.make_error("only text files can be read while compressed. Decompress it first.")
    if path.is_file() and not path.stat().st_size:
        raise context.make_error("it is empty")
    return READERS[extension]
