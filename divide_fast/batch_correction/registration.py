"""Point set registration of one batch's centroids to a reference.

Both steps use matched pairs of points, never the batch mean, so they do not depend on class proportions.
`resolution` is the squared distance below which two points cannot be distinguished.
"""

import torch
from torch import Tensor

from divide_fast.batch_correction.points import NO_SHARED_VIEW_DISTANCE, PointSet

PIVOT_COUNT = 4
REFINED_CANDIDATE_COUNT = 8
ITERATION_COUNT = 6
TRANSLATION_PENALTY = 0.6
"""The cost of multiplying the squared translation by e, in matched groups. It decides between equally good matches."""
MAX_LOCAL_TO_GLOBAL_RATIO = 0.25
"""The largest squared local displacement, relative to the squared translation."""
MAX_LOCAL_TO_VARIANCE_RATIO = 0.7
"""The same, relative to the variance of the reference. Two distinct classes are typically at a ratio of 2 or more."""
MAX_LOCAL_TO_MATCHED_RATIO = 2.5
"""The same, relative to the MATCHED_QUANTILE of the squared distances to the nearest point of the other set."""
MATCHED_QUANTILE = 0.3
NOISE_FACTOR = 2.5
"""Both points of a pair have a sampling error, and k-means and the choice of the nearest point add to it."""
DISPLACEMENT_RIDGE = 0.05
MASS_BANDWIDTH, SMOOTHING_BANDWIDTH = 3.0, 1.5
"""Squared kernel widths, in multiples of the resolution."""


def estimate_resolution(points: PointSet) -> float:
    """Return the median squared distance to the nearest other point."""
    return float(points.compute_distances(points).fill_diagonal_(NO_SHARED_VIEW_DISTANCE).amin(1).median())


def count_matched_groups(points: PointSet, reference: PointSet, resolution: float) -> float:
    """Return the soft number of distinct groups that occur in both sets."""
    similarities = _compute_similarities(points.compute_distances(reference), resolution)
    point_count = similarities.amax(1) @ _compute_masses(points, resolution)
    reference_count = similarities.amax(0) @ _compute_masses(reference, resolution)
    return float(point_count.minimum(reference_count))


def estimate_translation(points: PointSet, reference: PointSet, resolution: float) -> Tensor:
    """Return the offset of `points` that matches the most distinct groups, by multi-start robust ICP."""
    masses = _compute_masses(points, resolution)
    shared_view_count = (points.observed.amax(0) @ reference.observed.amax(0)).clamp(min=1)

    def compute_costs(translations: Tensor) -> Tensor:
        distances = points.subtract_offsets(translations[:, None]).compute_distances(reference)
        penalties = TRANSLATION_PENALTY * (translations.square().sum(1) / shared_view_count + resolution).log()
        return penalties - _compute_similarities(distances.amin(2), resolution) @ masses

    default_candidates, pair_candidates = _propose_translations(points, reference, masses)
    best_indices = compute_costs(pair_candidates).argsort()[:REFINED_CANDIDATE_COUNT]
    candidates = torch.cat([default_candidates, pair_candidates[best_indices]])
    for _ in range(ITERATION_COUNT):
        distances = points.subtract_offsets(candidates[:, None]).compute_distances(reference)
        point_weights = masses * _compute_similarities(distances.amin(2), resolution).square()
        weights = compute_softmin(distances / (0.3 * resolution)) * point_weights[..., None]
        sums, totals = _sum_residuals(points, reference, weights)
        candidates = sums.sum(1) / totals.sum(1).clamp(min=1e-20)
    return candidates[compute_costs(candidates).argmin()]


def estimate_displacements(
    points: PointSet, reference: PointSet, resolution: float, translation: Tensor, noise_variance: float
) -> Tensor:
    """Return each translated point's remaining offset: a kernel regression on soft mutual nearest neighbors.

    Pairs beyond a distance limit are not matched, so a class that occurs in only one set stays separate. A
    displacement is shrunk by the part that `noise_variance`, the squared sampling error of a point, explains.
    """
    view_count = points.observed.amax(0).sum().clamp(min=1)
    max_distance = resolution + min(
        MAX_LOCAL_TO_GLOBAL_RATIO * float(translation.square().sum() / view_count),
        MAX_LOCAL_TO_VARIANCE_RATIO * float(reference.compute_distances(reference.compute_mean()).mean()),
    )
    distances = points.compute_distances(reference)
    matched_distance = max(float(distances.amin(axis).quantile(MATCHED_QUANTILE)) for axis in (0, 1))
    max_distance = min(max_distance, MAX_LOCAL_TO_MATCHED_RATIO * matched_distance + 1e-12)
    gates = _decay((distances / max_distance).clamp(max=3) ** 4)
    kernel = _decay((points.compute_distances(points) / (SMOOTHING_BANDWIDTH * resolution)).clamp(max=10) ** 2)
    displacements = torch.zeros_like(points.values)
    for _ in range(ITERATION_COUNT):
        distances = points.subtract_offsets(displacements).compute_distances(reference)
        excess = (distances - distances.amin(0)) + (distances - distances.amin(1, keepdim=True))
        weights = _decay((excess / resolution).clamp(max=10) ** 2)
        weights = gates * weights / weights.sum(1, keepdim=True).clamp(min=1)
        sums, totals = _sum_residuals(points, reference, weights)
        displacements = kernel @ sums / (kernel @ totals + DISPLACEMENT_RIDGE)
    noise = NOISE_FACTOR * noise_variance / (kernel @ totals).amax(1).clamp(min=1e-3)
    noise_fractions = (noise / displacements.square().sum(1).clamp(min=1e-20)).clamp(max=1)
    return displacements * (1 - noise_fractions.square())[:, None]


def interpolate_offsets(points: PointSet, centroids: PointSet, offsets: Tensor, resolution: float) -> Tensor:
    """Return each point's offset, as the kernel-weighted mean of the `offsets` at the `centroids`."""
    return compute_softmin(points.compute_distances(centroids) / (0.5 * resolution)) @ offsets


def _propose_translations(points: PointSet, reference: PointSet, masses: Tensor) -> tuple[Tensor, Tensor]:
    """Return zero and the difference of the means; and the differences between pivots and every reference point."""
    sums, totals = _sum_residuals(points, reference, masses.new_ones(len(points), len(reference)))
    mean_difference = sums.sum(0) / totals.sum(0).clamp(min=1)
    # Farthest-point sampling, so that the pivots lie in different groups.
    distances, pivot_indices = points.compute_distances(points), [masses.argmin()]
    for _ in range(min(PIVOT_COUNT, len(points)) - 1):
        pivot_indices.append(distances[torch.stack(pivot_indices)].amin(0).argmax())
    pivots = points.select_rows(torch.stack(pivot_indices))
    shared_mask = pivots.column_mask[:, None] * reference.column_mask > 0
    differences = torch.where(shared_mask, pivots.values[:, None] - reference.values, mean_difference)
    return torch.stack([torch.zeros_like(mean_difference), mean_difference]), differences.flatten(0, 1)


def _sum_residuals(points: PointSet, reference: PointSet, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return, by point and column, the weighted sum of differences from the reference, and the total weight."""
    column_mask = points.column_mask
    totals = weights @ reference.observed @ reference.view_columns * column_mask
    return points.values * totals - weights @ reference.values * column_mask, totals


def _compute_masses(points: PointSet, resolution: float) -> Tensor:
    """Return inverse kernel densities, which sum to about 1 over each distinct group whatever its size."""
    kernel = _decay((points.compute_distances(points) / (MASS_BANDWIDTH * resolution)).clamp(max=10) ** 2)
    return 1 / kernel.sum(1).clamp(min=1)


def _compute_similarities(distances: Tensor, resolution: float) -> Tensor:
    return resolution / distances.clamp(min=resolution)


def _decay(exponents: Tensor) -> Tensor:
    """Return exp(-exponents). The clamp avoids subnormal numbers, which slow down matrix products."""
    return exponents.clamp(max=25).neg_().exp_()


def compute_softmin(values: Tensor) -> Tensor:
    weights = _decay(values - values.amin(-1, keepdim=True))
    return weights.div_(weights.sum(-1, keepdim=True))
