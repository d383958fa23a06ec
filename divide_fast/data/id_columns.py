"""Detection of the column that identifies the samples of DataFrames whose index does not."""

import re
from collections.abc import Collection, Hashable, Mapping

import pandas as pd

_ENTITY = r"sample|subject|patient|participant|cell|record|row|case|user|customer|person|item|donor"
_ID_NAME = re.compile(
    rf"(?i:id|uid|uuid|index|level_0|unnamed: 0|barcode|(?:{_ENTITY})(?:[\W_]?(?:id|no|nr|number|code))?)"
    r"|(?i:.+[\W_]id|id[\W_].+)|.*[a-z0-9](?:Id|ID)"
)
_MIN_ROWS_FOR_UNNAMED_ID = 10


def has_positional_index(table: pd.DataFrame | pd.Series) -> bool:
    """Whether the index is unnamed integers: row numbers, perhaps left over from filtering or shuffling."""
    return table.index.name is None and table.index.dtype.kind in "iu"


def find_id_columns(
    frames: Mapping[str, pd.DataFrame], feature_names: Collection[str], fitted_id_names: Collection[str]
) -> dict[str, list[Hashable]]:
    """Return the ID columns of each frame that has any, the one to match by first.

    A column of distinct strings or whole numbers qualifies if its name denotes an ID, if it is the frame's only
    text, or if it is the only one whose name and most of whose values recur in another frame. `feature_names`
    never qualify, and `fitted_id_names` always do.
    """
    id_columns = {}
    for view_name, frame in frames.items():
        other_frames = [other for name, other in frames.items() if name != view_name]
        columns = [column for column in frame.columns.drop_duplicates(keep=False).tolist() if isinstance(column, str)]
        columns = [column for column in columns if column not in feature_names]
        named = [
            column
            for column in columns
            if column in fitted_id_names or (_ID_NAME.fullmatch(column) and _is_id_like(frame, column, other_frames))
        ]
        if named or (columns and has_positional_index(frame)):
            id_columns[view_name] = named or _find_unnamed_id(frame, columns, other_frames)
    # A column that another frame shares is the one to match by; reset_index() adds "index" beside the real ID.
    for view_name, found in id_columns.items():
        shared = {column for name, others in id_columns.items() if name != view_name for column in others}
        found.sort(key=lambda column: (column in ("index", "level_0", "Unnamed: 0"), column not in shared))
    return {view_name: list(found) for view_name, found in id_columns.items() if found}


def _is_id_like(frame: pd.DataFrame, column: str, other_frames: list[pd.DataFrame]) -> bool:
    """Repeats in a shared, mostly distinct column are an error in the IDs, which alignment then reports."""
    values = frame[column]
    if values.dtype.kind in "bc" or (values.dtype.kind == "f" and (values.dropna() % 1 != 0).any()):
        return False
    distinct_count = values.nunique()
    is_shared = any(column in other.columns for other in other_frames)
    return distinct_count == len(values) or (is_shared and 2 * distinct_count > len(values))


def _find_unnamed_id(frame: pd.DataFrame, columns: list[str], other_frames: list[pd.DataFrame]) -> list[str]:
    kinds = dict(zip(frame.columns.tolist(), (dtype.kind for dtype in frame.dtypes.tolist()), strict=True))
    candidates = [
        column
        for column in columns
        if kinds[column] in "OUM" and pd.api.types.infer_dtype(frame[column]) in ("string", "datetime64")
    ]
    if not candidates and len(frame) >= _MIN_ROWS_FOR_UNNAMED_ID:
        candidates = [
            column
            for other in other_frames
            for column in other.columns.drop_duplicates(keep=False).intersection(columns)
            if kinds[column] in "iu" and frame[column].is_unique and frame[column].isin(other[column]).mean() > 0.5
        ]
    return candidates[:1] if len(set(candidates)) == 1 and frame[candidates[0]].is_unique else []
