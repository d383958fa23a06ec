"""Tables with typed columns: Parquet files and directories, and DataFrames."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from divide_fast.io.inference.patterns import make_natural_sort_key
from divide_fast.io.options import SourceContext
from divide_fast.io.tables.table import BYTES_PER_CELL, Table, TableLayout, build_table


def list_fragments(directory: Path) -> list[Path]:
    """Return the Parquet files of a dataset directory, in the order of their numbers."""
    paths = (path for pattern in ("*.parquet", "*.pq") for path in directory.rglob(pattern) if path.is_file())
    visible = (path for path in paths if not any(part[0] in "._" for part in path.relative_to(directory).parts))
    return sorted(visible, key=make_natural_sort_key)


def read_parquet(path: Path, context: SourceContext) -> list[Table]:
    fragments = list_fragments(path) if path.is_dir() else [path]
    metadata = list(map(pq.read_metadata, fragments))
    if any(item.schema.names != metadata[0].schema.names for item in metadata):
        raise context.make_error("its Parquet files have different columns. If they are views, name each file.")
    groups = [item.row_group(index) for item in metadata for index in range(item.num_row_groups)]
    # A list column has more values than the table has rows.
    value_count = sum(group.column(index).num_values for group in groups for index in range(group.num_columns))
    context.require_memory(value_count * BYTES_PER_CELL)
    reader = pq.ParquetDataset(list(map(str, fragments))) if path.is_dir() else pq.ParquetFile(path, pre_buffer=False)
    data = reader.read(use_threads=context.thread_count > 1)
    is_partitioned = any(fragment.parent != fragments[0].parent for fragment in fragments)
    columns = list(zip(data.column_names, data.columns, strict=True))
    indices = (data.schema.pandas_metadata or {}).get("index_columns", [])
    for index in indices:  # pandas stores evenly spaced IDs as a range in the metadata.
        if isinstance(index, dict) and (index["name"] or (index["start"], index["step"]) != (0, 1)):
            ids = range(index["start"], index["stop"], index["step"])
            if len(ids) == len(data) and not is_partitioned:
                columns.insert(0, (index["name"] or "", pa.chunked_array([ids])))
    columns.sort(key=lambda column: column[0] not in indices)
    return [_convert_columns(columns, context, has_row_order=not is_partitioned)]


def convert_dataframe(frame: pd.DataFrame, context: SourceContext) -> Table:
    columns = [(str(name), values) for name, values in frame.items()]
    if frame.index.name is not None or not frame.index.equals(pd.RangeIndex(len(frame))):
        columns.insert(0, (str(frame.index.name or ""), frame.index.to_series()))
    arrays = [(name, pa.array(values.astype("str") if values.dtype == object else values)) for name, values in columns]
    return _convert_columns([(name, pa.chunked_array(array)) for name, array in arrays], context)


def _convert_columns(columns: list[tuple[str, Any]], context: SourceContext, has_row_order: bool = True) -> Table:
    leaves = [leaf for name, column in columns for leaf in _flatten_column(name, column, context)]
    layout = TableLayout([name.removeprefix("__index_level_0__") for name, _ in leaves], has_row_order=has_row_order)
    return build_table(context, layout, pa.table([column for _, column in leaves], layout.names))


def _flatten_column(name: str, column: Any, context: SourceContext) -> Iterator[tuple[str, Any]]:
    """Yield columns of numbers or strings: one for each field of a struct and each element of a vector."""
    if pa.types.is_struct(column.type):
        for field, values in zip(column.type, column.flatten(), strict=True):
            yield from _flatten_column(f"{name}.{field.name}", values, context)
    elif pa.types.is_nested(column.type):
        lengths = [] if pa.types.is_map(column.type) else pc.list_value_length(column).drop_null().unique().to_pylist()
        if len(lengths) != 1:
            context.add_note(f"dropped {name!r}: nested values that are not vectors of one length")
        for index in range(lengths[0] if len(lengths) == 1 else 0):
            yield from _flatten_column(f"{name}[{index}]", pc.list_element(column, index), context)
    elif pa.types.is_decimal(column.type) or pa.types.is_float16(column.type):
        yield name, column.cast(pa.float64())
    else:
        is_numeric = pa.types.is_integer(column.type) or pa.types.is_floating(column.type)
        yield name, column if is_numeric else column.cast(pa.string()).fill_null("")
