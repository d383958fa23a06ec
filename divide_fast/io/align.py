"""Row alignment of views, masks and annotations: by ID, or by position if no view has IDs."""

import re

import numpy as np

from divide_fast.data import Array
from divide_fast.io.errors import InputError, format_list, format_option
from divide_fast.io.source_array import IdIndex, SourceArray
from divide_fast.io.tables.number_parsing import convert_to_text, may_have_duplicates


def align_rows(views: list[SourceArray], extras: list[SourceArray]) -> tuple[IdIndex, dict[SourceArray, Array]]:
    """Return the sample IDs, and each array's row index for every sample, or -1. `extras` add no samples."""
    if not (with_ids := [view for view in views if view.ids is not None]):
        return None, _align_by_position(views, extras)
    if (view := next((view for view in views if view.ids is None), None)) is not None:
        raise view.context.make_error(
            f"it has no IDs, but {with_ids[0].context} has ({format_list(with_ids[0].ids, 3)}). Name its "
            f"ID column with {view.context.format_option('id_column', 'COLUMN')}, or, if all files list the "
            f"samples in the same order, use {format_option('id_column', 'none')}."
        )
    for array in views + extras:
        if array.ids is not None and may_have_duplicates(convert_to_text(array.ids)) and array.ids.has_duplicates:
            raise array.context.make_error(
                f"it has duplicate IDs: {format_list(array.ids[array.ids.duplicated()].unique())}. Make them unique, "
                f"or name another column with {array.context.format_option('id_column', 'COLUMN')}. If each is a "
                f"separate sample and all files list them in one order, use {format_option('id_column', 'none')}."
            )
    ids = views[0].ids
    for index in (view.ids for view in views[1:]):
        ids = ids if ids.equals(index) else ids.append(index[ids.get_indexer(index) < 0])
    rows = {view: np.arange(len(ids)) if ids.equals(view.ids) else view.ids.get_indexer(ids) for view in views}
    view_counts = np.sum([view_rows >= 0 for view_rows in rows.values()], axis=0)
    for view in views if len(views) > 1 else []:
        if not (view_counts[rows[view] >= 0] > 1).any():
            raise _make_no_match_error(view, views[1] if view is views[0] else views[0])
    if not any(view.context.get_option("id_column") for view in views):
        for view in views:
            _check_spelling(view, ids[(rows[view] >= 0) & (view_counts < len(views))], ids[rows[view] < 0])
    return ids, rows | {extra: _align_extra(extra, ids, views) for extra in extras}


def _make_no_match_error(array: SourceArray, other: SourceArray) -> InputError:
    """Suggest only the remedies that the IDs and feature names support."""
    ids, other_ids = array.ids, other.ids
    features, other_features = set(array.feature_names or ()), set(other.feature_names or ())
    if _normalize_ids(ids).isin(_normalize_ids(other_ids)).any():
        remedy = "They differ only in case, punctuation, leading zeros or R's X prefix: spell them identically."
    elif pair := _find_prefix_pair(ids, other_ids) or _find_prefix_pair(other_ids, ids):
        remedy = f"{pair[0]!r} is a prefix of {pair[1]!r}: shorten the longer IDs if they are the same samples."
    elif ids.isin(other_features).any() or other_ids.isin(features).any():
        remedy = f"One describes the other's features: select the data with {format_option('views', 'NAME,NAME')}."
    else:
        remedy = f"If another column holds the IDs, name it with {array.context.format_option('id_column', 'COLUMN')}."
        if features & other_features:
            remedy += f" If the samples are in columns, use {format_option('samples_in', 'columns')}."
        if len(ids) == len(other_ids):
            remedy += f" If the files list the same samples in one order, use {format_option('id_column', 'none')}."
    problem = f"no ID matches: it has {format_list(ids, 3)}, and {other.context} has {format_list(other_ids, 3)}"
    return array.context.make_error(f"{problem}. {remedy}")


def _find_prefix_pair(short_ids: IdIndex, long_ids: IdIndex) -> tuple[str, str] | None:
    """Find an ID that extends another by whole fields, as a sample barcode extends a patient barcode."""
    pairs = ((name[: match.start()], name) for name in long_ids[:1000] for match in re.finditer(r"[\W_]|.$", name))
    return next((pair for pair in pairs if pair[0] in short_ids), None)


def _normalize_ids(ids: IdIndex) -> IdIndex:
    """Undo the changes that spreadsheets and R's make.names apply to IDs."""
    lowercase = ids.str.lower().str.replace(r"^x([\W_]*\d)", r"\1", regex=True)
    return lowercase.str.replace(r"^0+|\.0$", "", regex=True).str.replace(r"[ -/:-@_|]", "-", regex=True)


def _check_spelling(array: SourceArray, unmatched_ids: IdIndex, absent_ids: IdIndex) -> None:
    """Raise if a sample is absent only because its ID was respelled, as when Excel converts 0007 to 7."""
    if not len(unmatched_ids) or not len(absent_ids):
        return
    unmatched_keys, absent_keys = _normalize_ids(unmatched_ids), _normalize_ids(absent_ids)
    for key in unmatched_keys.intersection(absent_keys)[:1]:
        raise array.context.make_error(
            f"it has the ID {unmatched_ids[unmatched_keys == key][0]!r} where another file has "
            f"{absent_ids[absent_keys == key][0]!r}. If they are one sample, spell them identically. If they are "
            f"two, {array.context.format_option('id_column', array.id_column_name)} takes IDs exactly as written."
        )


def _align_extra(extra: SourceArray, ids: IdIndex, views: list[SourceArray]) -> Array:
    if extra.ids is not None:
        if ((rows := extra.ids.get_indexer(ids)) < 0).all():
            raise _make_no_match_error(extra, views[0])
        if (rows < 0).any() and not extra.context.get_option("id_column"):
            _check_spelling(extra, extra.ids[ids.get_indexer(extra.ids) < 0], ids[rows < 0])
        return rows
    if not all(view.has_row_order and ids.equals(view.ids) for view in views):
        reason = "the views have no common row order"
    elif matching := [rows for rows in _list_row_selections(extra) if len(rows) == len(ids)]:
        extra.context.add_note("it has no IDs, so its rows follow the views' order")
        return matching[0]
    else:
        reason = f"it has {len(extra):,} rows for {len(ids):,} samples"
    raise extra.context.make_error(f"it has no IDs and cannot be matched by position: {reason}. Add an ID column.")


def _list_row_selections(array: SourceArray) -> list[Array]:
    """Return the rows that could be the samples: all, all up to the last non-blank one, or the non-blank ones."""
    all_rows = np.arange(len(array))
    if array.blank_mask is None or not array.blank_mask.any():
        return [all_rows]
    filled_rows = np.flatnonzero(~array.blank_mask)
    return [all_rows, all_rows[: filled_rows.max(initial=-1) + 1], filled_rows]


def _align_by_position(views: list[SourceArray], extras: list[SourceArray]) -> dict[SourceArray, Array]:
    selections = {array: _list_row_selections(array) for array in views + extras}
    for array in selections:
        if not array.has_row_order and any(other.context != array.context for other in selections):
            raise array.context.make_error("partitioning reordered its rows, and it has no IDs. Add an ID column.")
    common_counts = set.intersection(*({len(rows) for rows in choices} for choices in selections.values()))
    if not common_counts:
        counts = ", ".join(dict.fromkeys(f"{array.context} has {len(array):,}" for array in selections))
        id_option, axis_option = format_option("id_column", "COLUMN"), format_option("samples_in", "FILE=columns")
        remedy = f"Name the IDs with {id_option}, or correct {format_option('header', 'FILE=LINE')} or {axis_option}."
        raise InputError(f"without IDs, files need equal numbers of rows, but {counts}. {remedy}")
    rows = {array: next(r for r in choices if len(r) == max(common_counts)) for array, choices in selections.items()}
    for extra in extras:
        if extra.ids is not None:
            extra.context.add_note("the views have no IDs, so its rows are matched by position")
    # A row that is blank in every view is spacing.
    blank_masks = [view.blank_mask[rows[view]] for view in views if view.blank_mask is not None]
    is_sample = ~np.all(blank_masks, axis=0) if len(blank_masks) == len(views) else slice(None)
    return {array: array_rows[is_sample] for array, array_rows in rows.items()}
