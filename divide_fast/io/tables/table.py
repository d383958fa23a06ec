"""The common form of parsed tables: a float matrix, with access to the text of each column."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from divide_fast.data import Array, convert_to_slice, make_row_chunks
from divide_fast.io.inference import patterns
from divide_fast.io.options import SourceContext
from divide_fast.io.source_array import IdIndex, SourceArray
from divide_fast.io.tables.number_parsing import (
    concatenate_strings,
    convert_to_text,
    infer_decimal_separator,
    match_regex,
    parse_numbers,
)

BYTES_PER_CELL = 17  # A float64 in Arrow's table and in ours, and a flag.
_QUANTITY = r"^(?P<prefix>[$€£¥]?)\s*(?P<number>[-+]?[\d.,]*\d)\s*(?P<suffix>[%€°\p{L}][\p{L}/²³]{0,7})?$"


@dataclass(frozen=True)
class TableLayout:
    """What a format's specification, or inference, determines about a table."""

    names: list[str]  # All empty if there is no header.
    data_start: int = 0
    samples_in: str | None = None  # "rows" or "columns"; None while undetermined.
    id_column: int | None = None
    label_columns: frozenset[int] = frozenset()  # Labels and batches.
    categorical_columns: frozenset[int] = frozenset()
    ignored_columns: frozenset[int] = frozenset()
    sample_annotations: dict[str, list[str]] = field(default_factory=dict)  # Metadata rows above the data, by name.
    declared_row_count: int | None = None
    end_marker: str = ""  # The line that follows the data, if any.
    has_comment_rows: bool = False  # Every row that starts with # is a comment.
    has_row_order: bool = True
    reasons: tuple[str, ...] = ()  # The inferences to report as notes.


def count_fields(row: list[str]) -> int:
    """Return the number of fields up to the last non-empty one."""
    return next((index for index in range(len(row), 0, -1) if row[index - 1].strip()), 0)


@dataclass
class Table:
    context: SourceContext
    layout: TableLayout
    numbers: Array  # NaN where a cell is missing or holds text.
    is_text: Array
    get_text: Callable[[int], pa.Array]  # Returns the cells of one column as strings.
    decimal_separator: str
    ids: IdIndex = None
    id_column_name: str = "1"

    def __len__(self) -> int:
        return len(self.numbers)

    @property
    def names(self) -> list[str]:
        return self.layout.names

    @cached_property
    def titles(self) -> list[str]:
        return [name or f"column {column + 1}" for column, name in enumerate(self.names)]

    @cached_property
    def has_header(self) -> bool:
        return any(self.names)

    @cached_property
    def has_text(self) -> Array:
        return self.is_text.any(axis=0)

    @cached_property
    def has_numbers(self) -> Array:
        result = ~np.isnan(self.numbers[:8]).all(axis=0)
        for column in np.flatnonzero(~result).tolist():
            result[column] = not np.isnan(self.numbers[:, column]).all()
        return result

    @cached_property
    def reserved_name_indices(self) -> list[int]:
        return patterns.find_reserved_names(self.names)

    @cached_property
    def index_column(self) -> int:
        return int((self.has_text | self.has_numbers).argmax())

    def find_column(self, name: str) -> int | None:
        """Return the index of the column with this name, or else with this number, counted from 1."""
        titles, key = [patterns.normalize_name(title) for title in self.titles], patterns.normalize_name(name)
        if key in titles:
            return titles.index(key)
        return int(name) - 1 if name.isdecimal() and 0 < int(name) <= len(titles) else None

    def has_column(self, name: str) -> bool:
        return name in self.layout.sample_annotations or self.find_column(name) is not None

    def find_blank_rows(self) -> Array:
        is_blank = np.isnan(self.numbers[:, 0]) & ~self.is_text[:, 0]
        is_blank[is_blank] = (np.isnan(self.numbers[is_blank]) & ~self.is_text[is_blank]).all(axis=1)
        return is_blank

    def make_array(self, name: str, values: Array) -> SourceArray:
        """Attach this table's IDs to `values`, which has one row per row of the table."""
        array = SourceArray(self.context, name, values, self.ids, id_column_name=self.id_column_name)
        array.blank_mask = self.find_blank_rows() if self.ids is None else None
        return replace(array, has_row_order=self.layout.has_row_order)

    def select_rows(self, row_mask: Array) -> "Table":
        if row_mask.all():
            return self
        indices, get_text = np.flatnonzero(row_mask), self.get_text
        rows, get_selected_text = convert_to_slice(indices), cache(lambda column: get_text(column).take(indices))
        return replace(self, numbers=self.numbers[rows], is_text=self.is_text[rows], get_text=get_selected_text)

    def transpose(self, columns: Array, layout: TableLayout) -> "Table":
        """Return the table whose rows are these columns."""

        def get_text(row: int) -> pa.Array:
            if not self.is_text[row, columns].any():
                return convert_to_text(numbers[:, row])
            return pa.array([self.get_text(column)[row].as_py() for column in columns.tolist()], pa.string())

        numbers, is_text = (matrix[:, convert_to_slice(columns)].T for matrix in (self.numbers, self.is_text))
        return replace(self, layout=layout, numbers=numbers, is_text=is_text, get_text=cache(get_text))


def build_table(context: SourceContext, layout: TableLayout, data: pa.Table, decimal: str | None = None) -> Table:
    """Convert Arrow columns of strings and of numbers. `decimal` is inferred if it is None."""
    if not data.num_rows or not data.num_columns:
        raise context.make_error("it has no rows of data")
    if layout.declared_row_count not in (None, len(data)):
        raise context.make_error(f"it declares {layout.declared_row_count:,} rows of data, but has {len(data):,}")
    layout = replace(layout, names=[patterns.clean_text(name) for name in layout.names])
    context.require_memory(9 * data.num_rows * data.num_columns)
    numbers, is_text = np.empty(data.shape, order="F"), np.zeros(data.shape, bool, order="F")
    is_string = np.array([data_type == pa.string() for data_type in data.schema.types])
    _copy_numeric_columns(data, np.flatnonzero(~is_string), numbers, context)
    # Integer columns are kept too, since IDs may exceed float64's precision.
    originals = {c: data[c] for c, data_type in enumerate(data.schema.types) if not pa.types.is_floating(data_type)}
    cells = concatenate_strings(values for column, values in originals.items() if is_string[column])
    decimal = decimal or infer_decimal_separator(cells, context, delimiter="")
    string_columns, na_values = np.flatnonzero(is_string), context.options.na_values
    for chunk in make_row_chunks(len(string_columns), len(numbers)):
        parsed = parse_numbers(cells[chunk.start * len(numbers) : chunk.stop * len(numbers)], decimal, na_values)
        for matrix, values in zip((numbers, is_text), parsed, strict=True):
            matrix.T[string_columns[chunk]] = values.reshape(-1, len(numbers))
    get_text = cache(lambda column: convert_to_text(originals.get(column, numbers[:, column])))
    table = Table(context, layout, numbers, is_text, get_text, decimal)
    _parse_quantities(table)
    if na_values:
        na_numbers = parse_numbers(pa.chunked_array([na_values]), decimal)[0]
        for chunk in make_row_chunks(*numbers.T.shape):
            numbers[:, chunk][np.isin(numbers[:, chunk], na_numbers)] = np.nan
    return table


def _copy_numeric_columns(data: pa.Table, columns: Array, numbers: Array, context: SourceContext) -> None:
    """Copy in blocks that stay in the cache. The threads share the cost of the page faults."""

    def copy_batch(batch: pa.RecordBatch, start: int) -> None:
        numbers[start : start + len(batch), target] = batch.to_tensor(null_to_nan=True, row_major=False).to_numpy()

    if len(columns):
        target = convert_to_slice(columns)
        batches = list(filter(len, data.select(columns.tolist()).to_batches(max(256, (1 << 17) // len(columns)))))
        context.map_in_threads(copy_batch, batches, np.cumsum([0, *map(len, batches)]).tolist())


def _parse_quantities(table: Table) -> None:
    """Convert columns such as 12 kg, 9.5 kg to numbers, if one unit is used throughout."""
    for column in np.flatnonzero(table.is_text.any(axis=0)).tolist():
        rows, name = table.is_text[:, column].copy(), table.names[column]
        number_count = (~np.isnan(table.numbers[:, column])).sum()
        if 2 * rows.sum() < number_count or patterns.is_id_name(name) or table.context.is_listed("categorical", name):
            continue
        cells = table.get_text(column)
        if not match_regex(cells.slice(rows.argmax(), 1), _QUANTITY).all():
            continue
        fields = pc.extract_regex(cells.filter(rows), _QUANTITY)
        if fields.null_count or any(len(fields.field(unit).unique()) > 1 for unit in ("prefix", "suffix")):
            continue
        # A letter after only some of the numbers, as in stages 2 and 2b, is not a unit.
        if not (number_count and fields.field("suffix")[0].as_py().isalpha()):
            parsed = parse_numbers(pa.chunked_array([fields.field("number")]), table.decimal_separator)
            table.numbers[rows, column], table.is_text[rows, column] = parsed
