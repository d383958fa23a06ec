"""`load_views`: from files to aligned views."""

from typing import Any

import numpy as np

from divide_fast.data import MultiViewData, convert_to_slice
from divide_fast.data.missing_rows import compute_observed_mask, gather_rows
from divide_fast.io.align import align_rows
from divide_fast.io.collect import CollectedArrays, collect_arrays
from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.inference.masks import select_mask_columns
from divide_fast.io.memory_limits import configure_arrow
from divide_fast.io.options import Diagnostics, FittedSchema, ListOption, Options, SourceContext, SourceOption
from divide_fast.io.selection import merge_annotations, select_annotations, select_views
from divide_fast.io.source_array import SourceArray

type Annotations = dict[str, list[SourceArray]]  # The arrays that supply "labels", and those that supply "batch".


def load_views(
    *sources: Any,
    views: ListOption = None,
    labels: Any = None,
    batch: Any = None,
    mask: Any = None,
    drop: ListOption = None,
    categorical: ListOption = None,
    na_values: ListOption = None,
    id_column: SourceOption = None,
    samples_in: SourceOption = None,
    header: SourceOption = None,
    decimal: SourceOption = None,
    encoding: SourceOption = None,
    layer: SourceOption = None,
    pivot: SourceOption = None,
    known: FittedSchema | None = None,
) -> MultiViewData:
    """Read views of the same samples, and align their rows by ID.

    The options from `id_column` to `pivot` apply to every source, or to one as ``{file: value}`` or ``"file=value"``.
    An ambiguous file raises a ValueError that names the option to set, and one that would not fit a MemoryError.

    Parameters
    ----------
    *sources : paths, DataFrames, AnnData or MuData objects
        Text tables (plain or compressed), Excel, Parquet, 10x Genomics, .mat, .npz, .npy, .h5ad, .h5mu or .zarr.
    views : str or list, optional
        The views to use, by name or by index from 0, such as ``"0,1"``. All by default.
    labels, batch : str, path, array or Series, optional
        ``FILE``, ``COLUMN`` or ``FILE:COLUMN``. Neither is a feature. Labels are inferred unless ``"none"``.
    mask : str, path, array or DataFrame, optional
        ``FILE`` or ``FILE:FOLD``, counted from 0: samples by views, 1 where observed.
    drop, categorical, na_values : str or list, optional
        Columns that are not features, columns to one-hot encode, and additional cell values that mean missing.
    id_column, header : str or int, optional
        The ID column, by name or number, and the line of the column names. Numbers count from 1; ``"none"`` if absent.
    samples_in : {"rows", "columns"}, optional
    decimal : {"point", "comma"}, optional
    encoding : str, default="utf-8"
    layer : str, optional
        The AnnData layer to read instead of ``X``, or ``"raw"``.
    pivot : str or list, optional
        The columns ``SAMPLE,FEATURE,VALUE[,VIEW]`` of a long table.
    known : mapping, optional
        A fitted model's feature names, or feature count, by view. Columns are then read as they were for the fit.

    Returns
    -------
    MultiViewData
        Samples are in order of first appearance. ``notes`` lists what was dropped or inferred.
    """
    inputs = list(sources[0] if len(sources) == 1 and isinstance(sources[0], list | tuple) else sources)
    if not inputs:
        raise ValueError("load_views needs at least one file")
    by_source = {"id_column": id_column, "samples_in": samples_in, "header": header, "decimal": decimal}
    by_source |= {"encoding": encoding, "layer": layer, "pivot": pivot}
    lists = {"views": views, "drop": drop, "categorical": categorical, "na_values": na_values}
    options = Options.parse(by_source, lists, {"labels": labels, "batch": batch, "mask": mask}, known or {})
    context = SourceContext("", options, Diagnostics(), thread_count=configure_arrow())
    collected = collect_arrays(inputs, context)
    context.diagnostics.check_options_used(options)
    all_views, indices = select_views(collected.views, context)
    if not indices:
        arrays = [f"{array.context}: {array.name}" for array in collected.annotations + collected.views]
        keep_labels, name_view = format_option("labels", "none"), format_option("views", "NAME")
        raise InputError(f"no view was found, only {format_list(arrays)}. Use {keep_labels} or {name_view}.")
    masks = [select_mask_columns(collected.explicit["mask"], all_views, indices)] if mask is not None else []
    return _assemble_data([all_views[index] for index in indices], masks, _find_annotations(collected, options))


def _find_annotations(collected: CollectedArrays, options: Options) -> Annotations:
    selected: Annotations = {"batch": [], "labels": []}
    for keyword in selected:
        if keyword in collected.explicit:
            selected[keyword] = [collected.explicit[keyword]]
        elif (name := options.references[keyword].name) is not None:
            selected[keyword] = select_annotations(keyword, name, collected.annotations, collected.column_names)
    used_names = {array.name for arrays in selected.values() for array in arrays}
    unused = [a for a in collected.annotations if a.name not in used_names and not options.is_annotation(a.name)]
    if options.infer_labels and not selected["labels"]:
        return selected | {"labels": unused}
    for array in unused:
        array.context.add_note(f"excluded {array.name!r}: it looks like labels")
    return selected


def _assemble_data(views: list[SourceArray], masks: list[SourceArray], annotations: Annotations) -> MultiViewData:
    index, rows = align_rows(views, masks + annotations["labels"] + annotations["batch"])
    options, notes = views[0].context.options, views[0].context.diagnostics.notes
    observed_mask = np.empty((len(rows[views[0]]), len(views)), dtype=bool)
    for column, view in enumerate(views):
        is_observed = compute_observed_mask(view.values) & (True if view.observed_mask is None else view.observed_mask)
        observed_mask[:, column] = (rows[view] >= 0) & is_observed[rows[view]]
        for mask in masks:
            observed_mask[:, column] &= mask.values[rows[mask], column] | (rows[mask] < 0)
        if not observed_mask[:, column].any() and not options.fitted_schema:
            raise view.context.make_error(f"no sample has the view {view.name!r}")

    ids, has_view = None if index is None else index.to_numpy(object), observed_mask.any(axis=1)
    if not has_view.any():
        raise InputError("no sample has any view")
    if not has_view.all():
        suffix = "; IDs are the row numbers, from 0" if ids is None else ""
        ids = np.arange(len(has_view)).astype(str).astype(object) if ids is None else ids
        notes.append(f"dropped the samples that have no view: {format_list(ids[~has_view].tolist())}{suffix}")
        kept = convert_to_slice(np.flatnonzero(has_view))
        ids, observed_mask, rows = ids[kept], observed_mask[kept], {array: rows[array][kept] for array in rows}
    view_rows = {view: np.where(observed_mask[:, column], rows[view], -1) for column, view in enumerate(views)}
    return MultiViewData(
        views=[gather_rows(view.values, view_rows[view], view.context.require_memory) for view in views],
        mask=observed_mask,
        view_names=[view.name for view in views],
        feature_names=[view.feature_names for view in views],
        ids=ids,
        labels=merge_annotations("labels", annotations["labels"], rows),
        batch=merge_annotations("batch", annotations["batch"], rows),
        notes=list(dict.fromkeys(notes)),
    )
