"""Selection of the informative columns of a dense view in which many columns are independent noise.

Columns that separate clusters are correlated with one another, so they load on the leading principal components. A
noise column loads on them only by chance, and a large number of such columns hides the clusters.
"""

import numpy as np
import torch
from scipy.special import chdtri, softmax
from torch import Tensor
from torch.nn.functional import normalize

from divide_fast.data import Array, sample_row_indices, subsample_rows
from divide_fast.linalg.neighbors import find_nearest
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.preprocessing.column_statistics import compute_mean_squares, compute_split_fractions
from divide_fast.preprocessing.noise_spectrum import compute_chance_eigenvalue, compute_null_spectrum
from divide_fast.tensors import to_array, to_tensor

MIN_NOISE_COLUMNS = 20
MIN_NOISE_FRACTION = 0.3
ROUND_COUNT = 3
WEAK_COMPONENT_COUNT = 3
"""The number of components that are searched for a sparse signal if no eigenvalue exceeds chance."""
SIGNAL_RATIOS = np.array([0, *np.geomspace(0.25, 4096, 15)])
"""The support of the prior on a column's excess squared loading, as a multiple of that of a noise column."""
HALF_RELEVANCE_RATIO = 3.0
PRIOR_ITERATIONS = 50
MIN_PEAK_RELEVANCE = 0.3
MIN_RELATIVE_RELEVANCE = 0.2
MAX_UNIMODAL_SPLIT_FRACTION = 0.8
"""The best split in two explains 0.64 of a Gaussian column's variance, and 0.75 of a uniform one's."""
MAX_NOISE_VALUE = 6.0
MIN_EIGENVALUE_RATIO = 0.9
MIN_DISTANCE_RATIO = 0.985
MAX_COMPARED_COLUMNS = 128
MAX_SAMPLED_ROWS = 512


def find_noise_columns(x: Tensor, eigenvalues: Tensor, components: Tensor, seed: int) -> Tensor | None:
    """Return a mask of the noise columns of the standardized `x`, or None if there are too few to matter.

    `eigenvalues` and `components` are those of `x`. Each further round refits them with the columns weighted by their
    relevance, which sharpens components that the noise had blurred.
    """
    variances = to_array(compute_mean_squares(x))
    is_varied = variances > 0
    min_noise_count = max(MIN_NOISE_COLUMNS, MIN_NOISE_FRACTION * is_varied.sum())
    if is_varied.sum() <= min_noise_count:
        return None
    # Columns such as principal component scores are less correlated than noise, and their loadings are arbitrary.
    expected_eigenvalue = compute_null_spectrum(len(x), int(is_varied.sum()), 1)[0] * variances[is_varied].mean()
    if eigenvalues[0] < MIN_EIGENVALUE_RATIO * expected_eigenvalue:
        return None
    relevance, weighted = is_varied.astype(np.float32), x
    for round_index in range(ROUND_COUNT):
        if round_index:
            weighted = x * to_tensor(np.sqrt(relevance), x.device)
            eigenvalues, components = compute_principal_components(weighted, len(eigenvalues), seed, iteration_count=2)
        statistics, component_count = _compute_loading_statistics(
            x, weighted @ components, to_array(eigenvalues), variances, relevance
        )
        relevance[is_varied] = _estimate_relevance(statistics[is_varied], component_count)
        is_noise = is_varied & (relevance < MIN_RELATIVE_RELEVANCE * relevance.max())
        # If every component holds signal, a column may load on a further one.
        is_truncated = not round_index and component_count == len(eigenvalues)
        if is_truncated or relevance.max() < MIN_PEAK_RELEVANCE or is_noise.sum() < min_noise_count:
            return None
    if _compute_neighbor_distance_ratio(x, np.flatnonzero(is_noise), seed) < MIN_DISTANCE_RATIO:
        return None
    return to_tensor(is_noise, x.device) & ~_find_multimodal_columns(x)


def _compute_loading_statistics(
    x: Tensor, scores: Tensor, eigenvalues: Array, variances: Array, relevance: Array
) -> tuple[Array, int]:
    """Return a statistic per column that is chi-squared for a noise column, and its degrees of freedom.

    `scores` and `eigenvalues` are those of `x` with each column's variance multiplied by its `relevance`.
    """
    row_count, weighted_variances = len(x), variances * relevance
    effective_count = max(1, int(weighted_variances.sum() ** 2 / np.square(weighted_variances).sum()))
    chance_level = compute_chance_eigenvalue(row_count, effective_count) * weighted_variances.sum() / effective_count
    signal_count = int((eigenvalues > chance_level).sum())
    count = signal_count or min(WEAK_COMPONENT_COUNT, len(eigenvalues))
    loadings = to_array(x.T @ normalize(scores[:, :count], dim=0))
    # To first order, this removes the part of each loading that comes from the column's own term in the component.
    excess_eigenvalues = (eigenvalues[:count] - weighted_variances.sum() / row_count).clip(1e-6)
    loadings *= 1 - (weighted_variances[:, None] / excess_eigenvalues).clip(max=0.9)
    statistics = np.square(loadings).sum(1) / variances.clip(1e-30)
    if not signal_count:
        # That correction fails near the chance level. There most columns are noise, so their median sets the scale.
        statistics *= chdtri(count, 0.5) / max(np.median(statistics[variances > 0]), 1e-12)
    return statistics, count


def _estimate_relevance(statistics: Array, degrees_of_freedom: int) -> Array:
    """Return each column's posterior mean relevance, from 0 to 1, under a prior that is fitted to all columns.

    A weak signal that all columns share gives a narrow prior, and so the same relevance to each.
    """
    scales = 1 + SIGNAL_RATIOS
    likelihoods = softmax(-0.5 * (degrees_of_freedom * np.log(scales) + statistics[:, None] / scales), 1)
    prior = np.ones(len(scales))
    for _ in range(PRIOR_ITERATIONS):
        prior *= (1 / (likelihoods @ prior)) @ likelihoods / len(likelihoods)
    return likelihoods @ (prior * SIGNAL_RATIOS / (SIGNAL_RATIOS + HALF_RELEVANCE_RATIO)) / (likelihoods @ prior)


def _compute_neighbor_distance_ratio(x: Tensor, columns: Array, seed: int) -> float:
    """Return the mean distance between neighbors in `columns` over that with each column permuted.

    It is below 1 if the columns are dependent, as uncorrelated columns that hold clusters are.
    """
    rows, columns = sample_row_indices(len(x), seed, MAX_SAMPLED_ROWS), columns[:MAX_COMPARED_COLUMNS]
    actual = to_array(x[to_tensor(rows, x.device)[:, None], to_tensor(columns, x.device)])
    # Unit rows remove the dependence that a common scale per sample gives.
    points = (normalize(to_tensor(a, x.device)) for a in (actual, np.random.default_rng(seed).permuted(actual, axis=0)))
    distance, expected = (find_nearest(p, p, 3)[0][:, -1].sqrt().mean() + 1e-6 for p in points)
    return float(distance / expected)


def _find_multimodal_columns(x: Tensor) -> Tensor:
    """Return a mask of the columns that hold groups on their own: two modes, or extreme values as a rare group has."""
    split_fractions = compute_split_fractions(subsample_rows(x, MAX_SAMPLED_ROWS * x.shape[1]))
    return (split_fractions > MAX_UNIMODAL_SPLIT_FRACTION) | (torch.maximum(x.amax(0), -x.amin(0)) > MAX_NOISE_VALUE)
