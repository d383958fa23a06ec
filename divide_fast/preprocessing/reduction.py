"""The first step of preprocessing: each view's principal components, and how much of each is noise."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import View, subsample_rows
from divide_fast.data.density import is_mostly_zero, to_dense
from divide_fast.linalg.dense import decompose_symmetric
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.preprocessing.column_selection import find_noise_columns
from divide_fast.preprocessing.column_statistics import are_component_scores, compute_binary_steps, compute_mean_squares
from divide_fast.preprocessing.missing_cells import compute_shrinkage, estimate_missing_cells, fill_sparse_cells
from divide_fast.preprocessing.multimodal_columns import compute_mode_scales
from divide_fast.preprocessing.noise_spectrum import compute_chance_eigenvalue, compute_null_spectrum
from divide_fast.preprocessing.preprocessor import ViewProjection
from divide_fast.preprocessing.scalers import MAX_FIT_VALUES, DenseScaler, TfidfScaler, select_fit_rows
from divide_fast.tensors import to_array, to_tensor

MAX_DENSE_COMPONENTS = 128
MAX_SPARSE_COMPONENTS = 64
MIN_TAIL_COMPONENTS = 12
MAX_MIXED_COLUMNS = 256


@dataclass
class ViewReduction:
    """A projection without its metric, and what the metric is fitted from.

    `denoiser` is a square matrix that shrinks the noise in the scores. `structure` is the fraction, at most 1, by
    which the largest eigenvalue exceeds that of independent columns. `indicator_covariance` is the identity on the
    binary columns, in the coordinates of the scores; it is None for views that are not whitened.
    `has_independent_noise` is whether the spectrum ends as that of independent noise does. `has_indicators` is
    whether the view is a table of at most MAX_MIXED_COLUMNS columns, of which some are binary.
    """

    projection: ViewProjection
    denoiser: Tensor
    structure: float = 1.0
    indicator_covariance: Tensor | None = None
    has_independent_noise: bool = False
    has_indicators: bool = False


def reduce_view(view: View, seed: int, device: torch.device, selects_columns: bool) -> ViewReduction:
    if is_mostly_zero(view):
        return _reduce_sparse_view(view, seed, device)
    return _reduce_dense_view(view, seed, device, selects_columns)


def _reduce_dense_view(view: View, seed: int, device: torch.device, selects_columns: bool) -> ViewReduction:
    view = select_fit_rows(view)
    scaler = DenseScaler.fit(view, adaptive=True, device=device)
    x = unfilled = scaler.transform(view, device)
    # The steps that select and rescale columns rely on correlations, which component scores lack.
    has_correlations = not are_component_scores(x)
    selects_columns &= has_correlations
    is_indicator = compute_binary_steps(x) > 0
    if x.sum().isnan():
        x = estimate_missing_cells(x, seed)
    projection, eigenvalues, components = _fit_components(scaler, x, MAX_DENSE_COMPONENTS, seed)
    if selects_columns and (is_noise := find_noise_columns(x, eigenvalues, components, seed)) is not None:
        scaler, x = replace(scaler, scale=scaler.scale * to_array(~is_noise)), x.masked_fill_(is_noise, 0)
        projection, eigenvalues, components = _fit_components(scaler, x, MAX_DENSE_COMPONENTS, seed)

    column_variances, column_count = compute_mean_squares(x), max(1, int(np.count_nonzero(scaler.scale)))
    null_spectrum = to_tensor(compute_null_spectrum(len(x), column_count, len(eigenvalues)), device)
    chance_level = compute_chance_eigenvalue(len(x), column_count) * column_variances.sum() / column_count + 1e-30
    is_signal = eigenvalues > 1.1 * chance_level
    structure = float((eigenvalues[0] / chance_level - 1).clamp(0, 1))
    if selects_columns and (factors := compute_mode_scales(x, float(eigenvalues[0]), seed)) is not None:
        scaler, x = replace(scaler, scale=scaler.scale * to_array(factors)), x * factors
        projection, eigenvalues, components = _fit_components(scaler, x, len(eigenvalues), seed)
    # The low variance of a minority of indicators would bend the end of the spectrum.
    indicator_count = int(is_indicator.sum())
    tail_end = column_count - indicator_count if 2 * indicator_count < column_count else column_count
    gains = _compute_denoising_gains(eigenvalues, null_spectrum, tail_end)
    if gains is None and has_correlations and structure > 0.1 and 2 * (view != 0).sum() > view.shape[0] * view.shape[1]:
        # Standardization leaves less noise in a column with more signal. As in factor analysis, equalize the noise.
        # That model of additive noise does not describe a view in which most cells are zero.
        loadings = components.square() * is_signal
        noise_variances = (column_variances - loadings @ eigenvalues) / (1 - loadings.sum(1)).clamp_min(0.1)
        factors = torch.maximum(noise_variances, 0.02 * column_variances + 1e-6).rsqrt().where(~is_indicator, 1)
        rescaled = _fit_components(
            replace(scaler, scale=scaler.scale * to_array(factors)), x * factors, len(eigenvalues), seed
        )
        if (gains := _compute_denoising_gains(rescaled[1], null_spectrum, tail_end)) is not None:
            projection, eigenvalues, components = rescaled
    if has_indicators := indicator_count > 0 and x.shape[1] <= MAX_MIXED_COLUMNS:
        structure = _measure_mixed_structure(x, is_indicator, unfilled)
    denoiser = (torch.ones_like(eigenvalues) if gains is None else gains).diag()
    indicator_loadings = components * is_indicator[:, None]
    indicator_covariance = indicator_loadings.T @ indicator_loadings
    return ViewReduction(projection, denoiser, structure, indicator_covariance, gains is not None, has_indicators)


def _measure_mixed_structure(x: Tensor, is_indicator: Tensor, unfilled: Tensor) -> float:
    """Return the `structure` of the standardized columns, without the correlations within one-hot variables.

    `unfilled` is the centered `x` with NaN for each missing cell, so that no estimate counts as a set indicator.
    """
    x = x - x.mean(0)
    units, column_count = torch.nn.functional.normalize(x, dim=0), max(1, int(x.any(0).sum()))
    is_set = ((unfilled > 0) & is_indicator).float()
    is_exclusive = (is_set.T @ is_set == 0) & is_indicator & is_indicator[:, None]
    largest = decompose_symmetric((units.T @ units).masked_fill(is_exclusive, 0))[0][0]
    return float((largest / compute_chance_eigenvalue(len(x), column_count) - 1).clamp(0, 1))


def _compute_denoising_gains(eigenvalues: Tensor, null_spectrum: Tensor, tail_end: int) -> Tensor | None:
    """Return the root of each component's signal fraction, or None unless the spectrum ends as that of noise does."""
    # The noise variance that would explain each eigenvalue. It is constant along a tail of independent noise.
    variances = eigenvalues / null_spectrum[: len(eigenvalues)]
    noise_variance = variances[:tail_end].quantile(0.1)
    if len(variances) < MIN_TAIL_COMPONENTS or not variances[:tail_end].median() < 1.3 * noise_variance:
        return None
    return (1 - noise_variance / variances.clamp_min(1e-30)).clamp_min(0.01).sqrt()


def _reduce_sparse_view(view: View, seed: int, device: torch.device) -> ViewReduction:
    scaler = TfidfScaler.fit(view)
    scaled = scaler(view)
    count = int(np.clip(view.shape[0] / 8, 16, MAX_SPARSE_COMPONENTS))
    if np.isnan(scaled.data).any():
        # The estimate needs dense rows, so it takes a subset. The final components then take all rows.
        subset = estimate_missing_cells(to_tensor(subsample_rows(scaled, MAX_FIT_VALUES).toarray(), device), seed)
        _, eigenvalues, components = _fit_components(scaler, subset, count, seed)
        fill_sparse_cells(scaled, components, compute_shrinkage(eigenvalues))
    projection, eigenvalues, _ = _fit_components(scaler, SparseMatrix.from_scipy(scaled, device), count, seed)
    gains = (1 - eigenvalues.quantile(0.25) / eigenvalues.clamp_min(1e-30)).clamp_min(0.01).sqrt()
    # A row's component along the mean row measures how many entries it has, rather than which.
    mean_direction = torch.nn.functional.normalize(to_tensor(np.asarray(projection.center), device), dim=0)
    projector = torch.ones_like(gains).diag() - mean_direction.outer(mean_direction) * (len(gains) > 2)
    reduction = ViewReduction(projection, projector * gains)
    if view.shape[1] <= MAX_MIXED_COLUMNS:
        x = to_tensor(to_dense(view), device).float()
        if (is_indicator := compute_binary_steps(x) > 0).any():
            x = x - x.nanmean(0)
            structure = _measure_mixed_structure(x.nan_to_num(), is_indicator, x)
            return replace(reduction, structure=structure, has_indicators=True)
    return reduction


def _fit_components(
    scaler: DenseScaler | TfidfScaler, x: Tensor | SparseMatrix, max_count: int, seed: int
) -> tuple[ViewProjection, Tensor, Tensor]:
    # Whitening estimates a covariance of the components, which takes several samples for each. The smallest
    # samples get relatively more components, so that they can still express several crossed factors.
    sample_count = x.shape[0]
    count = min(max_count, max(sample_count // 5, min(14, sample_count // 3), min(8, sample_count - 2), 1))
    eigenvalues, components = compute_principal_components(x, count, seed)
    rank = max(1, int((eigenvalues > 1e-6 * eigenvalues[0]).sum()))
    eigenvalues, components = eigenvalues[:rank], components[:, :rank]
    center, shrinkage = to_array((x @ components).mean(0)), to_array(compute_shrinkage(eigenvalues))
    return ViewProjection(scaler, to_array(components), center, shrinkage=shrinkage), eigenvalues, components
