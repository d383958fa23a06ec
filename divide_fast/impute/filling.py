"""Insertion of an imputer's estimates into the missing rows and cells of views."""

import numpy as np
import scipy.sparse as sp

from divide_fast.data import Array, MultiViewData, View, make_row_chunks
from divide_fast.data.density import to_dense
from divide_fast.data.missing_rows import find_entry_rows
from divide_fast.impute.imputer import Imputer
from divide_fast.impute.view_pca import ViewPCA
from divide_fast.progress import track_progress

SPARSE_GROWTH = 4
"""An imputed sparse row keeps this multiple of the mean number of entries per row."""


def fill_views(
    targets: list[View], column_maps: list[Array | None], data: MultiViewData, imputer: Imputer
) -> list[View]:
    """Return copies of `targets`, one per view of `data`, with the rows and cells that `data` lacks estimated.

    Column j of `data.views[v]` is column `column_maps[v][j]` of `targets[v]`, or absent if that is negative; None
    means the same columns. Columns of a target that the model lacks stay as they are.
    """
    results = [target.astype(target.dtype if target.dtype.kind == "f" else np.float64) for target in targets]
    for result, column_map, view in zip(results, column_maps, data.views, strict=True):
        if sp.issparse(result) and sp.issparse(view) and (nan_mask := np.isnan(view.data)).any():
            columns = view.indices[nan_mask] if column_map is None else column_map[view.indices[nan_mask]]
            result[find_entry_rows(view, nan_mask), columns] = np.nan  # these cells may hold a sentinel
    sparse_entries: list[list[tuple[Array, Array, Array]]] = [[] for _ in targets]
    incomplete_mask = ~data.mask | np.column_stack([_find_nan_rows(view) for view in data.views])
    incomplete_rows = np.flatnonzero(incomplete_mask.any(1))
    # Rows with the same incomplete views share chunks, so that fewer views are decoded per chunk.
    incomplete_rows = incomplete_rows[np.lexsort(incomplete_mask[incomplete_rows].T)]
    chunks = make_row_chunks(len(incomplete_rows), max(1024, sum(len(pca.center) for pca in imputer.pcas)))
    for chunk in track_progress(chunks, "imputing", unit="chunk"):
        rows = incomplete_rows[chunk]
        view_indices = np.flatnonzero(incomplete_mask[rows].any(0)).tolist()
        for v, estimates in zip(view_indices, imputer(data, rows, view_indices), strict=True):
            pca, column_map, result = imputer.pcas[v], column_maps[v], results[v]
            pca_columns = np.arange(len(pca.center)) if pca.columns is None else pca.columns
            columns = pca_columns if column_map is None else column_map[pca_columns]
            is_incomplete = incomplete_mask[rows, v]
            view_rows, estimates = rows[is_incomplete], estimates[is_incomplete][:, columns >= 0]
            missing_cells = np.isnan(to_dense(data.views[v][view_rows][:, pca_columns[columns >= 0]]))
            columns, is_observed = columns[columns >= 0], data.mask[view_rows, v]
            if sp.issparse(result):
                estimates[~is_observed] = _keep_largest(estimates[~is_observed], pca)
                estimates[is_observed] *= missing_cells[is_observed]
                entry_rows, entry_columns = estimates.nonzero()
                sparse_entries[v].append(
                    (view_rows[entry_rows], columns[entry_columns], estimates[entry_rows, entry_columns])
                )
            else:
                values = result[view_rows]
                values[~is_observed] = np.nan
                values[:, columns] = np.where(missing_cells | ~is_observed[:, None], estimates, values[:, columns])
                if pca.columns is not None:  # fitted columns that too few samples use are estimated as zero
                    fitted_columns = np.s_[:] if column_map is None else column_map[column_map >= 0]
                    values[:, fitted_columns] = np.nan_to_num(values[:, fitted_columns])
                result[view_rows] = values
    return [
        _insert_entries(result, observed_mask, entries) if sp.issparse(result) else np.asarray(result)
        for result, observed_mask, entries in zip(results, data.mask.T, sparse_entries, strict=True)
    ]


def _find_nan_rows(view: View) -> Array:
    if sp.issparse(view):
        return np.bincount(find_entry_rows(view, np.isnan(view.data)), minlength=view.shape[0]) > 0
    return np.concatenate([np.isnan(view[rows]).any(1) for rows in make_row_chunks(*view.shape)])


def _keep_largest(estimates: Array, pca: ViewPCA) -> Array:
    """Set all but the largest entries of each row to zero, so that a sparse view stays sparse."""
    dropped_count = 0 if pca.nonzeros_per_row is None else estimates.shape[1] - SPARSE_GROWTH * pca.nonzeros_per_row
    if 0 < dropped_count < estimates.shape[1]:
        np.put_along_axis(estimates, np.abs(estimates).argpartition(dropped_count, axis=1)[:, :dropped_count], 0, 1)
    return estimates


def _insert_entries(
    view: sp.csr_array, observed_mask: Array, entries: list[tuple[Array, Array, Array]]
) -> sp.csr_array:
    """Return the finite entries of the observed rows of `view`, and `entries` as (rows, columns, values)."""
    stored = view.tocoo()
    is_kept = observed_mask[stored.row] & ~np.isnan(stored.data)
    parts = [(stored.row[is_kept], stored.col[is_kept], stored.data[is_kept]), *entries]
    rows, columns, values = map(np.concatenate, zip(*parts, strict=True))
    return sp.csr_array((values.astype(view.dtype), (rows, columns)), shape=view.shape)
