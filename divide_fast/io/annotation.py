"""Writing a model's results to an AnnData or MuData object."""

from typing import Any

import numpy as np
import pandas as pd

from divide_fast.data import Array
from divide_fast.data.missing_rows import gather_rows
from divide_fast.io.errors import format_list
from divide_fast.io.readers.single_cell import is_single_cell
from divide_fast.io.source_array import IdIndex


def annotate(data: Any, model: Any, key: str = "divide") -> None:
    """Store a fitted model's clusters, confidence and embedding in an AnnData or MuData object.

    `data` gets ``obs[key]``, ``obs[key + "_confidence"]`` and ``obsm["X_" + key]``. Cells are matched by name to
    ``model.ids_``, or by position if the model has no IDs. A cell that the model was not fitted on gets NaN.
    """
    if not is_single_cell(data):
        raise TypeError(f"data must be an AnnData or MuData object, not {type(data).__name__}")
    try:
        labels, embedding = np.asarray(model.labels_), np.array(model.embedding_)
    except AttributeError as error:
        raise ValueError(f"model has no labels_ and embedding_: fit it first ({error})") from None
    rows = _match_cells(data.obs_names, getattr(model, "ids_", None), len(labels))
    data.obsm[f"X_{key}"] = gather_rows(embedding, rows)
    # Scanpy expects clusters as a categorical of strings.
    clusters, codes = np.unique(labels, return_inverse=True)
    data.obs[key] = pd.Categorical.from_codes(np.where(rows >= 0, codes[rows], -1), pd.Index(clusters).astype("str"))
    if hasattr(model, "confidence_"):
        data.obs[f"{key}_confidence"] = np.where(rows >= 0, np.asarray(model.confidence_)[rows], np.nan)


def _match_cells(cells: IdIndex, fitted_ids: Any, fitted_count: int) -> Array:
    """Return each cell's row in the model's results, or -1."""
    if fitted_ids is None or cells.equals(ids := pd.Index(fitted_ids).astype("str")):
        if len(cells) != fitted_count:
            raise ValueError(f"model was fitted on {fitted_count:,} samples without IDs, but data has {len(cells):,}")
        return np.arange(fitted_count)
    if not (cells.is_unique and ids.is_unique):
        raise ValueError("the cell names have duplicates: call data.obs_names_make_unique() before fitting")
    if ((rows := ids.get_indexer(cells)) < 0).all():
        raise ValueError(f"no cell of data ({format_list(cells, 3)}) is among model.ids_ ({format_list(ids, 3)})")
    return rows
