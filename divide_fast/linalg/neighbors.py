"""Exact nearest neighbors in Euclidean distance."""

from collections.abc import Sequence

import torch
from torch import Tensor

from divide_fast.ops.knn import compute_nearest_keys, compute_top_k_inner_products


def compute_squared_norms(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1).square_()


def find_nearest(points: Tensor, anchors: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices of each point's `count` nearest anchors, nearest first."""
    return compute_nearest_keys(points, anchors, count)


def find_multiview_neighbors(views: Sequence[Tensor], count: int, mask: Tensor | None = None) -> Tensor:
    """Return each sample's `count` nearest other samples over its observed views; a single sample gets itself.

    `mask` is (n, V), and the rows of missing views must be zero.
    """
    sample_count = len(views[0])
    observed = views[0].new_ones(sample_count, len(views)) if mask is None else mask.float()
    keys = torch.column_stack([*views, *(compute_squared_norms(x) * -0.5 for x in views)])
    indices = compute_top_k_inner_products(torch.column_stack([*views, observed]), keys, count + 1)[1]
    others = indices[:, min(1, sample_count - 1) :]
    # A duplicate row can precede the sample itself.
    return torch.where(others == torch.arange(sample_count, device=others.device)[:, None], indices[:, :1], others)
