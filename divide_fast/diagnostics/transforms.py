"""Transformations that make data without groups elliptical, and leave groups in place."""

from itertools import combinations_with_replacement

import numpy as np
import torch
from scipy.special import ndtri

from divide_fast.data import Array
from divide_fast.preprocessing.missing_cells import estimate_missing_cells

ICA_ITERATIONS = 50
MIN_NOISE_VARIANCE = 0.02
NOISE_SCALE = 0.4


def compute_normal_scores(values: Array, rng: np.random.Generator) -> Array:
    """Map each column to N(0, 1) by rank. Ties are broken at random, and a NaN is a random draw."""
    columns = values.T
    ranks = np.arange(columns.shape[1])
    shuffle = rng.permuted(np.broadcast_to(ranks, columns.shape), axis=1)
    order = np.take_along_axis(shuffle, np.argsort(np.take_along_axis(columns, shuffle, 1)), 1)
    counts = np.count_nonzero(~np.isnan(columns), axis=1, keepdims=True)
    offsets = rng.uniform(0.001, 0.999, columns.shape)
    scores = np.empty(columns.shape, np.float32)
    np.put_along_axis(scores, order, ndtri(np.where(ranks < counts, (ranks + offsets) / counts.clip(1), offsets)), 1)
    return scores.T


def draw_missing_cells(values: Array, nan_mask: Array, rng: np.random.Generator) -> Array:
    """Replace the standardized `values` at `nan_mask` by their conditional means, plus some of the remaining noise.

    All of the noise would blur the groups, and conditional means alone would put the rows on lines and planes.
    """
    filled = estimate_missing_cells(torch.from_numpy(np.where(nan_mask, np.nan, values)), 0).numpy()
    variances = np.square(filled * nan_mask).sum(0) / nan_mask.sum(0).clip(1)
    noise = NOISE_SCALE * rng.standard_normal(values.shape) * np.sqrt((1 - variances).clip(MIN_NOISE_VARIANCE))
    return (filled + nan_mask * noise).astype(np.float32)


def spread_ties(column: Array, rng: np.random.Generator) -> Array:
    """Spread each repeated value uniformly over the interval that rounds to it."""
    is_observed = ~np.isnan(column)
    levels, counts = np.unique(column[is_observed], return_counts=True)
    if not 1 < len(levels) < is_observed.sum():
        return column
    codes = np.searchsorted(levels, column).clip(max=len(levels) - 1)
    padded = np.pad(levels, 1, "reflect", reflect_type="odd")
    edges = (padded[:-1] + padded[1:]) / 2
    spread = edges[codes] + rng.random(len(column)) * np.diff(edges)[codes]
    return np.where((counts[codes] > 1) & is_observed, spread, column)


def whiten_points(points: Array) -> Array:
    """Return the principal component scores, each with variance 1."""
    vectors, singular_values, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    return vectors[:, singular_values > 1e-4 * singular_values[0]] * len(points) ** 0.5


def fit_unmixing(points: Array, use_skewness: bool) -> Array:
    """Return the rotation of whitened points to their most independent coordinates (FastICA).

    The contrast is the skewness or tanh. The iteration count is fixed, because Gaussian coordinates never converge.
    """
    rotation = np.eye(points.shape[1], dtype=points.dtype)
    for _ in range(ICA_ITERATIONS):
        activations = np.square(points @ rotation) if use_skewness else np.tanh(points @ rotation)
        mean_slopes = 0 if use_skewness else 1 - np.square(activations).mean(0)
        update = points.T @ activations / len(points) - rotation * mean_slopes
        left, _, right = np.linalg.svd(update)
        rotation = left @ right
    return rotation


def remove_curvature(points: Array, factor_count: int) -> Array:
    """Remove from the later columns the mean and scale that a cubic in the first `factor_count` columns predicts."""
    factors, rest = np.split(points.astype(np.float64) / points.std(0), [factor_count], axis=1)
    monomials = (terms for degree in range(4) for terms in combinations_with_replacement(range(factor_count), degree))
    basis = np.linalg.qr(np.column_stack([factors[:, terms].prod(1) for terms in monomials])).Q
    rest -= basis @ (basis.T @ rest)
    log_norms = np.log(np.linalg.norm(rest, axis=1) + 1e-9)
    return np.hstack([factors, rest / np.exp(basis @ (basis.T @ log_norms))[:, None]])
