"""Measures built on the distances between samples: the agreement between views, and the score of a clustering."""

from collections.abc import Sequence

import numpy as np

from divide_fast.data import Array
from divide_fast.linalg import compute_squared_norms

MAX_AGREEMENT_ROWS = 320
MIN_AGREEMENT_ROWS = 10
MIN_NEIGHBORHOOD_SIZE = 3
SCORE_NEIGHBOR_COUNT = 10


def compute_view_agreement(features: Sequence[Array], observed_mask: Array, seed: int) -> Array:
    """Return, per view, how far its neighborhoods coincide with those of the other views: 0 by chance, at most 1.

    `features` are per-view arrays with rows in random order, and 0 where `observed_mask` is False. No labels are used,
    since the view helped to form them. The result is NaN for a view that too few samples have together with another.
    """
    rng = np.random.default_rng(seed)
    agreement = np.full(len(features), np.nan)
    for index, is_observed in enumerate(observed_mask.T):
        rows = np.flatnonzero(is_observed & (observed_mask.sum(1) > 1))[:MAX_AGREEMENT_ROWS]
        if len(rows) < MIN_AGREEMENT_ROWS:
            continue
        others = [other for other in range(len(features)) if other != index]
        own_ranks, other_ranks = (
            _rank_neighbors(compute_distances([features[v][rows] for v in subset], observed_mask[rows][:, subset]), rng)
            for subset in ([index], others)
        )
        # The best of many sizes is above 0 by chance. Mismatching the samples measures by how much.
        permutations = (rng.permutation(len(rows)) for _ in range(min(64, 2 * (MAX_AGREEMENT_ROWS // len(rows)) ** 2)))
        chance = max(_compute_best_overlap(own_ranks, other_ranks[order][:, order]) for order in permutations)
        agreement[index] = max(0, _compute_best_overlap(own_ranks, other_ranks) - chance) / max(1 - chance, 1e-9)
    return agreement


def score_clustering(features: Sequence[Array], observed_mask: Array, labels: Array) -> float:
    """Return the silhouette of `labels` times their modularity on the neighbor graph; 0 for a single cluster.

    The silhouette alone prefers merging groups, and the modularity alone prefers splitting them.
    """
    from sklearn.metrics import silhouette_score  # slow to import, and a fit does not need it

    labels = np.unique(labels, return_inverse=True)[1]
    sizes, row_count = np.bincount(labels), len(labels)
    if not 1 < len(sizes) < row_count:
        return 0.0
    distances = np.sqrt(compute_distances(features, observed_mask))
    np.fill_diagonal(distances, 0)
    silhouette = silhouette_score(distances, labels, metric="precomputed")

    np.fill_diagonal(distances, np.inf)
    count = int(np.clip(row_count // 10, 1, SCORE_NEIGHBOR_COUNT))
    neighbor_labels = labels[np.argpartition(distances, count - 1)[:, :count]]
    in_degrees = np.bincount(neighbor_labels.ravel(), minlength=len(sizes)) / neighbor_labels.size
    modularity = np.mean(neighbor_labels == labels[:, None]) - in_degrees @ sizes / row_count
    return float(silhouette * max(modularity, 0))


def compute_distances(features: Sequence[Array], observed_mask: Array) -> Array:
    """Return the squared distance of each pair, as the mean over the views that both samples have.

    A pair with no common view gets the mean distance of the other pairs.
    """
    indicators, stacked = observed_mask.astype(np.float32), np.hstack(features)
    norm_sums = np.column_stack([compute_squared_norms(values) for values in features]) @ indicators.T
    counts = indicators @ indicators.T
    distances = (norm_sums + norm_sums.T - 2 * stacked @ stacked.T).clip(0) / counts.clip(1)
    return np.where(counts > 0, distances, distances.sum() / max(1, np.count_nonzero(counts)))


def _rank_neighbors(distances: Array, rng: np.random.Generator) -> Array:
    """Return the rank of each sample among each row's neighbors, 0 for the sample itself. Ties are broken at random."""
    distances = distances + 1e-4 * rng.random(distances.shape, np.float32)
    np.fill_diagonal(distances, -1)
    ranks = np.empty(distances.shape, np.int16)
    np.put_along_axis(ranks, np.argsort(distances), np.arange(len(ranks), dtype=np.int16), 1)
    return ranks


def _compute_best_overlap(ranks: Array, other_ranks: Array) -> float:
    """Return the chance-corrected overlap of the m nearest neighbors, for the best m up to half the samples."""
    row_count = len(ranks)
    sizes = np.arange(1, row_count // 2 + 1)
    shared_counts = np.bincount(np.maximum(ranks, other_ranks).ravel())[sizes].cumsum()
    expected = sizes / (row_count - 1)
    return float(((shared_counts / (row_count * sizes) - expected) / (1 - expected))[MIN_NEIGHBORHOOD_SIZE - 1 :].max())
