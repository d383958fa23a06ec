"""Alignment of batches to a reference that grows with each aligned batch."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Self

import numpy as np
import torch
from torch import Tensor

from divide_fast.batch_correction import registration
from divide_fast.batch_correction.grouping import MAX_SAMPLED_ROWS, MIN_BATCH_SIZE
from divide_fast.batch_correction.mixture import estimate_residual_offsets
from divide_fast.batch_correction.points import PointSet, compute_centroids
from divide_fast.data import Array
from divide_fast.linalg.dense import draw_normal

MIN_CENTROIDS, MAX_CENTROIDS = 4, 32
SAMPLES_PER_CENTROID = 6
MAX_REFERENCE_POINTS = 96
MIN_CLUSTERED_BATCH_SIZE = 15
"""A smaller batch gets only a translation, and is not added to the reference."""
MIN_GAIN_RATIO, MAX_GAIN_RATIO = 1.2, 10
MIN_RESOLUTION = 1e-4


@dataclass(frozen=True)
class BatchTransform:
    """Multiplies each view by its gain, then subtracts `offsets`, interpolated between the batch's `centroids`."""

    gains: Array
    centroids: Array
    observed_mask: Array
    offsets: Array
    resolution: float

    def apply(self, points: PointSet) -> Tensor:
        centroids = PointSet.from_arrays(self.centroids, self.observed_mask, points.view_columns)
        offsets = torch.tensor(self.offsets, device="cpu")
        offsets = registration.interpolate_offsets(points, centroids, offsets, self.resolution)
        column_gains = torch.tensor(self.gains, device="cpu") @ points.view_columns
        return (points.values * column_gains - offsets) * points.column_mask

    def correct_points(self, points: PointSet) -> PointSet:
        return replace(points, values=self.apply(points))

    def add_offsets(self, offsets: Tensor) -> Self:
        return replace(self, offsets=self.offsets + offsets.numpy())


@dataclass(frozen=True)
class BatchReference:
    """The corrected centroids of the training batches, and each view's total variance around them."""

    centroids: Array
    observed_mask: Array
    residual_variances: Array
    resolution: float


def build_reference(points: PointSet, seed: int) -> BatchReference:
    centroids, variances, resolution = _summarize_points(points, seed)
    return BatchReference(centroids.values.numpy(), centroids.observed.numpy() > 0, variances.numpy(), resolution)


def align_batches(batches: dict[str, PointSet], seed: int) -> tuple[BatchReference, dict[str, BatchTransform]]:
    """Register the batches, then add the local displacements. Each step ends with a joint fit of the translations."""
    first_reference, first_transforms = _start_reference(batches, seed)

    def refine_translations(transforms: dict[str, BatchTransform]) -> dict[str, BatchTransform]:
        corrected = [item.correct_points(batches[name]) for name, item in transforms.items()]
        offsets = estimate_residual_offsets(corrected, seed)
        offsets = offsets - offsets[0] * bool(first_transforms)  # The first reference stays in position.
        return {
            name: item.add_offsets(offset) for (name, item), offset in zip(transforms.items(), offsets, strict=True)
        }

    align = partial(_align_in_turn, batches, first_reference, first_transforms, seed)
    rigid = refine_translations(align(lambda name, reference: _register_batch(batches[name], reference, seed))[1])
    local = refine_translations(
        align(lambda name, reference: _add_displacements(rigid[name], batches[name], reference))[1]
    )
    return align(lambda name, _: local[name])


def align_batch(points: PointSet, reference: BatchReference, seed: int) -> BatchTransform:
    """Align a new batch as `align_batches` does. Samples drawn around the reference stand in for the training ones."""
    samples = _draw_reference_samples(reference, points.view_columns, seed)

    def refine_translation(transform: BatchTransform) -> BatchTransform:
        reference_offset, offset = estimate_residual_offsets([samples, transform.correct_points(points)], seed)
        return transform.add_offsets(offset - reference_offset)

    rigid = refine_translation(_register_batch(points, reference, seed))
    return refine_translation(_add_displacements(rigid, points, reference))


def _draw_reference_samples(reference: BatchReference, view_columns: Tensor, seed: int) -> PointSet:
    centroids = PointSet.from_arrays(reference.centroids, reference.observed_mask, view_columns)
    samples = centroids.select_rows(torch.arange(len(centroids), device="cpu").repeat(SAMPLES_PER_CENTROID * 2))
    stds = (view_columns.new_tensor(reference.residual_variances) / view_columns.sum(1)).sqrt() @ view_columns
    noise = stds * draw_normal((len(samples) // 2, len(stds)), seed, view_columns.device)
    return samples.subtract_offsets(torch.cat([noise, -noise]))  # Opposite pairs keep each centroid as their mean.


def _start_reference(batches: dict[str, PointSet], seed: int) -> tuple[BatchReference, dict[str, BatchTransform]]:
    """Return the largest batch as the reference, with its identity transform; or all batches, if that is too small."""
    names = _sort_by_size(batches)
    if len(batches[names[0]]) < MIN_CLUSTERED_BATCH_SIZE:
        centered = (batches[name].subtract_offsets(batches[name].compute_mean().values) for name in names)
        return build_reference(reduce(PointSet.append_points, centered).select_rows(slice(MAX_SAMPLED_ROWS)), seed), {}
    reference = build_reference(batches[names[0]], seed)
    gains, offsets = np.ones_like(reference.residual_variances), np.zeros_like(reference.centroids)
    identity = BatchTransform(gains, reference.centroids, reference.observed_mask, offsets, reference.resolution)
    return reference, {names[0]: identity}


def _sort_by_size(batches: dict[str, PointSet]) -> list[str]:
    return sorted(batches, key=lambda name: -float(batches[name].observed.sum()))


def _align_in_turn(
    batches: dict[str, PointSet],
    reference: BatchReference,
    known_transforms: dict[str, BatchTransform],
    seed: int,
    estimate_transform: Callable[[str, BatchReference], BatchTransform],
) -> tuple[BatchReference, dict[str, BatchTransform]]:
    """Estimate the transform of each further batch, in order of decreasing size, and add it to the reference."""
    transforms = dict(known_transforms)
    pending = [name for name in _sort_by_size(batches) if name not in transforms]
    while pending:
        # A batch that shares no view with the reference waits for one that connects them.
        reference_views = reference.observed_mask.any(axis=0)
        name = next((name for name in pending if batches[name].observed.numpy()[:, reference_views].any()), pending[0])
        pending.remove(name)
        transforms[name] = estimate_transform(name, reference)
        if len(batches[name]) >= MIN_CLUSTERED_BATCH_SIZE:
            reference = _extend_reference(reference, transforms[name], batches[name], seed)
    return reference, transforms


def _register_batch(points: PointSet, reference: BatchReference, seed: int) -> BatchTransform:
    """Estimate a batch's gains and translation relative to `reference`."""
    targets = PointSet.from_arrays(reference.centroids, reference.observed_mask, points.view_columns)
    mean = points.compute_mean(MIN_BATCH_SIZE)
    if len(points) < MIN_CLUSTERED_BATCH_SIZE:
        resolution = reference.resolution + float(reference.residual_variances.mean())
        translation = registration.estimate_translation(points, targets, resolution)
        offsets = _shrink_translation(translation, points, reference) * mean.column_mask
        unit_gains = np.ones_like(reference.residual_variances)
        return BatchTransform(unit_gains, mean.values.numpy(), mean.observed.numpy() > 0, offsets.numpy(), 1.0)

    centroids, variances, batch_resolution = _summarize_points(points, seed)
    center = mean.values
    candidates: list[tuple[float, Tensor, Tensor]] = []
    for gains in _propose_gains(variances, reference):
        resolution = _pool_resolutions(reference, batch_resolution, gains.numpy())
        scaled = centroids.subtract_offsets((centroids.values - center) * (1 - gains @ points.view_columns))
        translation = registration.estimate_translation(scaled, targets, resolution)
        translation = _shrink_translation(translation, points, reference)
        match_count = registration.count_matched_groups(scaled.subtract_offsets(translation), targets, resolution)
        candidates.append((match_count, gains, translation))
    _, gains, translation = max(candidates, key=lambda candidate: candidate[0])
    offsets = (translation + center * (gains @ points.view_columns - 1)).repeat(len(centroids), 1)
    observed_mask = centroids.observed.numpy() > 0
    return BatchTransform(gains.numpy(), centroids.values.numpy(), observed_mask, offsets.numpy(), batch_resolution)


def _add_displacements(transform: BatchTransform, points: PointSet, reference: BatchReference) -> BatchTransform:
    """Return `transform` with the offsets that depend on the position within the batch."""
    if len(points) < MIN_CLUSTERED_BATCH_SIZE:
        return transform
    targets = PointSet.from_arrays(reference.centroids, reference.observed_mask, points.view_columns)
    centroids = PointSet.from_arrays(transform.centroids, transform.observed_mask, points.view_columns)
    mean = points.compute_mean(MIN_BATCH_SIZE)
    displacements = registration.estimate_displacements(
        transform.correct_points(centroids),
        targets,
        _pool_resolutions(reference, transform.resolution, transform.gains),
        translation=mean.values - transform.apply(mean),
        noise_variance=float(reference.residual_variances @ transform.observed_mask.sum(axis=0)) / len(points),
    )
    return transform.add_offsets(displacements)


def _pool_resolutions(reference: BatchReference, batch_resolution: float, gains: Array) -> float:
    return (reference.resolution + batch_resolution * float(np.square(gains).mean())) / 2


def _summarize_points(points: PointSet, seed: int) -> tuple[PointSet, Tensor, float]:
    """Return k-means centroids, each view's variance around them, and their resolution."""
    count = min(max(len(points) // SAMPLES_PER_CENTROID, MIN_CENTROIDS), MAX_CENTROIDS)
    centroids = compute_centroids(points, count, MIN_BATCH_SIZE, seed)
    variances = points.compute_residual_variances(centroids)
    # With few centroids the nearest one is in another class; the variance of a single sample then bounds the noise.
    resolution = min(registration.estimate_resolution(centroids), 2 * float(variances.max()))
    return centroids, variances, max(resolution, MIN_RESOLUTION)


def _propose_gains(variances: Tensor, reference: BatchReference) -> list[Tensor]:
    """Return unit gains and, if they differ enough, the gains that equalize the residual variances."""
    reference_variances = variances.new_tensor(reference.residual_variances)
    ratios = (reference_variances / variances).sqrt().clamp(1 / MAX_GAIN_RATIO, MAX_GAIN_RATIO)
    is_different = (reference_variances * variances > 0) & (ratios.maximum(1 / ratios) > MIN_GAIN_RATIO)
    unit_gains = torch.ones_like(variances)
    return [unit_gains, torch.where(is_different, ratios, 1)] if is_different.any() else [unit_gains]


def _shrink_translation(translation: Tensor, points: PointSet, reference: BatchReference) -> Tensor:
    """Apply positive-part James-Stein shrinkage to each view, which zeroes a translation that noise explains."""
    sizes = points.observed.sum(0)
    noise = translation.new_tensor(reference.residual_variances) / sizes.clamp(min=1)
    factors = (1 - noise / (points.view_columns @ translation.square()).clamp(min=1e-20)).clamp(min=0)
    return translation * ((factors * (sizes >= MIN_BATCH_SIZE)) @ points.view_columns)


def _extend_reference(
    reference: BatchReference, transform: BatchTransform, points: PointSet, seed: int
) -> BatchReference:
    """Add a batch's corrected centroids, and merge centroids beyond MAX_REFERENCE_POINTS."""
    added = PointSet.from_arrays(transform.centroids, transform.observed_mask, points.view_columns)
    variances = points.compute_residual_variances(added).numpy() * transform.gains**2
    centroids = PointSet.from_arrays(reference.centroids, reference.observed_mask, points.view_columns)
    centroids = centroids.append_points(transform.correct_points(added))
    if len(centroids) > MAX_REFERENCE_POINTS:
        centroids = compute_centroids(centroids, MAX_REFERENCE_POINTS // 2, 1, seed)
    variances = np.where(reference.residual_variances > 0, reference.residual_variances, variances)
    return BatchReference(centroids.values.numpy(), centroids.observed.numpy() > 0, variances, reference.resolution)
