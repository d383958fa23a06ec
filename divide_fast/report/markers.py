"""Marker features: those whose mean differs most between a cluster and the other samples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from scipy import sparse

from divide_fast.data import VALUES_PER_CHUNK, Array, MultiViewData, View, make_row_chunks

MARKERS_PER_VIEW = 10
# Clusters are usually annotated by their positive markers, so a negative effect ranks at half its magnitude.
NEGATIVE_EFFECT_WEIGHT = 0.5


class Marker(NamedTuple):
    """A feature of a cluster. `effect` is the difference of the means over the feature's standard deviation."""

    cluster: int
    view: str
    feature: str
    rank: int
    effect: float
    mean_inside: float
    mean_outside: float
    view_index: int
    feature_index: int


class _Moments(NamedTuple):
    """Moments of the observed values minus `offset`. `counts` and `sums` have shape (n_clusters, n_features)."""

    counts: Array
    sums: Array
    sums_of_squares: Array
    offset: Array


def find_markers(data: MultiViewData, labels: Array, n_clusters: int) -> list[Marker]:
    """Return the top markers of each cluster in each view, from one pass over the observed values."""
    markers: list[Marker] = []
    for view_index, (view, observed_mask) in enumerate(zip(data.views, data.mask.T, strict=True)):
        if observed_mask.any():
            markers += _rank_markers(_compute_moments(view, observed_mask, labels, n_clusters), data, view_index)
    return sorted(markers, key=lambda marker: marker.cluster)


def compute_effects(view: View, observed_mask: Array, labels: Array, n_clusters: int) -> Array:
    """Return the effect of every feature in every cluster, of shape (n_clusters, n_features)."""
    moments = _compute_moments(view, observed_mask, labels, n_clusters)
    return np.array([effects for effects, _, _ in _compare_clusters(moments)])


def score_effects(effects: Array | float) -> Array:
    """Return the scores by which markers are ranked."""
    return np.maximum(effects, -NEGATIVE_EFFECT_WEIGHT * np.asarray(effects))


def _compute_moments(view: View, observed_mask: Array, labels: Array, n_clusters: int) -> _Moments:
    compute_moments = _compute_sparse_moments if sparse.issparse(view) else _compute_dense_moments
    return compute_moments(view, np.flatnonzero(observed_mask), labels, n_clusters)


def _make_indicator_matrix(labels: Array, n_clusters: int) -> sparse.csc_array:
    """Return the one-hot matrix of shape (n_clusters, n_samples), whose product sums rows by cluster."""
    n = len(labels)
    return sparse.csc_array((np.ones(n), labels, np.arange(n + 1)), shape=(n_clusters, n))


def _initialize_moments(labels: Array, n_clusters: int, offset: Array) -> _Moments:
    counts = np.outer(np.bincount(labels, minlength=n_clusters), np.ones(len(offset)))
    return _Moments(counts, np.zeros_like(counts), np.zeros(len(offset)), offset)


def _compute_dense_moments(view: View, rows: Array, labels: Array, n_clusters: int) -> _Moments:
    chunks = [rows[chunk] for chunk in make_row_chunks(len(rows), view.shape[1])]
    # Subtracting an observed value avoids cancellation in the variance of a feature with a large mean.
    offset = np.nan_to_num(np.fmin.reduce(view[chunks[0]], axis=0).astype(np.float64))
    counts, sums, sums_of_squares, _ = moments = _initialize_moments(labels[rows], n_clusters, offset)
    for chunk in chunks:
        block = view[chunk] - offset
        indicator = _make_indicator_matrix(labels[chunk], n_clusters)
        if (nan_mask := np.isnan(block)).any():
            block[nan_mask] = 0
            counts -= indicator @ nan_mask
        sums += indicator @ block
        sums_of_squares += np.einsum("ij,ij->j", block, block)
    return moments


def _compute_sparse_moments(view: View, rows: Array, labels: Array, n_clusters: int) -> _Moments:
    feature_count = view.shape[1]
    counts, sums, sums_of_squares, _ = moments = _initialize_moments(labels[rows], n_clusters, np.zeros(feature_count))
    for chunk in np.array_split(rows, 1 + view.nnz // VALUES_PER_CHUNK):
        block = view[chunk]
        block.sum_duplicates()
        values = block.data.astype(np.float64)
        flat_indices = np.repeat(labels[chunk].astype(np.int64) * feature_count, np.diff(block.indptr)) + block.indices
        nan_mask = np.isnan(values)
        values[nan_mask] = 0
        np.subtract.at(counts.ravel(), flat_indices[nan_mask], 1)
        np.add.at(sums.ravel(), flat_indices, values)
        sums_of_squares += np.bincount(block.indices, values**2, minlength=feature_count)
    return moments


def _compare_clusters(moments: _Moments) -> Iterator[tuple[Array, Array, Array]]:
    """Yield each cluster's effects, and the means inside and outside it.

    The effect is NaN for a feature that is constant, or unobserved inside or outside the cluster.
    """
    counts, sums, sums_of_squares, offset = moments
    total_count, total_sum = counts.sum(axis=0), sums.sum(axis=0)
    mean_squares = _divide_or_nan(sums_of_squares, total_count)
    variance = mean_squares - _divide_or_nan(total_sum, total_count) ** 2
    std = np.sqrt(np.where(variance > 1e-12 * mean_squares, variance, np.nan))
    for cluster_counts, cluster_sums in zip(counts, sums, strict=True):
        mean_inside = _divide_or_nan(cluster_sums, cluster_counts)
        mean_outside = _divide_or_nan(total_sum - cluster_sums, total_count - cluster_counts)
        yield (mean_inside - mean_outside) / std, mean_inside + offset, mean_outside + offset


def _divide_or_nan(sums: Array, counts: Array) -> Array:
    return sums / np.where(counts > 0, counts, np.nan)


def _rank_markers(moments: _Moments, data: MultiViewData, view_index: int) -> Iterator[Marker]:
    view_name, feature_names = data.view_names[view_index], data.feature_names[view_index]
    for cluster, (effects, means_inside, means_outside) in enumerate(_compare_clusters(moments)):
        scores = np.nan_to_num(score_effects(effects), posinf=0)
        top_indices = np.argpartition(-scores, min(MARKERS_PER_VIEW, len(scores)) - 1)[:MARKERS_PER_VIEW]
        top_indices = top_indices[scores[top_indices] > 0]
        for rank, j in enumerate(top_indices[np.lexsort((top_indices, -scores[top_indices]))].tolist(), start=1):
            name = f"column {j}" if feature_names is None else str(feature_names[j])
            statistics = float(effects[j]), float(means_inside[j]), float(means_outside[j])
            yield Marker(cluster, view_name, name, rank, *statistics, view_index, j)
