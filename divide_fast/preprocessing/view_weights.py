"""Label-free weights of the views."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse.csgraph import connected_components
from torch import Tensor

from divide_fast.data import Array, sample_rows_per_view
from divide_fast.linalg.dense import decompose_symmetric, draw_normal
from divide_fast.linalg.neighbors import find_multiview_neighbors
from divide_fast.preprocessing.reduction import ViewReduction
from divide_fast.preprocessing.scalers import AdjacencyNormalizer
from divide_fast.preprocessing.view_relevance import ClusterTest, compute_relevance
from divide_fast.tensors import normalize_rows, to_array, to_tensor

MIN_WEIGHT = 0.02
MAX_ROWS = 2048
MIN_PAIRED_ROWS = 20
NEIGHBOR_COUNT = 5
COPY_THRESHOLD = 0.5


def compute_view_weights(
    features: Sequence[Tensor],
    scores: Sequence[Tensor],
    mask: Array,
    reductions: Sequence[ViewReduction],
    has_clusters: ClusterTest,
    seed: int,
) -> Array:
    """Return a weight in [MIN_WEIGHT, 1] per view, from rows in random order.

    A view is relevant if another view, not a copy of it, confirms its neighbors. Relevant views are then weighted by
    how well their own neighbors reproduce the structure of all of them together. Copies share one view's weight.
    """
    if len(features) == 1:
        return np.ones(1)
    structures = np.array([reduction.structure for reduction in reductions])
    has_indicators = np.array([reduction.has_indicators for reduction in reductions])
    is_graph = np.array([isinstance(reduction.projection.scaler, AdjacencyNormalizer) for reduction in reductions])
    rows = sample_rows_per_view(mask, seed, MAX_ROWS)
    row_indices, mask = to_tensor(rows, features[0].device), mask[rows]
    features, scores = [x[row_indices] for x in features], [x[row_indices] for x in scores]
    observed = to_tensor(mask, row_indices.device).float()
    neighbors = [_find_view_neighbors(x, mask[:, v], seed) for v, x in enumerate(features)]
    copy_groups = _group_copies(scores, observed)
    is_copy = copy_groups[:, None] == copy_groups

    agreements = to_array(torch.stack([_compare_neighbors(features, observed, *pair) for pair in neighbors]))
    paired_counts = mask.T.astype(int) @ mask
    is_comparable = ~is_copy & (paired_counts >= MIN_PAIRED_ROWS)
    relevance = compute_relevance(agreements * is_comparable, structures, has_indicators, has_clusters)
    is_unpaired = (paired_counts * ~np.eye(len(features), dtype=bool)).max(1) < MIN_PAIRED_ROWS
    relevance[is_unpaired] = 1

    copy_counts = is_copy.sum(1)
    # Graph views are smooth by construction, so they are measured against the other views and do not vote.
    votes = relevance * copy_counts**-0.5 * np.where(is_graph, MIN_WEIGHT, 1)
    consensus = _smooth_features([x * vote for x, vote in zip(features, votes.tolist(), strict=True)], observed)
    purities = to_array(torch.stack([_compute_purity(consensus, *pair) for pair in neighbors])).clip(1e-6)
    strengths = np.where(is_unpaired, 1, purities / (0.9 * (purities * (relevance > 0)).max())).clip(max=1)
    # The strongest view dominates the consensus and so flatters itself, which the square root offsets. Where no view
    # has much structure, the consensus mostly follows the noise of the narrowest, so it counts for less.
    strengths = np.minimum(np.sqrt(strengths), 1.8 * strengths) ** (structures.max() ** 2)
    weights = np.minimum(relevance, strengths)
    weights = weights / np.sqrt(is_copy @ weights**2).clip(1e-12) * (is_copy * weights).max(1)
    return (weights / weights.max()).clip(MIN_WEIGHT).astype(np.float64)


def compute_second_weight_ratio(weights: Array) -> float:
    """Return the second largest weight over the largest, or 0 for a single view."""
    return float(np.sort([0, *weights])[-2] / weights.max())


def compute_mean_similarity(x: Tensor, partners: Tensor, row_weights: Tensor) -> Tensor:
    """Return the covariance of rows with their `partners`, or 0 if it is within four standard errors of chance."""
    count = row_weights.sum().clamp_min(1)
    products = ((x - row_weights @ x / count) * (partners - row_weights @ partners / count)).sum(1)
    mean = row_weights @ products / count
    standard_error = (row_weights @ (products - mean).square()).sqrt() / count
    return mean * (mean > 4 * standard_error + 1e-6)


def _find_view_neighbors(x: Tensor, observed_mask: Array, seed: int) -> tuple[Tensor, Tensor]:
    """Return the view's observed rows and their neighbors. Jitter gives identical rows independent neighbors."""
    rows = to_tensor(np.flatnonzero(observed_mask), x.device)
    jittered = torch.hstack([x[rows], 0.02 * draw_normal((len(rows), 2), seed, x.device)])
    return rows, rows[find_multiview_neighbors([jittered], NEIGHBOR_COUNT)]


def _compare_neighbors(features: Sequence[Tensor], observed: Tensor, rows: Tensor, neighbors: Tensor) -> Tensor:
    """Return the similarity of `rows` to their `neighbors` in each view."""
    similarities = []
    for x, is_observed in zip(features, observed.T, strict=True):
        counts = is_observed[neighbors].sum(1)
        partners = F.embedding_bag(neighbors, x, mode="sum") / counts.clamp_min(1)[:, None]
        similarities.append(compute_mean_similarity(x[rows], partners, is_observed[rows] * (counts > 0)))
    return torch.stack(similarities)


def _group_copies(features: Sequence[Tensor], observed: Tensor) -> Array:
    """Return a group index per view. Two views are copies if each linearly predicts most directions of the other."""
    bases = []
    for x, is_observed in zip(features, observed.T, strict=True):
        x = x - is_observed[:, None] * x.sum(0) / is_observed.sum()
        values, vectors = decompose_symmetric(x.T @ x)
        bases.append(x @ (vectors * values.rsqrt().where(values > 1e-6 * values[0], 0)))
    ranks = torch.stack([basis.square().sum() for basis in bases])
    # The sum of squared canonical correlations, less its expectation for independent views.
    shared = torch.stack([(first.T @ second).square().sum() for first in bases for second in bases]).view(
        len(bases), -1
    )
    chance = ranks.outer(ranks) / torch.maximum(observed.sum(0)[:, None], observed.sum(0))
    overlap = (shared - chance) / (torch.maximum(ranks[:, None], ranks) - chance).clamp_min(1)
    return connected_components(to_array(overlap > COPY_THRESHOLD), directed=False)[1]


def _smooth_features(features: Sequence[Tensor], observed: Tensor) -> Tensor:
    """Return the concatenated views, averaged along their joint neighbor graph, as centered unit rows."""
    neighbors = find_multiview_neighbors(features, max(2, min(10, len(observed) // 10)), observed)
    smoothed = torch.hstack(list(features))
    for _ in range(6):
        smoothed = F.embedding_bag(neighbors, smoothed, mode="mean")
    return normalize_rows(smoothed - smoothed.mean(0))


def _compute_purity(consensus: Tensor, rows: Tensor, neighbors: Tensor) -> Tensor:
    """Return the correlation in `consensus` between `rows` and their `neighbors`."""
    centered = consensus - consensus[rows].mean(0)
    covariance = (centered[rows] * F.embedding_bag(neighbors, centered, mode="mean")).sum()
    return covariance / centered[rows].square().sum().clamp_min(1e-12)
