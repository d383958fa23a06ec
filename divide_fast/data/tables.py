"""Conversion of one input table (array, sparse matrix, tensor or DataFrame of any library) to a view."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
import scipy.sparse as sp
import torch
from sklearn.utils import check_array

from divide_fast.data.dataset import View


def is_dataframe(table: Any) -> bool:
    """Whether `table` is an eager DataFrame of pandas, Polars, Arrow or another library that narwhals supports."""
    return not isinstance(table, np.ndarray) and (
        isinstance(table, pd.DataFrame) or nw.dependencies.is_into_dataframe(table)
    )


def to_pandas(table: Any) -> Any:
    """Return a DataFrame of any library as a pandas one, and any other table unchanged."""
    if isinstance(table, pd.DataFrame) or not is_dataframe(table):
        return table
    return nw.from_native(table, eager_only=True).to_pandas()


def get_column_names(table: Any) -> list[str] | None:
    is_named = isinstance(table, pd.DataFrame) and not table.columns.equals(pd.RangeIndex(table.shape[1]))
    return [str(column) for column in table.columns.tolist()] if is_named else None


def convert_to_view(table: Any, name: str) -> View:
    """Return `table` as a numeric 2-D array or a canonical CSR array. Errors refer to it as `name`."""
    if type(table) is np.ndarray and table.ndim == 2 and table.size and table.dtype.kind in "biuf":
        return table
    if isinstance(table, torch.Tensor):
        table = _convert_tensor(table)
    elif isinstance(table, pd.DataFrame):
        table = _convert_dataframe(table, name)
    elif isinstance(table, np.ma.MaskedArray):
        table = table.astype(float).filled(np.nan)
    try:
        view = check_array(table, accept_sparse="csr", ensure_all_finite=False)
        view = view.astype(float) if view.dtype == object else view
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    if sp.issparse(view):
        view = sp.csr_array(view, copy=not view.has_canonical_format)
        view.sum_duplicates()
    return view


def _convert_tensor(tensor: torch.Tensor) -> View:
    tensor = tensor.detach().cpu()
    tensor = tensor.float() if tensor.dtype == torch.bfloat16 else tensor
    if tensor.layout == torch.strided:
        return tensor.numpy()
    entries = tensor.to_sparse_coo().coalesce()
    return sp.coo_array((entries.values().numpy(), tuple(entries.indices().numpy())), shape=tensor.shape)


def _convert_dataframe(frame: pd.DataFrame, name: str) -> Any:
    dtypes = frame.dtypes
    distinct_dtypes = set(dtypes.tolist())
    for dtype in distinct_dtypes:
        if not pd.api.types.is_numeric_dtype(dtype) and not pd.api.types.is_object_dtype(dtype):
            column = next(column for column, other in dtypes.items() if other == dtype)
            raise ValueError(
                f"{name}, column {column!r} is not numeric. Make IDs the index, or let load_views encode categories"
            )
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in distinct_dtypes)
    return frame.to_numpy() if is_plain else frame
