"""Joint reading of the sources, since the IDs and length of each constrain the layout of the others."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.inference.id_assignment import infer_layouts
from divide_fast.io.inference.label_columns import extract_annotations, extract_column, mark_label_columns
from divide_fast.io.inference.masks import select_fold
from divide_fast.io.inference.matrices import orient_matrices
from divide_fast.io.inference.variables import classify_variables, extract_labels
from divide_fast.io.options import Reference, SourceContext
from divide_fast.io.readers.registry import open_source
from divide_fast.io.source_array import IdIndex, SourceArray, SourceContents, convert_to_labels
from divide_fast.io.tables.features import build_view
from divide_fast.io.tables.pivot import pivot_if_long
from divide_fast.io.tables.table import Table


@dataclass
class CollectedArrays(SourceContents):
    explicit: dict[str, SourceArray] = field(default_factory=dict)  # From the options labels, batch and mask.
    column_names: list[str] = field(default_factory=list)


def collect_arrays(sources: list[Any], root: SourceContext) -> CollectedArrays:
    result, references = CollectedArrays(), root.options.references
    opened = [open_source(source, replace(root, name=f"view{index}")) for index, source in enumerate(sources)]
    items = [(context, item) for context, data in opened for item in (data if isinstance(data, list) else [data])]
    for _, item in items:
        names = [*item.layout.sample_annotations, *item.names] if isinstance(item, Table) else item
        result.column_names += [] if isinstance(names, SourceContents) else filter(None, names)
    # The keys of these dictionaries are positions among the sheets of all sources.
    parsed = dict(enumerate(pivot_if_long(item) if isinstance(item, Table) else item for _, item in items))
    contents = {key: item for key, item in parsed.items() if isinstance(item, SourceContents)}
    tables = {key: item for key, item in parsed.items() if isinstance(item, Table)}
    variables = {key: (items[key][0], item) for key, item in parsed.items() if isinstance(item, dict)}

    # Tables that `views` omits may supply annotations, but must not affect how the others are read.
    excluded = {key: tables.pop(key) for key, table in list(tables.items()) if root.is_excluded(table.context.name)}
    explicit = {key: _open_reference(key, ref, root) for key, ref in references.items() if ref.source is not None}
    explicit_tables = {keyword: item for keyword, item in explicit.items() if isinstance(item, Table)}
    oriented = infer_layouts([*tables.values(), *explicit_tables.values()], _list_ids(contents))
    result.explicit = {keyword: item for keyword, item in explicit.items() if isinstance(item, SourceArray)}
    for keyword, table in zip(explicit_tables, oriented[len(tables) :], strict=True):
        is_mask = keyword == "mask"
        result.explicit[keyword] = _convert_table(table).views[0] if is_mask else extract_column(keyword, table)
    marked = mark_label_columns(oriented[: len(tables)], list(result.explicit.values()))
    contents |= dict(zip(tables, map(_convert_table, marked), strict=True))
    for position, table in excluded.items():
        with suppress(InputError):
            [table] = mark_label_columns(infer_layouts([table], _list_ids(contents)), [])
            if table.ids is None or any(table.ids.isin(ids).any() for ids in _list_ids(contents)):
                contents[position] = SourceContents([], extract_annotations(table))

    for position, (context, item) in list(variables.items()):  # A file of labels may also be among the sources.
        if len(item) == 1 and any(array.context.is_same_source(context) for array in result.explicit.values()):
            del variables[position]
    files = [classify_variables(item, context) for context, item in variables.values()]
    lengths = {len(array) for item in contents.values() for array in item.views + item.annotations}
    lengths |= {max(array.values.shape) for array in result.explicit.values()}
    contents |= dict(zip(variables, orient_matrices(files, lengths), strict=True))
    for _, content in sorted(contents.items()):
        result.views += content.views
        result.annotations += content.annotations
    return result


def _list_ids(contents: dict[int, SourceContents]) -> list[IdIndex]:
    return [view.ids for content in contents.values() for view in content.views[:1] if view.ids is not None]


def _convert_table(table: Table) -> SourceContents:
    view, annotations = build_view(table), extract_annotations(table)
    if view is None and not annotations:
        remedy = f"Check its delimiter and header, or select the other views with {format_option('views', 'NAME,NAME')}"
        raise table.context.make_error(f"no column holds numbers or categories ({format_list(table.names)}). {remedy}.")
    for array in annotations:
        array.is_whole_file = view is None and len(annotations) == 1
    return SourceContents([] if view is None else [view], annotations)


def _open_reference(keyword: str, reference: Reference, root: SourceContext) -> SourceArray | Table:
    source, name = reference
    if not isinstance(source, Path):
        index = source.index if isinstance(source, pd.Series | pd.DataFrame) else None
        ids = None if index is None or index.equals(pd.RangeIndex(len(index))) else index.astype("str")
        columns = list(map(str, source.columns)) if isinstance(source, pd.DataFrame) else None
        values = np.asarray(source) if keyword == "mask" else convert_to_labels(source)
        return SourceArray(replace(root, name=keyword), keyword, values, ids, columns)
    context, data = open_source(source, root)
    if keyword == "mask":
        if isinstance(data, dict):
            return SourceArray(context, context.name, select_fold(data, name, context))
        if isinstance(data, list) and len(data) == 1 and name in (None, "0"):
            return data[0]
        raise context.make_error("a mask is one table, or a .mat, .npz or .npy file, and only those have folds")
    if isinstance(data, list):
        matching = (table for table in data if name and (table.context.name == name or table.has_column(name)))
        return next(matching, data[0])
    if isinstance(data, SourceContents):
        candidates = [array for array in data.annotations if name in (None, array.name)]
    elif name in data or len(data) == 1:
        name = name if name in data else next(iter(data))
        labels = extract_labels(name, data[name], context)
        candidates = [] if labels is None else [SourceArray(context, name, convert_to_labels(labels))]
    else:
        candidates = [] if name else classify_variables(data, context).annotations
    if len(candidates) != 1:
        raise context.make_error(f"name the variable that holds the values, as {format_option(keyword, 'FILE:NAME')}")
    return candidates[0]
