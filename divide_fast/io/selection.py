"""Selection of the requested views, labels and batches among those that the sources contain."""

from collections import defaultdict
from functools import reduce

import numpy as np
import pandas as pd

from divide_fast.data import Array
from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.inference.patterns import make_names_unique, normalize_name
from divide_fast.io.options import SourceContext
from divide_fast.io.source_array import SourceArray


def select_views(candidates: list[SourceArray], context: SourceContext) -> tuple[list[SourceArray], list[int]]:
    """Return the views that indices refer to, renamed uniquely, and the indices of the requested ones."""
    requested = context.options.views
    views = [view for view in candidates if not view.requires_request]
    views += [view for view in candidates if view.requires_request and context.options.requests_view(view.name)]
    for view, name in zip(views, make_names_unique(view.name for view in views), strict=True):
        view.name = name
    names = [normalize_name(view.name) for view in views]
    indices = []
    for name in requested:
        if name.isdecimal() and int(name) < len(views):
            indices.append(int(name))
        elif normalize_name(name) in names:
            indices.append(names.index(normalize_name(name)))
        else:
            available = list(dict.fromkeys([*(view.name for view in candidates), *context.diagnostics.excluded_views]))
            raise InputError(f"{format_option('views', name)} names no view. They are {format_list(available, 20)}.")
    if len(set(indices)) < len(indices):
        raise InputError(f"{format_option('views', ','.join(requested))} names a view twice")
    return views, indices or list(range(len(views)))


def select_annotations(keyword: str, name: str, candidates: list[SourceArray], columns: list[str]) -> list[SourceArray]:
    """Return the columns, or else the files, that the option `labels` or `batch` names."""
    key = normalize_name(name)
    matches = [array for array in candidates if normalize_name(array.name) == key]
    matches = matches or [a for a in candidates if a.is_whole_file and normalize_name(a.context.name) == key]
    if not matches:
        available = f" The columns are {format_list(columns, 12)}." if columns else ""
        raise InputError(f"{format_option(keyword, name)} is neither a file nor a column.{available}")
    return matches


def merge_annotations(keyword: str, arrays: list[SourceArray], rows: dict[SourceArray, Array]) -> Array | None:
    """Return one value per sample. A column that several files share is merged, unless the copies conflict."""
    if not arrays:
        return None
    copies_by_name = defaultdict(list)
    for array in arrays:
        copies_by_name[normalize_name(array.name)].append(np.append(array.values, np.array([None]))[rows[array]])
    first, *others = map(_merge_copies, copies_by_name.values())
    options, notes = arrays[0].context.options, arrays[0].context.diagnostics.notes
    sources = list(dict.fromkeys(f"{array.name!r} in {array.context}" for array in arrays))
    description = " and ".join(sources[:3]) + (" and others" if len(sources) > 3 else "")
    partitions = {None if values is None else pd.factorize(values)[0].tobytes() for values in (first, *others)}
    if first is not None and len(partitions) == 1:
        notes.append(f"{keyword}: {description}, never used as a feature")
        return first
    problem = f"{description} label the samples differently. Choose one with {format_option(keyword, 'FILE[:COLUMN]')}"
    are_label_files = all(array.is_whole_file for array in arrays) and not options.fitted_schema
    if keyword == "batch" or options.references["labels"].name is not None or are_label_files:
        raise InputError(f"{problem}.")
    notes.append(f"{problem}; none is used, as labels or as a feature")
    return None


def _merge_copies(copies: list[Array]) -> Array | None:
    merged = reduce(lambda first, second: np.where(pd.isna(first), second, first), copies)
    return None if any(((merged != copy) & pd.notna(copy)).any() for copy in copies[1:]) else merged
