"""A small model of one raw view: its scaling, principal components and prototypes.

It is independent of the estimator's preprocessing and training, so it can be fitted without the samples that
calibrate it, and the same space can compare models with different settings.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from divide_fast.data import Array, View, make_row_chunks
from divide_fast.data.density import is_mostly_zero, to_dense
from divide_fast.diagnostics.subsampling import fit_components, select_columns
from divide_fast.linalg import compute_squared_norms, scale_rows
from divide_fast.preprocessing.column_statistics import compute_moments

MAX_DENSE_COLUMNS = 1024
MAX_SPARSE_COLUMNS = 4096
MAX_COMPONENTS = 32
MAX_PROTOTYPES = 96
MIN_AGGREGATE_SIZE = 4
"""The fewest samples that a stored mean is taken over."""
MAX_SCALED_VALUE = 1e6


@dataclass
class DenseColumnScaler:
    """Standardizes `columns`, after a square root if the view is non-negative. A NaN becomes the column's mean."""

    columns: Array
    use_sqrt: bool
    center: Array
    scale: Array

    @classmethod
    def fit(cls, block: View) -> Self:
        columns = select_columns(block, MAX_DENSE_COLUMNS)
        values = to_dense(block[:, columns])
        use_sqrt = not (values < 0).any()
        center, std = compute_moments(torch.from_numpy(np.sqrt(values) if use_sqrt else values)).numpy()
        is_varied = std > 0
        if len(columns) >= 64 and is_varied.any():
            std += 0.1 * np.median(std[is_varied])  # among many columns, one that hardly varies is mostly noise
        return cls(columns, use_sqrt, center, np.divide(1, std, where=is_varied, out=np.zeros_like(std)))

    def transform(self, block: View, device: torch.device | str) -> tuple[Tensor, Array]:
        """Return the scaled rows, and the squared norm of what they leave out, which is taken as 0."""
        block = block if len(self.columns) == block.shape[1] else block[:, self.columns]
        block = block.toarray() if sp.issparse(block) else block
        values = torch.from_numpy(np.array(block, np.result_type(block.dtype, np.float32))).to(device)
        if self.use_sqrt:
            values = values.abs().sqrt_().copysign_(values)
        values.sub_(values.new_tensor(self.center)).mul_(values.new_tensor(self.scale))
        return values.nan_to_num_().clamp_(-MAX_SCALED_VALUE, MAX_SCALED_VALUE).float(), np.zeros(len(block), "f4")


@dataclass
class SparseColumnScaler:
    """Gives `columns` tf-idf weights at unit row norm. The other columns count in the norm with `rare_weight`."""

    columns: Array
    weights: Array
    rare_weight: float

    @classmethod
    def fit(cls, block: View) -> Self:
        columns = select_columns(block, MAX_SPARSE_COLUMNS)
        frequencies = np.bincount(block[:, columns].nonzero()[1], minlength=len(columns))
        is_kept = frequencies >= min(2, int(frequencies.max(initial=0)))
        weights = 1 + np.log((1 + block.shape[0]) / (1 + frequencies[is_kept]))
        return cls(columns[is_kept], weights, float(weights.max(initial=1)))

    def transform(self, block: View, device: torch.device | str) -> tuple[sp.csr_array, Array]:
        """Return the scaled rows, and the squared norm of the columns that they leave out."""
        values = sp.csr_array(block, dtype=np.float64, copy=True)
        values.data = np.nan_to_num(np.copysign(np.sqrt(np.abs(values.data)), values.data)).clip(-1e100, 1e100)
        selected = values[:, self.columns]
        omitted = (compute_squared_norms(values) - compute_squared_norms(selected)).clip(0) * self.rare_weight**2
        selected.data *= self.weights[selected.indices]
        totals = (compute_squared_norms(selected) + omitted).clip(1e-300)
        return scale_rows(selected, totals**-0.5).astype(np.float32), (omitted / totals).astype(np.float32)


@dataclass
class ViewSpace:
    """The principal components of a scaled view, and prototypes under the within-prototype Mahalanobis metric.

    `centers` has the overall mean in row 0, and the mean of batch b in row b + 1. `whitening` maps component scores to
    the space of `prototypes`, in which the squared norm outside the components counts with `residual_weight`.
    """

    scaler: DenseColumnScaler | SparseColumnScaler
    centers: Array
    components: Array
    whitening: Array
    residual_weight: float
    prototypes: Array

    @classmethod
    def fit(cls, block: View, batch_codes: Array, batch_count: int, rng: np.random.Generator) -> Self | None:
        """Fit on the rows of `block`, which are in random order. Return None if they do not vary."""
        scaler = SparseColumnScaler.fit(block) if is_mostly_zero(block) else DenseColumnScaler.fit(block)
        values = _to_array(scaler.transform(block, "cpu")[0])
        mean = values.mean(0)
        batch_means = [_compute_batch_mean(values[batch_codes == code], mean) for code in range(batch_count)]
        centers = np.array([mean, *batch_means], np.float32)
        row_count, column_count = values.shape
        if not column_count:
            return None
        # A sparse view is not centered here, so that it stays sparse; its mean takes up one component.
        centered = values if sp.issparse(values) else values - centers[batch_codes + 1]
        count = min(MAX_COMPONENTS, max(2, row_count // 4))
        components = fit_components(centered, count, rng)[1]
        scores = values @ components - (centers @ components)[batch_codes + 1]
        total_variance = float(np.square(scores).mean())
        if total_variance < 1e-12:
            return None

        prototypes, labels = _fit_prototypes(scores, int(np.clip(row_count // 8, 1, MAX_PROTOTYPES)))
        differences = (scores - prototypes[labels]).astype(np.float64)
        variances, axes = np.linalg.eigh(differences.T @ differences / row_count)
        noise_variance = max(variances.mean(), 1e-3 * total_variance)
        whitening = (axes / np.sqrt(variances.clip(0) + noise_variance / 2)).astype(np.float32)
        return cls(scaler, centers, components, whitening, float(1 / (1.5 * noise_variance)), prototypes @ whitening)

    def project(self, view: View, rows: Array, batch_codes: Array) -> Array:
        """Return the component scores of `view[rows]`, with a mean squared norm of 1. `batch_codes` is per row."""
        scores = self._project(view[rows], batch_codes, self._extend_centers(view, rows, batch_codes), "cpu")[0].numpy()
        if isinstance(self.scaler, SparseColumnScaler):
            scores = scale_rows(scores, (compute_squared_norms(scores) + 1e-12) ** -0.5)
        return scores / np.sqrt(np.median(compute_squared_norms(scores)) + 1e-12)

    def compute_distances(self, view: View, rows: Array, batch_codes: Array, device: torch.device | str) -> Array:
        """Return the log squared distance and log cosine distance from each of `view[rows]` to its nearest prototype.

        The first finds samples outside the data, and the second those between its groups.
        """
        centers = self._extend_centers(view, rows, batch_codes)
        prototypes, whitening = (
            torch.tensor(self.prototypes, device=device),
            torch.tensor(self.whitening, device=device),
        )
        prototype_norms = prototypes.square().sum(1)[:, None]
        distances = torch.empty(len(rows), 2, device=device, dtype=torch.float32)
        row_size = (
            MAX_PROTOTYPES if sp.issparse(view) and isinstance(self.scaler, SparseColumnScaler) else view.shape[1]
        )
        for chunk in make_row_chunks(len(rows), max(row_size, 1024 if prototypes.is_cpu else 1)):
            scores, residuals = self._project(view[rows[chunk]], batch_codes[chunk], centers, device)
            scores = whitening.T @ scores.T  # with samples as columns, the reductions below are vectorized
            products = prototypes @ scores
            norms = scores.square_().sum(0) + self.residual_weight * residuals
            distances[chunk, 0] = norms - 2 * (products - prototype_norms / 2).amax(0)
            cosines = products.mul_((prototype_norms + 1e-12).rsqrt()).amax(0) * (norms + 1e-12).rsqrt()
            distances[chunk, 1] = 1 - cosines
        return (distances.clamp_(min=0) + distances.new_tensor([1e-2, 1e-3])).log_().cpu().numpy()

    def _project(
        self, block: View, batch_codes: Array, centers: Array, device: torch.device | str
    ) -> tuple[Tensor, Tensor]:
        """Return the component scores, and the squared norms of the residuals."""
        values, omitted = self.scaler.transform(block, device)
        if isinstance(values, Tensor):
            if len(centers) > 1:
                values -= values.new_tensor(centers)[torch.tensor(batch_codes + 1, device=device)]
            scores, norms = values @ values.new_tensor(self.components), values.square_().sum(1)
        else:
            products = (values @ centers.T)[np.arange(len(batch_codes)), batch_codes + 1]
            offsets = compute_squared_norms(centers)[batch_codes + 1] - 2 * products
            norms = torch.tensor(compute_squared_norms(values) + omitted + offsets, device=device)
            scores = torch.tensor(
                values @ self.components - (centers @ self.components)[batch_codes + 1], device=device
            )
        return scores, (norms - scores.square().sum(1)).clamp_(min=0)

    def _extend_centers(self, view: View, rows: Array, batch_codes: Array) -> Array:
        """Return `centers`, with the means of the batches that the fit did not see appended."""
        new_means = [
            _compute_batch_mean(
                _to_array(self.scaler.transform(view[rows[batch_codes == code][:4096]], "cpu")[0]), self.centers[0]
            )
            for code in range(len(self.centers) - 1, batch_codes.max(initial=-1) + 1)
        ]
        return np.vstack([self.centers, *new_means], dtype=np.float32)


def _to_array(values: Tensor | sp.csr_array) -> View:
    return values.numpy() if isinstance(values, Tensor) else values


def _compute_batch_mean(values: View, overall_mean: Array) -> Array:
    return values.mean(0) if values.shape[0] >= MIN_AGGREGATE_SIZE else overall_mean


def _fit_prototypes(points: Array, count: int) -> tuple[Array, Array]:
    """Run Lloyd's algorithm from the first `count` points. Groups below MIN_AGGREGATE_SIZE are dissolved."""
    prototypes = points[:count]
    for _ in range(6):
        labels = (points @ prototypes.T - compute_squared_norms(prototypes) / 2).argmax(1)
        sizes = np.bincount(labels)
        is_kept = sizes >= min(MIN_AGGREGATE_SIZE, int(sizes.max()))
        members = sp.csr_array((np.ones(len(labels), np.float32), labels, np.arange(len(labels) + 1)))
        prototypes = (members.T @ points)[is_kept] / sizes[is_kept, None].astype(np.float32)
    return prototypes, (points @ prototypes.T - compute_squared_norms(prototypes) / 2).argmax(1)
