"""Tests of the null hypothesis that points form a single group. Each returns a p-value."""

import numpy as np
from scipy.special import bdtrc, betaincinv, chdtrc, comb, gammaln, ive, stdtr

from divide_fast.data import Array

KERNEL_CONCENTRATION = 8.0
MIN_PAIR_EXCESS = 0.025
"""The relative excess of close pairs that the null hypothesis allows, since no real table is exactly elliptical."""
MAX_DIRECTION_ROWS = 1024
MIN_SPLIT_FRACTION = 0.25
GAP_MULTIPLICITY = 2
SPLIT_BIAS = 3.0
SPLIT_STD = 1.15
MIN_GROUP_SIZE = 3
MAX_GROUP_SIZE = 48
OUTER_ROW_COUNT = 128
RATE_MARGIN = 0.8
"""The fraction of the estimated local dimension that is used, since it varies between points."""
MIN_NEIGHBOR_DIMENSION = 17
NEIGHBOR_QUERY_COUNT = 256
EXPECTED_NEIGHBOR_COUNT = 0.1
MAX_NULL_FRACTION = 0.4
"""The fraction of points with close neighbors that the null hypothesis allows. An elliptical distribution has 0.005,
and skewed factors up to 0.2."""


def compute_direction_p_value(points: Array) -> float:
    """Test whether the directions of the standardized points are uniform, as in every elliptical distribution.

    The statistic is the mean von Mises kernel over pairs (a Sobolev test). Standardization cancels its spherical
    harmonics of degrees 1 and 2. The remaining ones have a weighted chi-squared distribution, approximated here by
    a scaled chi-squared distribution with the same mean and variance.
    """
    directions = _standardize_directions(points[:MAX_DIRECTION_ROWS]).astype(np.float32)
    row_count, dimension = directions.shape
    kernel = directions @ (KERNEL_CONCENTRATION * directions.T)
    kernel_sum = np.exp(kernel, out=kernel).sum(1).sum(dtype=np.float64) * np.exp(-KERNEL_CONCENTRATION)

    degrees, order = np.arange(40), dimension / 2 - 1
    eigenvalues = np.exp(gammaln(order + 1) + order * np.log(2 / KERNEL_CONCENTRATION))
    eigenvalues = eigenvalues * ive(degrees + order, KERNEL_CONCENTRATION)
    multiplicities = comb(degrees + dimension - 1, degrees) - comb(degrees + dimension - 3, degrees - 2)
    null_mean = multiplicities[3:] @ eigenvalues[3:]
    scale = multiplicities[3:] @ eigenvalues[3:] ** 2 / null_mean

    statistic = kernel_sum / row_count - row_count * eigenvalues[0] * (1 + MIN_PAIR_EXCESS)
    return float(chdtrc(null_mean / scale, max(statistic, 0) / scale))


def _standardize_directions(points: Array) -> Array:
    """Return unit vectors with mean 0 and isotropic covariance (the Hettmansperger-Randles estimator)."""
    points = points.astype(np.float64) / points.std(0).clip(1e-30)
    for _ in range(8):
        inverse_norms = 1 / np.linalg.norm(points, axis=1).clip(1e-6)
        points = points - inverse_norms @ points / inverse_norms.sum()
        directions = points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)
        variances, axes = np.linalg.eigh(directions.T @ directions * (points.shape[1] / len(points)))
        points = points @ (axes / np.sqrt(variances.clip(1e-6)))
    return points / np.linalg.norm(points, axis=1, keepdims=True).clip(1e-12)


def compute_valley_p_value(values: Array) -> float:
    """Test whether 1-D values have an interval of lower density than the intervals on both of its sides.

    The statistic is the largest likelihood ratio of the weaker side, less a penalty for narrow intervals, of which
    there are many. The p-value bounds its simulated tail under the uniform distribution, the least favorable one.
    """
    values = np.sort(values.astype(np.float64))
    row_count = len(values)
    if row_count < 2 * MIN_GROUP_SIZE or values[0] == values[-1]:
        return 1.0
    tail = np.geomspace(1, max(1, row_count / 24), 5).astype(int)
    widest = np.argsort(np.diff(values))[-4:]
    even = np.linspace(0, row_count - 1, 25).astype(int)
    indices = np.unique(np.concatenate([even, tail, row_count - 1 - tail, widest, widest + 1]))

    # Entry (i, j) describes the interval from breakpoint i to breakpoint j.
    counts = np.abs(indices[:, None] - indices).clip(1)
    widths = np.abs(values[indices, None] - values[indices]).clip(1e-9 * (values[-1] - values[0]))
    log_densities = np.log(counts / widths)
    log_likelihoods = counts * log_densities
    i, j, k = np.ogrid[: len(indices), : len(indices), : len(indices)]
    ratios = (log_likelihoods[i, j] + log_likelihoods[j, k] - log_likelihoods[i, k]) * ((i < j) & (j < k))
    is_falling = log_densities[i, j] > log_densities[j, k]
    left = (ratios * (is_falling & (counts[i, j] >= MIN_GROUP_SIZE - 1))).max(0)
    right = (ratios * (~is_falling & (counts[j, k] >= MIN_GROUP_SIZE - 1))).max(2)

    bulk_width = 2 * (values[3 * row_count // 4] - values[row_count // 4])
    statistic = (np.minimum(left, right) - np.log1p(bulk_width / widths)).max()
    return float(min(2, (row_count / 50) ** 1.7) * np.exp(-statistic)) if statistic > 0 else 1.0


def compute_gap_p_value(values: Array) -> float:
    """Test whether 1-D values are dense on both sides of an empty interval wider than half their interquartile range.

    If the density does not rise again beyond a gap of width g, the next m values lie within w of its edge with a
    probability of at most (w / (w + g)) ** m. Few gaps are this wide, so a small group suffices.
    """
    values = np.sort(values.astype(np.float64))
    row_count, gaps = len(values), np.diff(values)
    if row_count < 2 * MIN_GROUP_SIZE:
        return 1.0
    wide_indices = np.flatnonzero(gaps > (values[3 * row_count // 4] - values[row_count // 4]) / 2)
    p_value = 1.0
    for index in wide_indices[np.argsort(-gaps[wide_indices])[:8]]:
        side_p_values = []
        for side in (values[index::-1], values[index + 1 :]):
            widths = np.abs(side[1:MAX_GROUP_SIZE] - side[0])
            p_values = (widths / (widths + gaps[index])) ** np.arange(1, len(widths) + 1)
            side_p_values.append(p_values[MIN_GROUP_SIZE - 2 :].min(initial=1))
        p_value = min(p_value, GAP_MULTIPLICITY * len(wide_indices) * max(side_p_values))
    return float(p_value)


def compute_split_p_value(values: Array) -> float:
    """Test whether the best split of 1-D values in two explains more variance than in the uniform distribution.

    For two groups of similar size this is more powerful than a search for the valley. Only balanced splits count,
    since splitting off an outlier also explains much. SPLIT_BIAS and SPLIT_STD describe the simulated statistic.
    """
    row_count = len(values)
    sums = np.sort(values - values.mean(dtype=np.float64))[:-1].cumsum()
    sizes = np.arange(1, row_count)
    is_balanced = np.minimum(sizes, row_count - sizes) >= MIN_SPLIT_FRACTION * row_count
    explained = (sums**2 / (sizes * (row_count - sizes)))[is_balanced].max() / values.var(dtype=np.float64)
    log_ratio = np.log(max(4 * (1 - explained), 1e-9))
    return float(stdtr(row_count, (log_ratio + SPLIT_BIAS / row_count) * np.sqrt(row_count) / SPLIT_STD))


def compute_isolation_p_value(points: Array) -> float:
    """Test whether a few outer points are much closer to one another than to every other point.

    With d(m) the distance to the m-th neighbor, m * log(d(m + 1) / d(m)) is exponential, and its rate is the local
    dimension. The rate is estimated from the median over the outer points and similar values of m.
    """
    row_count, dimension = points.shape
    size = min(MAX_GROUP_SIZE, row_count // 2 + 1)
    if size <= MIN_GROUP_SIZE:
        return 1.0
    squared_norms = np.einsum("ij,ij->i", points, points)
    outer = np.argsort(-squared_norms)[:OUTER_ROW_COUNT]
    distances = squared_norms[outer, None] + squared_norms - 2 * points[outer] @ points.T
    distances = np.sort(np.partition(distances, size)[:, : size + 1]).clip(1e-5 * squared_norms.mean() + 1e-30)
    neighbor_counts = np.arange(MIN_GROUP_SIZE - 1, size)
    jumps = neighbor_counts * np.log(distances[:, neighbor_counts + 1] / distances[:, neighbor_counts]) / 2
    for band in np.split(jumps, [split for split in (5, 16) if 2 * split < size], axis=1):
        band *= RATE_MARGIN * min(np.log(2) / (np.median(band) + 1e-30), dimension)
    # The Bonferroni weights fall with the rank of the point's norm, and with m.
    weights = 1 / np.outer(np.arange(1, len(outer) + 1), neighbor_counts)
    return float(min(1, (np.exp(-jumps.astype(np.float64)) * weights.sum() / weights).min()))


def compute_neighbor_p_value(points: Array) -> float:
    """Test whether many points have two neighbors at an angle that is rare in an elliptical distribution.

    Many small groups look Gaussian in the leading components, so this test whitens and uses all columns of `points`.
    """
    row_count, dimension = points.shape
    if dimension < MIN_NEIGHBOR_DIMENSION:
        return 1.0
    variances, axes = np.linalg.eigh(points.T @ points / row_count)
    is_kept = variances > 0.1  # The other axes hold only the curvature that ranking adds to collinear columns.
    if (dimension := int(is_kept.sum())) < MIN_NEIGHBOR_DIMENSION:
        return 1.0
    directions = points @ (axes[:, is_kept] / np.sqrt(variances[is_kept]))
    directions /= np.linalg.norm(directions, axis=1, keepdims=True).clip(1e-12)
    min_cosine = 1 - 2 * betaincinv((dimension - 1) / 2, (dimension - 1) / 2, EXPECTED_NEIGHBOR_COUNT / row_count)
    neighbor_counts = np.count_nonzero(directions[:NEIGHBOR_QUERY_COUNT] @ directions.T > min_cosine, axis=1) - 1
    grouped_count = np.count_nonzero(neighbor_counts >= MIN_GROUP_SIZE - 1)
    return float(bdtrc(grouped_count - 1, len(neighbor_counts), MAX_NULL_FRACTION))
