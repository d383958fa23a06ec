"""The assignment and accumulation of one Lloyd iteration, for several sets of centers."""

from typing import NamedTuple

import torch
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.addresses import get_address

MAX_CHUNK_ELEMENTS = 1 << 26


class Assignment(NamedTuple):
    labels: Tensor  # (run_count, n): the nearest center
    scores: Tensor  # (run_count, n): point . center - |center|^2 / 2 for that center
    sums: Tensor  # (run_count, k, d): the weighted sum of each center's points
    totals: Tensor  # (run_count, k): their total weight


def assign_to_centers(points: Tensor, weights: Tensor, centers: Tensor) -> Assignment:
    """Assign (n, d) `points` with (n,) `weights` to the nearest of each run's (run_count, k, d) `centers`."""
    if extension and points.is_cpu and centers.numel():
        return _assign_natively(points.contiguous(), weights.contiguous(), centers.contiguous())
    chunks = []
    for chunk in centers.split(max(1, MAX_CHUNK_ELEMENTS // (len(points) * centers.shape[1]))):
        products = (chunk @ points.T).sub_(chunk.square().sum(2, keepdim=True), alpha=0.5)
        scores, labels = products.max(1)
        # A product with the weighted indicator matrix is deterministic on GPUs, unlike index_add_.
        indicator = products.zero_().scatter_(1, labels[:, None], weights.expand(len(chunk), 1, -1))
        chunks.append((labels, scores, indicator @ points, indicator.sum(2)))
    return Assignment(*(torch.cat(parts) for parts in zip(*chunks, strict=True)))


def _assign_natively(points: Tensor, weights: Tensor, centers: Tensor) -> Assignment:
    point_count, (run_count, k, feature_count) = len(points), centers.shape
    result = Assignment(
        labels=points.new_empty(run_count, point_count, dtype=torch.int64),
        scores=points.new_empty(run_count, point_count),
        sums=torch.empty_like(centers),
        totals=points.new_empty(run_count, k),
    )
    extension.assign_to_centers(
        point_count=point_count,
        feature_count=feature_count,
        run_count=run_count,
        k=k,
        points=get_address("points", points, point_count * feature_count),
        weights=get_address("weights", weights, point_count),
        centers=get_address("centers", centers, centers.numel()),
        **{name: tensor.data_ptr() for name, tensor in result._asdict().items()},
        thread_count=torch.get_num_threads(),
    )
    return result
