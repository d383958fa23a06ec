"""Agglomerative trees, over the points or over the means of micro-clusters."""

import numpy as np
import torch
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from torch import Tensor

from divide_fast.cluster.knn_graph import average_by_label
from divide_fast.data import Array, sample_row_indices
from divide_fast.linalg.neighbors import find_nearest
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.tensors import to_array, to_tensor

MAX_LEAF_COUNT = 1536
LEAVES_PER_CLUSTER = 4
MIN_CLUSTER_SIZE = 4


def build_tree(points: Tensor, method: str) -> Array:
    """Return SciPy's linkage matrix. The distances come from the device, and the sequential merges run on the host."""
    return linkage(squareform(to_array(torch.cdist(points, points)), checks=False), method)


def cut_tree(tree: Array, k: int) -> Array:
    """Return the labels of exactly `k` clusters, also where merge heights tie."""
    leaf_count = len(tree) + 1
    roots = np.arange(2 * leaf_count - 1)
    roots[tree[: leaf_count - k, :2].astype(np.int64)] = np.arange(leaf_count, 2 * leaf_count - k)[:, None]
    for _ in range(leaf_count.bit_length()):
        roots = roots[roots]
    return np.unique(roots[:leaf_count], return_inverse=True)[1]


def agglomerate(points: Tensor, k: int, method: str, seed: int) -> Tensor:
    """Return the labels of an agglomerative clustering with SciPy's linkage `method`.

    Branches of fewer than MIN_CLUSTER_SIZE points are outliers rather than clusters, and join the nearest cluster.
    """
    leaves, leaf_means = _make_leaves(points, max(MAX_LEAF_COUNT, LEAVES_PER_CLUSTER * k), seed)
    tree = build_tree(leaf_means, method)
    node_sizes = np.bincount(to_array(leaves)).tolist()
    splits_off_cluster = []
    for left, right in tree[:, :2].astype(np.int64).tolist():
        node_sizes.append(node_sizes[left] + node_sizes[right])
        splits_off_cluster.append(min(node_sizes[left], node_sizes[right]) >= MIN_CLUSTER_SIZE)
    depth = np.searchsorted(np.cumsum(splits_off_cluster[::-1]), k - 1) + 2
    branch_count = int(depth) if depth <= len(leaf_means) else min(k, len(leaf_means))
    branches = to_tensor(cut_tree(tree, branch_count), points.device)[leaves]
    means, sizes = average_by_label(points, branches, branch_count)
    largest = sizes.topk(min(k, branch_count)).indices
    return find_nearest(means, means[largest], 1)[1][:, 0][branches]


def merge_by_connectivity(graph: SparseMatrix, labels: Tensor, label_count: int, k: int) -> Tensor:
    """Merge the two clusters with the most edge weight between them, relative to their sizes, until `k` remain."""
    one_hot = torch.nn.functional.one_hot(labels, label_count).float()
    between = to_array(one_hot.T @ (graph @ one_hot)).astype(np.float64)
    merged = np.arange(label_count)
    for _ in range(label_count - k):
        roots = np.sqrt(between.sum(1) + 1e-9)
        first, second = np.triu_indices(len(between), 1)
        best = (between[first, second] / (roots[first] * roots[second])).argmax()
        kept, dropped = first[best], second[best]
        between[kept] += between[dropped]
        between[:, kept] += between[:, dropped]
        between = np.delete(np.delete(between, dropped, 0), dropped, 1)
        merged = np.where(merged == dropped, kept, merged - (merged > dropped))
    return to_tensor(merged, labels.device)[labels]


def _make_leaves(points: Tensor, leaf_count: int, seed: int) -> tuple[Tensor, Tensor]:
    """Return each point's micro-cluster, and the means of at most `leaf_count` of them."""
    if len(points) <= leaf_count:
        return torch.arange(len(points), device=points.device), points
    landmarks = points[to_tensor(sample_row_indices(len(points), seed, leaf_count * 7 // 8), points.device)]
    # The points farthest from the random landmarks include the small clusters that those missed.
    farthest = find_nearest(points, landmarks, 1)[0][:, 0].topk(leaf_count // 8).indices
    nearest = find_nearest(points, torch.cat([landmarks, points[farthest]]), 1)[1][:, 0]
    used_landmarks, leaves = nearest.unique(return_inverse=True)
    return leaves, average_by_label(points, leaves, len(used_landmarks))[0]
