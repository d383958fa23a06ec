"""The fitted mapping from raw views to network inputs."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self, cast

import numpy as np
import scipy.sparse as sp
import torch
from torch import Tensor

from divide_fast.batch_correction import (
    BatchCorrector,
    check_batch_argument,
    group_rows_by_batch,
    sample_rows_per_batch,
)
from divide_fast.data import Array, MultiViewData, View, make_row_chunks
from divide_fast.data.validation import select_observed_rows, select_rows
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.preprocessing.missing_cells import fill_missing_cells
from divide_fast.preprocessing.scalers import AdjacencyNormalizer, DenseScaler, TfidfScaler, select_fit_rows
from divide_fast.preprocessing.sentinels import Sentinels, mask_sentinels
from divide_fast.tensors import CPU, contains_nan, multiply_by_scalar, normalize_rows, to_array, to_tensor

MIN_UNUSED_FRACTION = 0.25


@dataclass
class ViewProjection:
    """Maps one view to features in two steps.

    `compute_scores` scales the columns, fills NaN cells by `shrinkage`, projects on `components` and subtracts
    `center`. `normalize_scores` applies `metric`, and scales each row by `output_scale` over
    sqrt(squared norm + `norm_epsilon`). Without `components` the features are the scaled columns.
    """

    scaler: DenseScaler | TfidfScaler | AdjacencyNormalizer
    components: Array | None = None
    center: Array | None = None
    norm_epsilon: float = 0.0
    shrinkage: Array | None = None
    metric: Array | None = None
    output_scale: float = 1.0

    def compute_scores(self, view: View, observed_mask: Array, device: torch.device) -> Tensor:
        """Return the rows' scores, with zeros where `observed_mask` is False."""
        stays_sparse = sp.issparse(view) and not isinstance(self.scaler, DenseScaler)
        (rows,) = observed_mask.nonzero()
        chunks = make_row_chunks(len(rows), 1 if stays_sparse else view.shape[1])
        if len(chunks) == 1 and len(rows) == len(observed_mask):
            return self._project(view, device)
        score_count = self.feature_count if self.metric is None else len(self.metric)
        scores = torch.zeros(len(observed_mask), score_count, dtype=torch.float32, device=device)
        for chunk in chunks:
            scores[to_tensor(rows[chunk], device)] = self._project(view[rows[chunk]], device)
        return scores

    def _project(self, view: View, device: torch.device) -> Tensor:
        x = self.scaler.transform(view, device) if isinstance(self.scaler, DenseScaler) else self.scaler(view)
        if self.components is None:
            return x.nan_to_num_()
        components = to_tensor(self.components, device)
        scores = (x if isinstance(x, Tensor) else SparseMatrix.from_scipy(x, device)) @ components
        if contains_nan(scores):
            incomplete_rows = scores[:, 0].isnan().nonzero()[:, 0]
            for chunk in make_row_chunks(len(incomplete_rows), len(components)):
                rows = incomplete_rows[chunk]
                cells = x[rows] if isinstance(x, Tensor) else to_tensor(x[rows.cpu().numpy()].toarray(), device)
                if self.shrinkage is not None:
                    cells = fill_missing_cells(cells, components, to_tensor(self.shrinkage, device))
                scores[rows] = cells.nan_to_num_() @ components
        return scores.sub_(to_tensor(cast(Array, self.center), device))

    def normalize_scores(self, scores: Tensor) -> Tensor:
        if self.components is None:
            return scores
        if self.metric is not None:
            scores = scores @ to_tensor(self.metric, scores.device)
        return normalize_rows(scores, self.norm_epsilon, self.output_scale)

    @property
    def feature_count(self) -> int:
        last_matrix = self.components if self.metric is None else self.metric
        return len(cast(DenseScaler, self.scaler).scale) if last_matrix is None else last_matrix.shape[1]

    @property
    def selected_columns(self) -> Array | None:
        """The indices of the columns that count, if many do not because they are noise or constant."""
        if not isinstance(self.scaler, DenseScaler) or np.mean(self.scaler.scale == 0) < MIN_UNUSED_FRACTION:
            return None
        return np.flatnonzero(self.scaler.scale) if self.scaler.scale.any() else None

    def __str__(self) -> str:
        if self.components is None:
            return "standardised"
        selection = "" if self.selected_columns is None else f", from {len(self.selected_columns)} selected columns"
        return f"{self.scaler}, in {self.feature_count} components{selection}"


@dataclass
class Preprocessor:
    """`weights` multiply the views' features. `sentinels` has an item per view, or is empty."""

    projections: list[ViewProjection]
    weights: Array
    sentinels: list[Sentinels] = field(default_factory=list)
    batch_corrector: BatchCorrector | None = None

    def __call__(self, data: MultiViewData, device: torch.device = CPU) -> list[Tensor]:
        """Return each view's features, for `data` that `mask_uninformative` returned."""
        return self.normalize_scores(self.compute_scores(data, device))

    def compute_scores(self, data: MultiViewData, device: torch.device) -> list[Tensor]:
        """Return each view's scores, without the effects of the batches that `batch_corrector` knows."""
        scores = [p.compute_scores(data.views[v], data.mask[:, v], device) for v, p in enumerate(self.projections)]
        if self.batch_corrector is None or data.batch is None or not self.batch_corrector.has_batch_effects:
            return scores
        corrected = self.batch_corrector.transform([to_array(x) for x in scores], data.mask, data.batch)
        return [to_tensor(x, device) for x in corrected]

    def fit_batch_corrector(self, data: MultiViewData, seed: int, device: torch.device) -> Self:
        """Return a copy that corrects the batches of `data`, if it has any."""
        if data.batch is None:
            return self
        return replace(self, batch_corrector=BatchCorrector.fit(*self._sample_scores(data, seed, device), seed))

    def add_batches(self, data: MultiViewData, device: torch.device) -> Self:
        """Return a copy that also corrects the batches of `data` that the fit did not have."""
        corrector = self.batch_corrector
        check_batch_argument(corrector, data.batch)
        if corrector is None or data.batch is None:
            return self
        if group_rows_by_batch(data.batch).keys() <= corrector.transforms.keys():
            return self
        return replace(self, batch_corrector=corrector.add_batches(*self._sample_scores(data, corrector.seed, device)))

    def _sample_scores(self, data: MultiViewData, seed: int, device: torch.device) -> tuple[list[Array], Array, Array]:
        """Return the uncorrected scores, mask and batch of a sample of rows from every batch."""
        rows = sample_rows_per_batch(cast(Array, data.batch), seed)
        subset = self.mask_uninformative(data if len(rows) == data.n_samples else select_rows(data, rows))
        scores = self.compute_scores(replace(subset, batch=None), device)
        return [to_array(x) for x in scores], subset.mask, cast(Array, subset.batch)

    def normalize_scores(self, scores: Sequence[Tensor]) -> list[Tensor]:
        return [projection.normalize_scores(x) for projection, x in zip(self.projections, scores, strict=True)]

    def mask_uninformative(self, data: MultiViewData) -> MultiViewData:
        """Return `data` with sentinels and the isolated nodes of adjacency views marked as missing."""
        graph_views = [v for v, p in enumerate(self.projections) if isinstance(p.scaler, AdjacencyNormalizer)]
        return mask_isolated_nodes(mask_sentinels(data, self.sentinels), graph_views)

    @property
    def feature_counts(self) -> list[int]:
        return [projection.feature_count for projection in self.projections]

    def count_network_inputs(self, max_components: int | None) -> list[int]:
        """Return each view's feature count, with at most `max_components` where the features are components."""
        return [
            min(p.feature_count, max_components) if max_components and p.components is not None else p.feature_count
            for p in self.projections
        ]

    def to_network_inputs(self, features: Sequence[Tensor], input_counts: Sequence[int]) -> list[Tensor]:
        """Return each view's first `input_counts` features, scaled to entries with a variance near 1."""
        return [
            x if p.components is None else multiply_by_scalar(x[:, :count] if count < x.shape[1] else x, count**0.5)
            for x, p, count in zip(features, self.projections, input_counts, strict=True)
        ]

    @classmethod
    def fit_standardization(cls, data: MultiViewData, rows: Array, device: torch.device = CPU) -> Self:
        """Fit the papers' preprocessing, which standardizes every column."""
        views = (select_fit_rows(select_observed_rows(data, v, rows)) for v in range(len(data.views)))
        projections = [ViewProjection(DenseScaler.fit(view, adaptive=False, device=device)) for view in views]
        return cls(projections, np.ones(len(projections)))


def mask_isolated_nodes(data: MultiViewData, graph_views: Sequence[int]) -> MultiViewData:
    """Mark a node without edges as missing in that view, unless it has no other. Such nodes would form a cluster."""
    if not graph_views:
        return data
    mask = data.mask.copy()
    for v in graph_views:
        view, rows = data.views[v], np.flatnonzero(mask[:, v])
        for chunk in make_row_chunks(len(rows), 1 if sp.issparse(view) else view.shape[1]):
            mask[rows[chunk], v] = AdjacencyNormalizer()(view[rows[chunk]]).sum(1) > 0
    return replace(data, mask=np.where(mask.any(1, keepdims=True), mask, data.mask))
