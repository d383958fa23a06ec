"""The second step of preprocessing: a metric per view, and the view weights, fitted on all views' scores together."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from divide_fast.cluster.compactness import measure_compactness
from divide_fast.data import Array, sample_rows_per_view
from divide_fast.embedding.ridge_imputer import RidgeViewImputer
from divide_fast.linalg.dense import decompose_symmetric
from divide_fast.linalg.neighbors import find_multiview_neighbors
from divide_fast.preprocessing.mixture_metric import fit_mixture_metrics
from divide_fast.preprocessing.preprocessor import ViewProjection
from divide_fast.preprocessing.reduction import ViewReduction
from divide_fast.preprocessing.view_relevance import ClusterTest
from divide_fast.preprocessing.view_weights import compute_second_weight_ratio, compute_view_weights
from divide_fast.progress import track_progress
from divide_fast.tensors import apply_view_weights, concatenate_weighted, to_array, to_tensor

MAX_ROWS = 4608
NEIGHBOR_COUNT = 5
ROUND_COUNT = 2
COVARIANCE_RIDGE = 0.1
SINGLE_VIEW_RIDGE = 0.7
MAX_COMPACTNESS = 0.6
SPARSE_NORM_EPSILON = 0.1
LINEAR_NORM_EPSILON = 30.0
"""An epsilon so far above the mean squared norm of 1 that rows keep their relative norms."""


def fit_metrics(
    reductions: Sequence[ViewReduction],
    scores: Sequence[Tensor],
    mask: Array,
    weights: Array | None,
    has_clusters: ClusterTest,
    parts: Collection[str],
    seed: int,
) -> tuple[list[ViewProjection], Array]:
    """Return the complete projections, and `weights` or, if that is None, fitted ones.

    Dense views are whitened and their rows normalized, which removes nuisance such as lighting or overall intensity.
    Normalization would distort clusters that are already compact, above all unequal ones and those along one axis, so
    it fades out as the compactness of the plain views rises. Compact data skips the whitening only if it has
    independent noise, since a dominant nuisance also makes a coarse division look compact. The metrics of a
    Gaussian mixture replace these where one fits.
    """
    rows = np.random.default_rng(seed).permutation(sample_rows_per_view(mask, seed, MAX_ROWS))
    device = scores[0].device
    scores, mask = [x[to_tensor(rows, device)] for x in scores], mask[rows]
    observed = to_tensor(mask, device)
    dense_views = [v for v, reduction in enumerate(reductions) if reduction.indicator_covariance is not None]

    projections = [
        _complete_projection(reduction, x, LINEAR_NORM_EPSILON if v in dense_views else SPARSE_NORM_EPSILON)
        for v, (reduction, x) in enumerate(zip(reductions, scores, strict=True))
    ]
    plain = [projection.normalize_scores(x) for projection, x in zip(projections, scores, strict=True)]
    features = list(plain)
    for v in dense_views:
        # The first neighbors come mostly from the fully whitened view, so that a dominant nuisance cannot choose them.
        covariance = scores[v].T @ scores[v] / observed[:, v].sum()
        white = _complete_projection(reductions[v], scores[v], 0.01, covariance).normalize_scores(scores[v])
        features[v] = concatenate_weighted([white, plain[v]], np.array([1, 0.4]))
    has_given_weights = weights is not None
    if weights is None:
        weights = compute_view_weights(features, scores, mask, reductions, has_clusters, seed)
    if not dense_views:
        return projections, weights

    compactness = measure_compactness(concatenate_weighted(plain, weights), seed)
    if any(reduction.has_independent_noise for reduction in reductions) and (
        compactness > MAX_COMPACTNESS or _is_compact_when_imputed(plain, mask, weights, seed)
    ):
        return projections, weights
    for v in dense_views:
        features[v] = concatenate_weighted([features[v], plain[v]], np.array([1 - compactness, compactness]))
    # A single view chooses its own neighbors, which is weaker evidence of what is nuisance.
    ridge = COVARIANCE_RIDGE if compute_second_weight_ratio(weights) > 0.2 else SINGLE_VIEW_RIDGE
    whiten = "whitening" in parts
    for _ in track_progress(range(ROUND_COUNT if whiten else 1), "whitening"):
        neighbors = find_multiview_neighbors(apply_view_weights(features, weights), NEIGHBOR_COUNT, observed)
        for v in dense_views:
            # What differs between neighbors varies within a cluster, so those are the directions to shrink.
            is_pair = observed[:, v, None] & observed[neighbors, v]
            differences = ((scores[v][:, None] - scores[v][neighbors]) * is_pair[..., None]).flatten(0, 1)
            covariance = differences.T @ differences / (2 * is_pair.sum().clamp_min(1))
            # In a narrow view, a row's norm is much of its information.
            norm_epsilon = (3 / scores[v].shape[1]) ** 4 + LINEAR_NORM_EPSILON * compactness**3
            projections[v] = _complete_projection(
                reductions[v], scores[v], norm_epsilon, covariance if whiten else None, ridge
            )
            features[v] = projections[v].normalize_scores(scores[v])
    if not {"whitening", "mixture_metric"} <= set(parts):
        return projections, weights
    metrics, mixture_weights = fit_mixture_metrics(reductions, scores, features, mask, weights, seed)
    for v, metric in metrics.items():
        projections[v] = _complete_projection(replace(reductions[v], denoiser=metric), scores[v], LINEAR_NORM_EPSILON)
    return projections, weights if has_given_weights else mixture_weights


def _is_compact_when_imputed(features: Sequence[Tensor], mask: Array, weights: Array, seed: int) -> bool:
    """Zeros for a missing view divide each cluster by the views that its samples have, which predictions do not."""
    if mask.all():
        return False
    imputed = RidgeViewImputer.fit(features, mask, weights, seed)(features, mask)
    return measure_compactness(imputed, seed) > MAX_COMPACTNESS


def _complete_projection(
    reduction: ViewReduction,
    scores: Tensor,
    norm_epsilon: float,
    covariance: Tensor | None = None,
    ridge: float = COVARIANCE_RIDGE,
) -> ViewProjection:
    """Return the projection that whitens `covariance`, denoises, and gives rows a mean squared norm near 1."""
    metric = reduction.denoiser
    if covariance is not None and reduction.indicator_covariance is not None:
        # Neighbors often share a category exactly, which must not make that category's direction dominate.
        values, vectors = decompose_symmetric(covariance + reduction.indicator_covariance)
        variances = values.clamp_min(0) + ridge * values.mean() + 1e-6 * scores.square().mean() + 1e-30
        metric = (vectors * (variances / variances[0]).rsqrt()) @ vectors.T @ metric
    variance = (scores @ metric).square().sum() / scores.any(1).sum().clamp_min(1)
    metric = metric * torch.where(variance > 1e-20, variance.rsqrt(), 1)
    output_scale = (1 + norm_epsilon) ** 0.5
    return replace(reduction.projection, metric=to_array(metric), norm_epsilon=norm_epsilon, output_scale=output_scale)
