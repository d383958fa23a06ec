"""A metric for data that a Gaussian mixture with one shared covariance matrix describes.

Neighbors are a poor guide to the noise where a factor such as overall size varies more than the clusters differ. The
likelihood of a mixture does not depend on the scale of any direction, so it finds the clusters there. On other data it
favors discrete values and heavy tails, which is why the mixture must pass checks of its fit.
"""

from collections.abc import Sequence
from typing import cast

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from divide_fast.cluster.compactness import compute_distance_ratio
from divide_fast.cluster.hierarchy import build_tree
from divide_fast.cluster.knn_graph import build_graph, diffuse, find_weighted_neighbors
from divide_fast.cluster.mixture_search import MAX_ROWS, MIN_ROWS, MixtureSearch
from divide_fast.data import Array
from divide_fast.linalg.dense import decompose_symmetric
from divide_fast.linalg.mixture import Mixture
from divide_fast.preprocessing.reduction import ViewReduction
from divide_fast.preprocessing.view_weights import MIN_WEIGHT
from divide_fast.tensors import concatenate_weighted, to_array, to_tensor

MIN_RELATIVE_WEIGHT = 0.1
MAX_INDICATOR_FRACTION = 0.4
OUTLIER_P_VALUE = 1e-4
MAX_OUTLIER_FRACTION = 0.025
MAX_KURTOSIS_RATIO = 1.2
MIN_DISTANCE_RATIO, MIN_SCREENING_DISTANCE_RATIO = 0.97, 0.93
MIN_RESIDUAL_VARIANCE = 0.01
"""As a fraction of the total variance in a direction. Less means that the components are a discrete column's values."""
ROW_COUNT_RANGE, MIN_NUISANCE_RATIOS = (200, 350), (0.5, 0.2)
"""A mixture of few rows can miss clusters, so it replaces only a default metric that is clearly poor."""
MAX_RESIDUAL_GAIN = 0.7
RESIDUAL_VARIANCE_LIMIT = 6.0


def fit_mixture_metrics(
    reductions: Sequence[ViewReduction],
    scores: Sequence[Tensor],
    features: Sequence[Tensor],
    mask: Array,
    weights: Array,
    seed: int,
) -> tuple[dict[int, Tensor], Array]:
    """Return the metrics of the relevant views by index, and all views' weights. There are no metrics if none fits.

    `features` are the `scores` under the default metrics. The rows must be in random order.
    """
    views = np.flatnonzero(weights > MIN_RELATIVE_WEIGHT * weights.max()).tolist()
    rows = np.flatnonzero(mask[:, views].all(1))[:MAX_ROWS]
    if len(rows) < MIN_ROWS or any(reductions[v].indicator_covariance is None for v in views):
        return {}, weights
    indicator_covariances = [cast(Tensor, reductions[v].indicator_covariance) for v in views]
    if sum(c.trace() for c in indicator_covariances) > MAX_INDICATOR_FRACTION * sum(map(len, indicator_covariances)):
        return {}, weights
    row_indices = to_tensor(rows, scores[0].device)
    scores, features = ([x[v][row_indices] for v in views] for x in (scores, features))
    continuous = [(x - x @ c) / x.norm().clamp_min(1e-30) for x, c in zip(scores, indicator_covariances, strict=True)]
    inputs, joined_features = (concatenate_weighted(x, weights[views]) for x in (continuous, features))
    is_inlier = _find_inliers(inputs, seed)
    scores = [x[is_inlier] for x in scores]
    memberships = _find_memberships(inputs[is_inlier], joined_features[is_inlier], seed)
    if memberships is None:
        return {}, weights
    metrics = [_compute_metric(x, memberships, c) for x, c in zip(scores, indicator_covariances, strict=True)]
    # In units of its noise, a view's scale is its weight. One that other evidence ranks low stays low.
    scales = to_array(torch.stack([(x @ metric).norm() for x, metric in zip(scores, metrics, strict=True)]))
    scales = scales * np.minimum(1, 3 * weights[views] / weights.max())
    weights = weights.copy()
    weights[views] = (scales / scales.max()).clip(MIN_WEIGHT)
    return dict(zip(views, metrics, strict=True)), weights


def _find_inliers(x: Tensor, seed: int) -> Tensor:
    """Return a mask without the rows that are extreme after whitening, unless they are too many to be outliers."""
    points = MixtureSearch.from_rows(x, seed).points
    squared_norms, dimension = points.square().sum(1), max(1, points.shape[1])
    limit = squared_norms.median() * float(chdtri(dimension, OUTLIER_P_VALUE) / chdtri(dimension, 0.5))
    return (squared_norms <= limit) | ((squared_norms > limit).float().mean() > MAX_OUTLIER_FRACTION)


def _find_memberships(scores: Tensor, features: Tensor, seed: int) -> Tensor | None:
    """Return the (k, n) memberships of a mixture of `scores`, or None unless it fits and `features` obscure it."""
    search = MixtureSearch.from_rows(scores, seed)
    if len(search.stds) < 2:
        return None
    # If the largest mixture does not fit, none will. That rejects most data sets at the cost of one run.
    if not _has_gaussian_residuals(search.points, search.fit_largest(), MIN_SCREENING_DISTANCE_RATIO, seed):
        return None
    mixture = search.select(
        build_tree(diffuse(build_graph(*find_weighted_neighbors(features, 6)), features, 2), "ward")
    )
    if mixture is None or not _has_gaussian_residuals(search.points, mixture, MIN_DISTANCE_RATIO, seed):
        return None
    min_ratio = float(np.interp(len(scores), ROW_COUNT_RANGE, MIN_NUISANCE_RATIOS))
    return mixture.memberships if _compute_nuisance_ratio(features, mixture.memberships) > min_ratio else None


def _compute_metric(scores: Tensor, memberships: Tensor, indicator_covariance: Tensor) -> Tensor:
    """Return a matrix that whitens `scores` within the clusters, with the directions that separate them first.

    The other directions shrink, but remain, since they may hold a cluster that the mixture missed.
    """
    row_count, dimension = scores.shape
    between, within = _compute_scatter_matrices(scores, memberships)
    variances, axes = decompose_symmetric(within + indicator_covariance)
    ridge = min(1, 2 * dimension / row_count) * variances.median().abs() + 1e-5 * variances.mean() + 1e-12
    whitening = axes * (variances.clamp_min(0) + ridge).rsqrt()
    ratios, rotation = decompose_symmetric(whitening.T @ between @ whitening)
    ratios = (ratios - dimension * len(memberships) ** 0.5 / row_count).clamp_min(0)  # less the sampling error
    residual_gain = min(MAX_RESIDUAL_GAIN, (RESIDUAL_VARIANCE_LIMIT / dimension) ** 0.5)
    return whitening @ rotation * (ratios / (1 + ratios)).sqrt().clamp_min(residual_gain)


def _has_gaussian_residuals(points: Tensor, mixture: Mixture, min_distance_ratio: float, seed: int) -> bool:
    """Whether the points' deviations from their components have light tails, full rank and no structure."""
    row_count, dimension = points.shape
    labels = mixture.memberships.argmax(0)
    precisions, axes = decompose_symmetric(mixture.precision)
    whitening = axes * precisions.clamp_min(0).sqrt()
    squared_norms = ((points - mixture.means[labels]) @ whitening).square().sum(1)
    gaussian_kurtosis = (1 + 2 / dimension) * (row_count - 1) / (row_count + 1)
    has_light_tails = squared_norms.square().mean() < MAX_KURTOSIS_RATIO * gaussian_kurtosis * squared_norms.mean() ** 2
    if not (has_light_tails & (precisions[0] * MIN_RESIDUAL_VARIANCE < 1)):
        return False
    return compute_distance_ratio(points @ whitening, to_array(labels), seed) > min_distance_ratio


def _compute_nuisance_ratio(features: Tensor, memberships: Tensor) -> Tensor:
    """Return the largest variance within the clusters over the typical variance between them, per direction."""
    between, within = _compute_scatter_matrices(features, memberships)
    return decompose_symmetric(within)[0][0] * between.trace() / between.square().sum().clamp_min(1e-30)


def _compute_scatter_matrices(x: Tensor, memberships: Tensor) -> tuple[Tensor, Tensor]:
    """Return the covariance matrices between and within the clusters."""
    x = x - x.mean(0)
    sums = memberships @ x
    between = sums.T @ (sums / (memberships.sum(1, keepdim=True) + 1e-6)) / len(x)
    return between, x.T @ x / len(x) - between
