"""The diagnostics that depend on the raw views alone, and so are computed once per fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from divide_fast.batch_correction import group_rows_by_batch
from divide_fast.data import Array, MultiViewData, View, sample_row_indices, sample_rows_per_view
from divide_fast.diagnostics.cluster_test import SIGNIFICANCE_LEVEL, compute_cluster_p_value
from divide_fast.diagnostics.neighborhoods import MAX_AGREEMENT_ROWS, compute_view_agreement, score_clustering
from divide_fast.diagnostics.outliers import OutlierModel
from divide_fast.diagnostics.subsampling import sample_observed_rows
from divide_fast.diagnostics.view_space import MIN_AGGREGATE_SIZE
from divide_fast.progress import show_stage

MAX_SCORE_ROWS = 2048
MAX_SELECTION_TEST_ROWS = 4096
SELECTION_FRACTION = 1e-4
"""The fraction of SIGNIFICANCE_LEVEL for the selected columns. Those kept for extreme values bias their test."""


@dataclass
class DataDiagnostics:
    """The test for no clusters, the agreement between views, and the outlier model. It holds only aggregates.

    In all methods, `batch` is None or each sample's batch. Differences between the batches' means are ignored.
    """

    cluster_p_value: float
    view_agreement: Array
    outlier_model: OutlierModel
    batch_names: list[str]

    @classmethod
    @show_stage("testing for clusters")
    def fit(
        cls,
        views: Sequence[View],
        observed_mask: Array,
        seed: int,
        batch: Array | None = None,
        selected_columns: Sequence[Array | None] = (),
    ) -> Self:
        """`selected_columns` has each view's informative columns, or None for all. They are also tested alone."""
        batch_codes, batch_names = _encode_batches(batch, [])
        p_value = compute_cluster_p_value(views, observed_mask, seed, batch_codes)
        if p_value >= SIGNIFICANCE_LEVEL and any(columns is not None for columns in selected_columns):
            selection_p_value = _test_columns(views, observed_mask, selected_columns, seed, batch_codes)
            p_value = min(p_value, selection_p_value / SELECTION_FRACTION)
        outlier_model = OutlierModel.fit(views, observed_mask, seed, batch_codes)
        agreement = np.full(len(views), np.nan)
        paired_mask = observed_mask & (np.count_nonzero(observed_mask, axis=1) > 1)[:, None]
        if paired_mask.any():
            rng = np.random.default_rng(seed)
            rows = np.unique(np.concatenate(sample_observed_rows(paired_mask, MAX_AGREEMENT_ROWS, rng)))
            features, mask = outlier_model.project_views(views, observed_mask, rng.permutation(rows), batch_codes)
            agreement = compute_view_agreement(features, mask, seed)
        return cls(p_value, agreement, outlier_model, batch_names)

    @property
    def has_clusters(self) -> bool:
        return bool(self.cluster_p_value < SIGNIFICANCE_LEVEL)

    def compute_outlier_scores(
        self,
        views: Sequence[View],
        observed_mask: Array,
        batch: Array | None = None,
        device: torch.device | str = "cpu",
    ) -> Array:
        """Return a score per sample, about N(0, 1) for samples from the training distribution."""
        batch_codes = _encode_batches(batch, self.batch_names)[0]
        return self.outlier_model.compute_scores(views, observed_mask, batch_codes, device)

    def score_labels(
        self, views: Sequence[View], observed_mask: Array, labels: Array, batch: Array | None = None
    ) -> float:
        """Score `labels` in a space that no setting of the estimator changes, so that settings can be compared."""
        rows = sample_row_indices(len(labels), 0, MAX_SCORE_ROWS)
        batch_codes = _encode_batches(batch, self.batch_names)[0]
        features, mask = self.outlier_model.project_views(views, observed_mask, rows, batch_codes)
        return score_clustering(features, mask, labels[rows])


def detect_clusters(data: MultiViewData, view_indices: Array, seed: int) -> bool:
    """Return whether the test finds clusters in the views of `data` with these indices."""
    views, batch_codes = [data.views[v] for v in view_indices], _encode_batches(data.batch, [])[0]
    return compute_cluster_p_value(views, data.mask[:, view_indices], seed, batch_codes) < SIGNIFICANCE_LEVEL


def _test_columns(
    views: Sequence[View], observed_mask: Array, columns: Sequence[Array | None], seed: int, batch_codes: Array | None
) -> float:
    """Return the p-value for these columns of each view.

    They were selected by their correlations, which say nothing about whether their distribution is elliptical.
    """
    rows = sample_rows_per_view(observed_mask, seed, MAX_SELECTION_TEST_ROWS)
    subsets = [view[rows] if c is None else view[np.ix_(rows, c)] for view, c in zip(views, columns, strict=True)]
    return compute_cluster_p_value(
        subsets, observed_mask[rows], seed, None if batch_codes is None else batch_codes[rows]
    )


def _encode_batches(batch: Array | None, known_names: list[str]) -> tuple[Array | None, list[str]]:
    """Return each sample's index in the returned names, which extend `known_names`; -1 for too small a batch."""
    if batch is None:
        return None, known_names
    codes, codes_by_name = np.full(len(batch), -1), {name: code for code, name in enumerate(known_names)}
    for name, rows in group_rows_by_batch(batch).items():
        if name in codes_by_name or len(rows) >= MIN_AGGREGATE_SIZE:
            codes[rows] = codes_by_name.setdefault(name, len(codes_by_name))
    return codes, list(codes_by_name)
