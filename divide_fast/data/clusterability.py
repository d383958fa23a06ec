"""Checks that a dataset can be split into the requested number of clusters."""

import numpy as np
import scipy.sparse as sp

from divide_fast.data import MultiViewData, make_row_chunks
from divide_fast.data.validation import describe_view

MAX_VIEWS = 16


def check_clusterable(data: MultiViewData, n_clusters: int | str) -> None:
    if len(data.views) > MAX_VIEWS:
        raise ValueError(f"at most {MAX_VIEWS} views are supported, got {len(data.views)}; join related ones")
    for v in np.flatnonzero(~data.mask.any(0)):
        raise ValueError(f"{describe_view(data, int(v))} is missing for every sample; leave it out")
    required_count = 2 if isinstance(n_clusters, str) else n_clusters
    if required_count > data.n_samples:
        raise ValueError(
            f"n_clusters={n_clusters} needs at least {required_count} samples, but n_samples={data.n_samples}"
        )
    if (distinct_count := _count_distinct_rows(data, required_count)) < required_count:
        raise ValueError(
            f"n_clusters={n_clusters} needs at least {required_count} different samples, "
            f"but the rows are identical copies of {distinct_count}"
        )


def _count_distinct_rows(data: MultiViewData, limit: int) -> int:
    """Count distinct rows up to `limit`, by a random projection. A missing row counts as its view's first row."""
    rng = np.random.default_rng(0)
    projections = [rng.uniform(0.5, 1, view.shape[1]) / view.shape[1] for view in data.views]
    seen: set[tuple[float, ...]] = set()
    reference_values: dict[int, float] = {}
    for rows in make_row_chunks(data.n_samples, max(256, *(view.shape[1] for view in data.views))):
        signatures = np.zeros((rows.stop - rows.start, len(projections)))
        for v, (view, projection) in enumerate(zip(data.views, projections, strict=True)):
            observed_mask = data.mask[rows, v]
            chunk = view[rows][observed_mask].astype(np.float64)
            np.nan_to_num(chunk.data if sp.issparse(chunk) else chunk, copy=False)
            sums = chunk @ projection if sp.issparse(chunk) else (chunk * projection).sum(1)
            if observed_mask.any():
                signatures[:, v] = reference_values.setdefault(v, sums[0])
                signatures[observed_mask, v] = sums
                signatures[:, v] -= reference_values[v]
        seen.update(map(tuple, signatures.tolist()))
        if len(seen) >= limit:
            break
    return len(seen)
