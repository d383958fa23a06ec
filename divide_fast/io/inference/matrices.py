"""Inference of the sample axis of the matrices in .mat, .npz and .npy files."""

from collections import Counter
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse

from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.inference import patterns
from divide_fast.io.inference.masks import apply_stored_mask
from divide_fast.io.inference.variables import VariableRoles
from divide_fast.io.options import split_file_name
from divide_fast.io.source_array import SourceArray, SourceContents, convert_to_labels, convert_to_view, is_discrete

MAX_STACKED_VIEW_COUNT = 12


class NamedMatrix(NamedTuple):
    file: VariableRoles
    name: str
    values: Any


def orient_matrices(files: list[VariableRoles], other_counts: set[int]) -> list[SourceContents]:
    """Return each file's views with one row per sample. `other_counts` are the sample counts of other sources."""
    counts = {len(array) for file in files for array in file.annotations} | other_counts
    for file in files:
        _unstack_views(file, counts)
    matrices = [NamedMatrix(file, name, values) for file in files for name, values in file.matrices.items()]
    defaults = [matrix for matrix in matrices if matrix.name not in matrix.file.request_only_names]
    requested = [m for m in matrices if m.name not in m.file.request_only_names - {*m.file.context.options.views}]
    requested = [matrix for matrix in requested if not matrix.file.context.is_excluded(matrix.name)]
    if len(requested) < len(defaults):
        with suppress(InputError):  # The excluded views still show the orientation of the others.
            counts.add(_infer_sample_count(defaults, counts))
    sample_count = _infer_sample_count(requested, counts) if requested else 0
    return [_orient_file(file, {m.name: m.values for m in requested if m.file is file}, sample_count) for file in files]


def _unstack_views(file: VariableRoles, sample_counts: set[int]) -> None:
    """Split a single 3-D array of a few views. Any other array with more than two axes holds one image per sample."""
    for name, array in list(file.matrices.items()) if len(file.matrices) == 1 else []:
        count, axis = min(array.shape), np.argmin(array.shape)
        if array.ndim == 3 and axis != 1 and count <= MAX_STACKED_VIEW_COUNT and count not in sample_counts:
            file.matrices = {f"{name}{index}": view for index, view in enumerate(np.moveaxis(array, axis, 0))}


def _list_sample_counts(matrix: NamedMatrix) -> set[int]:
    """Return the lengths of the axes that could hold the samples."""
    first, last, axis_count = matrix.values.shape[0], matrix.values.shape[-1], matrix.values.ndim
    if orientation := matrix.file.context.get_option("samples_in"):
        return {first if orientation == "rows" else last}
    schema = matrix.file.context.options.fitted_schema
    fitted_views = [schema[matrix.name]] if matrix.name in schema else schema.values()
    feature_counts = {view if isinstance(view, int) else len(view) for view in fitted_views}
    if axis_count <= 2 and feature_counts & {first, last}:
        return {1 if axis_count == 1 else first if last in feature_counts else last}
    return {first, last}


def _infer_sample_count(matrices: list[NamedMatrix], other_counts: set[int]) -> int:
    choices = list(map(_list_sample_counts, matrices))
    # Optional matrices, such as class centers, need not have the sample count.
    required = [counts for counts, m in zip(choices, matrices, strict=True) if m.name not in m.file.optional_names]
    votes = Counter(count for counts in choices for count in counts)
    possible = set.intersection(*required) if required else set(votes)
    common = set.intersection(*choices) or possible & other_counts
    common = common or {count for count in possible if required or votes[count] > len(choices) / 2}
    common = common & other_counts or common

    context, row_counts = matrices[0].file.context, [matrix.values.shape[0] for matrix in matrices]
    shapes = ", ".join(f"{name} is {' x '.join(map(str, values.shape))}" for _, name, values in matrices[:8])
    # NumPy users put samples in rows, and MATLAB users in either axis.
    is_matlab = context.path is not None and split_file_name(context.path)[1] == ".mat"
    is_decided = common & other_counts or all(len(counts) == 1 for counts in choices)
    # Tall matrices with equal column counts may be views that lack some samples.
    if not common or (not is_decided and min(row_counts) > max(common) * (10 if is_matlab else 1)):
        sources = ", ".join(dict.fromkeys(str(matrix.file.context) for matrix in matrices))
        remedy = f"Choose the views with {format_option('views', 'NAME,NAME')}"
        remedy += f", or, if samples are in columns, use {format_option('samples_in', 'columns')}" if common else ""
        raise InputError(f"{sources}: the matrices have no IDs and share no number of samples ({shapes}). {remedy}.")
    if len(common) == 1 or (1 in common and is_matlab):
        return max(common)
    if len(set(row_counts)) == 1 and not (is_matlab and matrices[0].values.ndim == 2):
        return int(row_counts[0])
    if len(lengths := {len(v) for m in matrices for v in m.file.vectors.values() if is_discrete(v)} & common) == 1:
        return lengths.pop()
    remedies = " or ".join(format_option("samples_in", axis) for axis in ("rows", "columns"))
    raise context.make_error(f"samples may be rows or columns ({shapes}), and no labels decide it. Use {remedies}.")


def _orient_file(file: VariableRoles, matrices: dict[str, Any], sample_count: int) -> SourceContents:
    if not matrices:
        return SourceContents(annotations=_find_annotations(file, None))
    context, orientation = file.context, file.context.get_option("samples_in")
    matching = {name: matrix for name, matrix in matrices.items() if sample_count in (1, *matrix.shape)}
    if omitted := [name for name in matrices if name not in matching]:
        context.add_note(f"omitted {format_list(omitted)}: not one row for each of the {sample_count:,} samples")
    # A square matrix has the orientation of the others.
    are_transposed = {m.shape[0] != sample_count for m in matching.values() if m.shape[0] != m.shape[-1]}
    is_transposed = are_transposed == {True} or orientation == "columns"
    contents, transposed_names = SourceContents([], _find_annotations(file, sample_count)), []
    for name, matrix in matching.items():
        if matrix.ndim > 1 and matrix.shape[-1] == sample_count and (is_transposed or matrix.shape[0] != sample_count):
            matrix = matrix.T if sparse.issparse(matrix) else np.moveaxis(matrix, -1, 0)
            transposed_names.append(name)
        matrix = matrix if matrix.ndim == 2 else matrix.reshape(sample_count, -1)
        contents.views.append(SourceArray(context, name, convert_to_view(matrix, context)))
    if transposed_names and not orientation:
        context.add_note(f"read {format_list(transposed_names)} with samples in columns")
    apply_stored_mask(file.masks, contents.views)
    option = context.get_option("id_column")
    for name, vector in reversed(file.vectors.items()):
        is_id = name == option or (patterns.is_id_name(name) and not is_discrete(vector) and option != "none")
        for array in contents.views + contents.annotations if is_id and len(vector) == sample_count else []:
            array.ids = pd.Index([patterns.clean_text(str(item)) for item in convert_to_labels(vector)], dtype="str")
    return contents


def _find_annotations(file: VariableRoles, sample_count: int | None) -> list[SourceArray]:
    """Return the variables that are named as labels or batches, or else any vector of one class per sample."""
    context, options = file.context, file.context.options
    arrays = [a for a in file.annotations if sample_count in (None, len(a)) or options.is_annotation(a.name)]
    if ignored := [array.name for array in file.annotations if not arrays]:
        context.add_note(f"ignored {format_list(ignored)}: not one label for each of the {sample_count:,} samples")
    return arrays or [
        SourceArray(context, name, convert_to_labels(vector), is_whole_file=sample_count is None)
        for name, vector in file.vectors.items()
        if sample_count in (None, len(vector)) and vector.dtype.kind != "b" and is_discrete(vector)
    ]
