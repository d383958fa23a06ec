"""The contents of summary.json."""

import math
from typing import Any

import numpy as np
import pandas as pd

from divide_fast import __version__
from divide_fast.batch_correction import group_rows_by_batch
from divide_fast.data import Array, MultiViewData
from divide_fast.report.samples import SampleResults


def summarize_fit(model: Any, data: MultiViewData, samples: SampleResults) -> dict[str, Any]:
    """Describe `model`, fitted on `data`. Undefined values are None."""
    batch_rows = {} if samples.batch is None else group_rows_by_batch(samples.batch)
    return {
        "version": __version__,
        "method": type(model).__name__,
        "settings": {name: value for name, value in model.get_params().items() if name != "verbose"},
        "backend": str(model.backend_),
        "device": str(model.device_),
        "n_samples": data.n_samples,
        "n_complete": int(data.mask.all(axis=1).sum()),
        "n_clusters": int(model.n_clusters_),
        **score_known_classes(data, samples.labels),
        "cluster_sizes": np.bincount(samples.labels, minlength=model.n_clusters_).tolist(),
        "has_clusters": model.has_clusters_,
        "cluster_p_value": model.cluster_p_value_,
        "stability": [_finite_or_none(stability) for stability in model.stability_],
        "batches": {
            name: np.bincount(samples.labels[rows], minlength=model.n_clusters_).tolist()
            for name, rows in batch_rows.items()
        },
        "k_scores": {str(k): float(score) for k, score in sorted(model.k_scores_.items()) if math.isfinite(score)},
        "views": [
            {
                "name": name,
                "n_features": data.views[v].shape[1],
                "n_present": int(data.mask[:, v].sum()),
                "n_filled": int(model.n_filled_[v]),
                "weight": _finite_or_none(model.view_weights_[v]),
                "agreement": _finite_or_none(model.view_agreement_[v]),
                "preparation": model.preparation_[v],
            }
            for v, name in enumerate(data.view_names)
        ],
        "notes": data.notes,
        "warnings": list(model.warnings_),
    }


def score_known_classes(data: MultiViewData, labels: Array) -> dict[str, float]:
    """Return ACC, NMI and ARI, or an empty dict if no sample has a known class."""
    if data.labels is None or pd.isna(data.labels).all():
        return {}
    from divide_fast.metrics import clustering_scores  # slow to import

    return clustering_scores(data.labels, labels)


def _finite_or_none(value: float) -> float | None:
    return float(value) if math.isfinite(value) else None
