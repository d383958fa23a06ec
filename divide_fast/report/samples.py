"""A fit's per-sample results, matched to the rows and views of the data that they are written with."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from divide_fast.data import Array, MultiViewData, make_row_chunks

EMBEDDING_TOLERANCE = 0.02
"""Relative to the embedding's root mean square norm. It allows for a fit in another precision or on another device."""


@dataclass(frozen=True)
class SampleResults:
    """Arrays with one row per sample. `batch` and `p_values` may be None."""

    labels: Array
    confidence: Array
    embedding: Array
    batch: Array | None = None
    p_values: Array | None = None

    @classmethod
    def from_fit(cls, model: Any, rows: Array | slice = slice(None)) -> Self:
        batch = None if model.batch_ is None else model.batch_[rows]
        return cls(model.labels_[rows], model.confidence_[rows], model.embedding_[rows], batch)


def match_views(model: Any, data: MultiViewData) -> MultiViewData:
    """Return `data` with its views in the fitted order: by name if the names are the fitted ones."""
    if data.view_names != model.view_names_ and sorted(data.view_names) == sorted(model.view_names_):
        order = [data.view_names.index(name) for name in model.view_names_]
        data = replace(
            data,
            views=[data.views[v] for v in order],
            mask=data.mask[:, order],
            view_names=list(model.view_names_),
            feature_names=[data.feature_names[v] for v in order],
        )
    if (view_sizes := [view.shape[1] for view in data.views]) != list(model.view_sizes_):
        raise ValueError(f"data has views of {view_sizes} features, but model was fitted on {list(model.view_sizes_)}")
    return data


def match_samples(model: Any, data: MultiViewData) -> SampleResults:
    """Return the fit's results in the row order of `data`. Rows are matched by ID, or else verified by value."""
    if len(model.labels_) != data.n_samples:
        raise ValueError(f"data has {data.n_samples} samples, but model was fitted on {len(model.labels_)}")
    if model.ids_ is None or data.ids is None:
        _check_row_order(model, data)
        return SampleResults.from_fit(model)
    fitted_ids, ids = pd.Index(model.ids_).astype(str), pd.Index(data.ids).astype(str)
    if fitted_ids.has_duplicates or ids.has_duplicates:
        _check_row_order(model, data)
        return SampleResults.from_fit(model)
    rows = fitted_ids.get_indexer(ids)
    if len(unknown_ids := ids[rows < 0]):
        raise ValueError(
            f"data has {len(unknown_ids)} sample IDs that model was not fitted on, such as {unknown_ids[0]!r}; "
            "use predict for new samples"
        )
    return SampleResults.from_fit(model, slice(None) if fitted_ids.equals(ids) else rows)


def _check_row_order(model: Any, data: MultiViewData) -> None:
    """Raise ValueError unless every row of `data` has the embedding that the fit gave that row."""
    embedding = np.asarray(model.transform(replace(data, batch=model.batch_)))
    max_distance = EMBEDDING_TOLERANCE * np.linalg.norm(embedding) / np.sqrt(len(embedding))
    for rows in make_row_chunks(*embedding.shape):
        distances = np.linalg.norm(embedding[rows] - model.embedding_[rows], axis=1)
        if (distances > max_distance).any():
            raise ValueError(
                f"row {rows.start + np.argmax(distances > max_distance)} of data is not the sample that model was "
                "fitted on, and the rows cannot be matched by ID; pass the data in the order of the fit"
            )
