"""A silhouette coefficient whose cost is linear in the number of points."""

import torch
from torch import Tensor

from divide_fast.cluster.knn_graph import average_by_label
from divide_fast.linalg.neighbors import compute_squared_norms
from divide_fast.ops.knn import compute_top_k_inner_products


def compute_silhouette(points: Tensor, labels: Tensor, k: int) -> Tensor:
    """Return the mean silhouette, with the root-mean-square distance to a cluster in place of the mean distance."""
    squared_norms = compute_squared_norms(points)
    moments, sizes = average_by_label(torch.column_stack([points, squared_norms]), labels, k)
    centers, mean_squared_norms = moments[:, :-1], moments[:, -1].where(sizes > 0, 1e30)
    scores, indices = compute_top_k_inner_products(points, centers, 2, key_bias=-0.5 * mean_squared_norms)
    other = (squared_norms - 2 * scores[:, 0].where(indices[:, 0] != labels, scores[:, -1])).clamp_min(0).sqrt()
    own = squared_norms - 2 * (points * centers[labels]).sum(1) + mean_squared_norms[labels]
    own = (own.clamp_min(0) * (sizes / (sizes - 1).clamp_min(1))[labels]).sqrt()
    return ((other - own) / torch.maximum(own, other).clamp_min(1e-12) * (sizes > 1)[labels]).mean()
