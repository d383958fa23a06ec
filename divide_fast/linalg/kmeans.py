"""k-means with batched restarts."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divide_fast.linalg.dense import to_double
from divide_fast.linalg.neighbors import compute_squared_norms
from divide_fast.ops.kmeans import assign_to_centers
from divide_fast.progress import track_progress

MAX_BATCH_ELEMENTS = 1 << 22
MAX_DEVICE_BATCH_ELEMENTS = 1 << 28
MAX_CENTERS_PER_ROUND = 32


class KMeansRuns(NamedTuple):
    labels: Tensor  # (run_count, n)
    centers: Tensor  # (run_count, k, d)
    inertia: Tensor  # (run_count,)


def run_kmeans(
    points: Tensor,
    k: int,
    seed: int,
    run_count: int = 1,
    initial_centers: Tensor | None = None,
    weights: Tensor | None = None,
    max_iterations: int = 40,
) -> KMeansRuns:
    """Run Lloyd's algorithm `run_count` times from k-means++, or once from each set of `initial_centers`.

    `points` is (n, d), with optional `weights` (n,). `initial_centers` is (k, d) or (run_count, k, d). On CPUs a run
    stops when it converges; other devices take `max_iterations`, which avoids synchronization.
    """
    mean = points.mean(0)
    points = (
        (points - mean).float().contiguous()
    )  # distances come from inner products, which cancel less near the origin
    weights = points.new_ones(len(points)) if weights is None else weights.to(points.dtype)
    if initial_centers is None:
        centers = choose_initial_centers(points, weights, k, seed, run_count)
    else:
        centers = (initial_centers.reshape(-1, k, points.shape[1]) - mean).float()

    squared_norms = compute_squared_norms(points)
    tolerance = 1e-4 * squared_norms.mean() / max(1, points.shape[1])
    active = torch.arange(len(centers), device=points.device)
    for _ in track_progress(range(max_iterations), "k-means"):
        previous = centers[active]
        assignment = assign_to_centers(points, weights, previous)
        updated = assignment.sums / assignment.totals.clamp_min(1e-30)[..., None]
        is_empty = assignment.totals == 0
        if not points.is_cpu or is_empty.any():
            # Empty clusters move to the points that are farthest from their centers.
            farthest = ((squared_norms - 2 * assignment.scores) * weights).topk(min(k, len(points))).indices
            ranks = (is_empty.cumsum(1) - 1).clamp(0, farthest.shape[1] - 1)
            updated = torch.where(is_empty[..., None], points[farthest.gather(1, ranks)], updated)
        centers[active] = updated
        if points.is_cpu:
            active = active[(updated - previous).square_().sum((1, 2)) > tolerance]
            if not len(active):
                break
    assignment = assign_to_centers(points, weights, centers)
    inertia = (squared_norms - 2 * assignment.scores).clamp_min_(0) @ weights
    return KMeansRuns(assignment.labels, centers + mean, inertia)


def choose_initial_centers(points: Tensor, weights: Tensor, k: int, seed: int, run_count: int) -> Tensor:
    """Return (run_count, k, d) centers from greedy k-means++, in rounds that add several centers while k is large."""
    rounds, remaining = [], k - 1
    while remaining:
        center_count = min(1 + remaining // 16, MAX_CENTERS_PER_ROUND)
        rounds.append((center_count, max(4 * center_count, 2 + int(math.log(k)), min(k // 8, 64))))
        remaining -= center_count
    candidate_counts = [1, *(candidate_count for _, candidate_count in rounds)]
    draws = torch.from_numpy(np.random.default_rng(seed).random((run_count, sum(candidate_counts)), np.float32))
    max_elements = MAX_BATCH_ELEMENTS if points.is_cpu else MAX_DEVICE_BATCH_ELEMENTS
    squared_norms = compute_squared_norms(points)

    def sample_rows(probabilities: Tensor, uniform: Tensor) -> Tensor:
        cumulative = to_double(probabilities).cumsum(1)
        return torch.searchsorted(cumulative, uniform * cumulative[:, -1:], right=True).clamp_max_(len(points) - 1)

    def compute_distances(rows: Tensor) -> Tensor:
        products = torch.addmm(squared_norms, points[rows.flatten()], points.T, alpha=-2).view(*rows.shape, -1)
        return products.add_(squared_norms[rows][..., None])

    batches = []
    for batch in draws.to(points.device).split(max(1, max_elements // (len(points) * max(candidate_counts)))):
        first_draw, *round_draws = batch.split(candidate_counts, 1)
        chosen = [sample_rows(weights.expand(len(batch), -1), first_draw)]
        distances = compute_distances(chosen[0])[:, 0].clamp_min_(0)
        runs = torch.arange(len(batch), device=points.device)[:, None]
        for (center_count, _), uniform in zip(track_progress(rounds, "k-means++"), round_draws, strict=True):
            candidates = sample_rows(distances * weights, uniform)
            reductions = compute_distances(candidates)
            reductions = torch.sub(distances[:, None], reductions, out=reductions).clamp_min_(0)
            gains = reductions @ weights
            if center_count > 1:
                gains = _discount_overlap(gains, reductions)
            best = gains.topk(center_count).indices
            chosen.append(candidates[runs, best])
            distances = (distances - reductions[runs, best].amax(1)).clamp_min_(0)
        batches.append(torch.cat(chosen, 1))
    return points[torch.cat(batches)]


def _discount_overlap(gains: Tensor, reductions: Tensor) -> Tensor:
    """Scale each candidate's gain by 1 - the largest cosine between its `reductions` and a better candidate's."""
    gram = reductions @ reductions.mT
    inverse_norms = gram.diagonal(dim1=1, dim2=2).clamp_min(1e-30).rsqrt()
    ranks = gains.argsort(stable=True).argsort()
    cosines = gram * inverse_norms[:, None] * inverse_norms[..., None]
    return gains * (1 - (cosines * (ranks[:, None] > ranks[..., None])).amax(2))
