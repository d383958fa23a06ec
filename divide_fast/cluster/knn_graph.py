"""Nearest-neighbor graphs of an embedding, and sums over clusters."""

import torch
from torch import Tensor

from divide_fast.linalg.neighbors import find_nearest
from divide_fast.linalg.sparse import SparseMatrix


def find_weighted_neighbors(points: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the indices and edge weights of each point itself and its `count` nearest others.

    Weights decay for edges much longer than a point's fifth shortest, as those that leave a small cluster are.
    """
    distances, indices = find_nearest(points, points, count + 1)
    local_scales = distances[:, :6][:, -1:]
    relative_distances = distances / torch.maximum(local_scales, local_scales.median() + 1e-9)
    return indices, (2 - relative_distances).clamp_(-30, 0).exp_()


def build_graph(indices: Tensor, weights: Tensor) -> SparseMatrix:
    """Return the symmetric adjacency matrix, in which a mutual edge counts twice."""
    return SparseMatrix.from_neighbors(indices, weights).symmetrize()


def diffuse(graph: SparseMatrix, values: Tensor, step_count: int) -> Tensor:
    """Return the expectation of `values` after `step_count` random-walk steps from each node."""
    transitions = graph.scale(graph.sum_rows().reciprocal())
    for _ in range(step_count):
        values = transitions @ values
    return values


def sum_by_label(values: Tensor, labels: Tensor, label_count: int) -> Tensor:
    """Return the sum of the rows of `values` for each label. Unlike `index_add_`, it is deterministic on GPUs."""
    rows = torch.arange(len(labels), device=labels.device)
    return SparseMatrix.from_entries(labels, rows, values.new_ones(len(labels)), (label_count, len(labels))) @ values


def average_by_label(values: Tensor, labels: Tensor, label_count: int) -> tuple[Tensor, Tensor]:
    """Return the mean row and the row count of each label. A label without rows gets zeros."""
    sums = sum_by_label(torch.column_stack([values, values.new_ones(len(values))]), labels, label_count)
    return sums[:, :-1] / sums[:, -1:].clamp_min(1), sums[:, -1]


def count_pairs(first: Tensor, second: Tensor, shape: tuple[int, int]) -> Tensor:
    """Return the contingency table of two label vectors."""
    codes = (first * shape[1] + second).flatten()
    counts = torch.zeros(shape[0] * shape[1], dtype=torch.float32, device=codes.device)
    return counts.index_add_(0, codes, counts.new_ones(len(codes))).view(shape)
