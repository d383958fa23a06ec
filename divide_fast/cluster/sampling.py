"""Row samples of an embedding that keep its rare clusters."""

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import Array, sample_row_indices
from divide_fast.linalg.dense import draw_normal
from divide_fast.linalg.neighbors import find_nearest
from divide_fast.tensors import to_array, to_tensor

POOL_SIZE = 1 << 17
REFERENCE_COUNT = 256


def sample_with_rare_rows(embedding: Array, size: int, seed: int, device: torch.device) -> Array:
    """Return a uniform sample of `size` rows, plus up to 3% more from compact groups that are far from the rest."""
    rows = sample_row_indices(len(embedding), seed, size)
    if len(rows) == len(embedding):
        return rows
    pool_rows = sample_row_indices(len(embedding), seed + 1, POOL_SIZE)
    pool = to_tensor(embedding[pool_rows], device)
    references = pool[to_tensor(sample_row_indices(len(pool), seed + 2, REFERENCE_COUNT), device)]
    outer_distances, candidates = find_nearest(pool, references, 3)[0][:, -1].topk(min(len(pool), 4096) // 4)
    inner_distances = find_nearest(pool[candidates], pool[candidates], 6)[0][:, -1]
    rare_rows = pool_rows[to_array(candidates[inner_distances < 0.4 * outer_distances])]
    return np.union1d(rows, rare_rows[sample_row_indices(len(rare_rows), seed, size // 32)])


def find_distinct_rows(points: Tensor) -> tuple[Array, bool]:
    """Return the first row of each distinct point, and whether the points are discrete.

    Duplicates would be each other's only neighbors. Where a few values make up most points, as combinations of
    categories do, their frequencies matter more than their neighbors.
    """
    keys = to_array(points.round(decimals=5).double() @ draw_normal((points.shape[1],), 0, points.device).double())
    _, rows, counts = np.unique(keys.round(10), return_index=True, return_counts=True)
    mean_count = len(points) / len(rows)
    has_uneven_counts = mean_count > 2 and counts.std() > mean_count
    return np.sort(rows), bool(mean_count > 10 or has_uneven_counts)
