"""Fitting of the default preprocessing."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from divide_fast.data import Array, MultiViewData
from divide_fast.data.validation import select_observed_rows, select_rows
from divide_fast.diagnostics.data_diagnostics import detect_clusters
from divide_fast.preprocessing.graph_views import reduce_graph_views
from divide_fast.preprocessing.preprocessor import Preprocessor
from divide_fast.preprocessing.reduction import reduce_view
from divide_fast.preprocessing.sentinels import fit_sentinels, mask_sentinels
from divide_fast.preprocessing.whitening import fit_metrics
from divide_fast.progress import track_progress


def fit_preprocessor(
    data: MultiViewData, rows: Array, parts: Collection[str], weights: Array | None, seed: int, device: torch.device
) -> Preprocessor:
    """Fit on `rows` of `data`, with the recipe's enabled `parts`. The view weights are fitted if `weights` is None."""
    subset = data if len(rows) == data.n_samples else select_rows(data, rows)
    all_rows, view_indices = np.arange(len(rows)), range(len(data.views))
    sentinels = fit_sentinels(subset, seed) if "sentinels" in parts else []
    subset = mask_sentinels(subset, sentinels)
    reductions = [
        reduce_view(select_observed_rows(subset, v, all_rows), seed, device, "column_selection" in parts)
        for v in track_progress(view_indices, "preprocessing", unit="view")
    ]
    if "links" in parts:
        for v, reduction in reduce_graph_views(reductions, data, seed, device).items():
            reductions[v] = reduction
    preprocessor = Preprocessor([reduction.projection for reduction in reductions], np.ones(len(reductions)), sentinels)
    preprocessor = preprocessor.fit_batch_corrector(data, seed, device)
    subset = preprocessor.mask_uninformative(subset)
    scores = preprocessor.compute_scores(subset, device)
    if preprocessor.batch_corrector is not None and preprocessor.batch_corrector.has_batch_effects:
        # That metric gives all batches the same axes, which would hide that they hold different groups.
        parts = set(parts) - {"mixture_metric"}
    has_clusters = partial(detect_clusters, subset, seed=seed)
    projections, weights = fit_metrics(reductions, scores, subset.mask, weights, has_clusters, parts, seed)
    return replace(preprocessor, projections=projections, weights=weights)
