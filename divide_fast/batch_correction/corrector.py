"""The fitted batch correction."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from scipy.special import fdtrc

from divide_fast.batch_correction.alignment import (
    BatchReference,
    BatchTransform,
    align_batch,
    align_batches,
    build_reference,
)
from divide_fast.batch_correction.grouping import MAX_SAMPLED_ROWS, MIN_BATCH_SIZE, group_rows_by_batch
from divide_fast.batch_correction.points import PointSet
from divide_fast.data import Array, make_row_chunks, sample_row_indices

SIGNIFICANCE_LEVEL = 1e-3


@dataclass(frozen=True)
class BatchCorrector:
    """Maps every batch onto a common reference. It stores only means of at least MIN_BATCH_SIZE samples.

    In all methods, `scores` has one float32 array of shape (n_samples, n_components_v) per view, zero where
    `observed_mask` is False, and `batch` has shape (n_samples,).

    Attributes
    ----------
    view_scales : array of shape (n_views,)
        The root of each view's within-batch variance. The other arrays are in these units.
    transforms : dict
        The transform of each known batch, or None for one that needs no correction.
    """

    view_scales: Array
    reference: BatchReference
    transforms: dict[str, BatchTransform | None]
    seed: int

    @classmethod
    def fit(cls, scores: Sequence[Array], observed_mask: Array, batch: Array, seed: int) -> Self:
        """Estimate the effect of each batch. Batches whose means do not differ significantly are left unchanged."""
        groups = group_rows_by_batch(batch)
        variances, p_values = zip(
            *(_analyze_variance(view, mask, groups) for view, mask in zip(scores, observed_mask.T, strict=True)),
            strict=True,
        )
        view_scales = np.sqrt(variances).astype(np.float32)
        points = _concatenate_views(scores, observed_mask, view_scales)
        batches = _split_batches(points, groups, seed)
        if not batches or min(p_values) * len(p_values) > SIGNIFICANCE_LEVEL:
            pooled = _subsample_points(points, np.arange(len(points)), seed)
            return cls(view_scales, build_reference(pooled, seed), dict.fromkeys(batches), seed)
        reference, transforms = align_batches(batches, seed)
        return cls(view_scales, reference, dict(transforms), seed)._preserve_mean(batches)

    @property
    def has_batch_effects(self) -> bool:
        return any(transform is not None for transform in self.transforms.values())

    def add_batches(self, scores: Sequence[Array], observed_mask: Array, batch: Array) -> Self:
        """Return a copy that also corrects the unknown batches in `batch`, each estimated independently."""
        groups = {name: rows for name, rows in group_rows_by_batch(batch).items() if name not in self.transforms}
        batches = _split_batches(_concatenate_views(scores, observed_mask, self.view_scales), groups, self.seed)
        transforms = {name: align_batch(points, self.reference, self.seed) for name, points in batches.items()}
        return replace(self, transforms=self.transforms | transforms)

    def transform(self, scores: Sequence[Array], observed_mask: Array, batch: Array) -> list[Array]:
        """Return the corrected scores. Rows are independent of each other; those of unknown batches are unchanged."""
        corrected = [np.array(view, np.float32) for view in scores]
        component_counts = [view.shape[1] for view in scores]
        for name, batch_rows in group_rows_by_batch(batch).items():
            if (transform := self.transforms.get(name)) is None:
                continue
            for chunk in make_row_chunks(len(batch_rows), 16 * sum(component_counts)):  # Chunks that fit the cache.
                rows = batch_rows[chunk]
                points = _concatenate_views([view[rows] for view in corrected], observed_mask[rows], self.view_scales)
                blocks = transform.apply(points).split(component_counts, dim=1)
                for view, block, scale in zip(corrected, blocks, self.view_scales.tolist(), strict=True):
                    view[rows] = (block * scale).numpy()
        return corrected

    def _preserve_mean(self, batches: dict[str, PointSet]) -> Self:
        """Shift the reference and all transforms, so that the correction does not change the mean of `batches`."""
        transforms = {name: transform for name, transform in self.transforms.items() if transform is not None}
        sums = sum((transforms[name].apply(points) - points.values).sum(0) for name, points in batches.items())
        counts = torch.stack([points.column_mask.sum(0) for points in batches.values()]).sum(0)
        shift = sums / counts.clamp(min=1)
        view_columns = next(iter(batches.values())).view_columns
        centroids = PointSet.from_arrays(self.reference.centroids, self.reference.observed_mask, view_columns)
        return replace(
            self,
            reference=replace(self.reference, centroids=centroids.subtract_offsets(shift).values.numpy()),
            transforms={name: item.add_offsets(shift) for name, item in transforms.items()},
        )


def check_batch_argument(corrector: BatchCorrector | None, batch: Array | None) -> None:
    """Raise ValueError unless new data has a `batch` exactly if the fit had one, and so has a `corrector`."""
    if corrector is None and batch is not None:
        raise ValueError(
            "batch was given, but the model was fitted without batch. Omit batch, or fit with it; "
            "the training samples may all be in one batch"
        )
    if corrector is not None and batch is None:
        raise ValueError(
            "the model was fitted with batch, so it needs the batch of each sample: pass batch= (--batch). "
            "A batch that the fit did not have may have any new name"
        )


def _concatenate_views(scores: Sequence[Array], observed_mask: Array, view_scales: Array) -> PointSet:
    values = np.hstack([view / scale for view, scale in zip(scores, view_scales, strict=True)], dtype=np.float32)
    view_columns = np.eye(len(scores), dtype=np.float32).repeat([view.shape[1] for view in scores], axis=1)
    return PointSet.from_arrays(values, observed_mask, torch.from_numpy(view_columns))


def _subsample_points(points: PointSet, rows: Array, seed: int) -> PointSet:
    return points.select_rows(torch.from_numpy(rows[sample_row_indices(len(rows), seed, MAX_SAMPLED_ROWS)]))


def _split_batches(points: PointSet, groups: dict[str, Array], seed: int) -> dict[str, PointSet]:
    """Return the points of each batch that has some view in at least MIN_BATCH_SIZE samples."""
    batches = {name: _subsample_points(points, rows, seed) for name, rows in groups.items()}
    return {name: batch for name, batch in batches.items() if batch.observed.sum(0).max() >= MIN_BATCH_SIZE}


def _analyze_variance(scores: Array, observed_mask: Array, groups: dict[str, Array]) -> tuple[float, float]:
    """Return a view's total within-batch variance, and the Bonferroni p-value of one-way ANOVAs on its columns."""
    blocks = [scores[rows[observed_mask[rows]]] for rows in groups.values() if observed_mask[rows].any()]
    sizes = np.array([len(block) for block in blocks])
    between_df, within_df = len(blocks) - 1, sizes.sum() - len(blocks)
    if within_df < 1:
        return 1.0, 1.0
    means = np.array([block.mean(axis=0, dtype=np.float64) for block in blocks])
    within = sum(np.square(block - mean).sum(axis=0) for block, mean in zip(blocks, means, strict=True)) / within_df
    between = sizes @ np.square(means - np.average(means, axis=0, weights=sizes)) / max(between_df, 1)
    floor = 1e-9 * between.sum() + 1e-20  # For columns that are constant within every batch.
    p_value = fdtrc(between_df, within_df, np.max(between / (within + floor))) if between_df else 1
    return float(np.sum(within) + floor), float(p_value * len(between))
