"""The multi-view dataset, input validation and the fitted schema."""

from divide_fast.data.dataset import (
    VALUES_PER_CHUNK,
    Array,
    MultiViewData,
    View,
    convert_to_slice,
    make_row_chunks,
    sample_row_indices,
    sample_rows_per_view,
    subsample_rows,
)

__all__ = [
    "VALUES_PER_CHUNK",
    "Array",
    "MultiViewData",
    "View",
    "convert_to_slice",
    "make_row_chunks",
    "sample_row_indices",
    "sample_rows_per_view",
    "subsample_rows",
]
