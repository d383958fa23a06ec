"""How well each cluster recurs when random subsets of the embedding are clustered again.

Repeating the whole fit would take many times as long as the fit. Ward's method on the graph-smoothed embedding stands
in for it: it needs no initialization, and varies between subsets about as much as whole fits do.
"""

import numpy as np
import scipy.sparse as sp
import torch
from scipy.cluster.hierarchy import fcluster, leaves_list, linkage
from scipy.optimize import linear_sum_assignment
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import squareform

from divide_fast.data import Array
from divide_fast.linalg import compute_squared_norms, scale_rows
from divide_fast.linalg.neighbors import find_nearest

RUN_COUNT = 12
MIN_RUN_COUNT = 3
SUBSET_FRACTION = 0.8
SUBSET_SIZE = 512
MIN_ROWS_PER_CLUSTER = 8
MAX_GROUP_CLUSTERS = 128
SMOOTHING_STEPS = 4


def resample_clusters(embedding: Array, labels: Array, seed: int) -> tuple[Array, Array]:
    """Return each cluster's mean best Jaccard index, and the fraction of its samples that keep it, over the subsets.

    `labels` must use every value from 0 to its maximum.
    """
    sizes = np.bincount(labels)
    stability, retention = np.ones(len(sizes)), np.ones(len(sizes))
    if len(sizes) == 1:
        return stability, retention
    rng = np.random.default_rng(seed)
    members = np.split(np.argsort(labels, kind="stable"), sizes.cumsum()[:-1])
    groups = _group_clusters(embedding, members, rng)
    for group in groups:
        fraction = min(SUBSET_FRACTION, SUBSET_SIZE / sizes[group].sum())
        counts: Array = np.maximum(
            fraction * sizes[group], np.minimum(SUBSET_FRACTION * sizes[group], MIN_ROWS_PER_CLUSTER)
        )
        counts = counts.round().astype(int)
        runs = []
        for _ in range(
            max(MIN_RUN_COUNT, min(RUN_COUNT, round(RUN_COUNT * SUBSET_SIZE / counts.sum())) // len(groups))
        ):
            rows = np.concatenate(
                [rng.choice(members[c], n, replace=False) for c, n in zip(group, counts, strict=True)]
            )
            new_labels = _cluster_subset(embedding[rows], len(group))
            runs.append(compare_partitions(np.repeat(np.arange(len(group)), counts), new_labels))
        stability[group] = np.mean([jaccard for jaccard, _ in runs], 0)
        retention[group] = np.add.reduceat(np.mean([kept for _, kept in runs], 0), counts.cumsum() - counts) / counts
    return stability, retention


def compare_partitions(labels: Array, new_labels: Array) -> tuple[Array, Array]:
    """Return the best Jaccard index per cluster of `labels`, and a mask of the samples that keep their cluster.

    A sample keeps its cluster if its two labels are paired by the one-to-one matching of largest overlap.
    """
    count = max(labels.max(), new_labels.max()) + 1
    overlaps = np.bincount(labels * count + new_labels, minlength=count**2).reshape(count, count)
    jaccard = overlaps / (overlaps.sum(1, keepdims=True) + overlaps.sum(0) - overlaps).clip(1)
    matches = linear_sum_assignment(overlaps, maximize=True)[1]
    return jaccard.max(1)[: labels.max() + 1], matches[labels] == new_labels


def _group_clusters(embedding: Array, members: list[Array], rng: np.random.Generator) -> list[Array]:
    """Split the clusters into groups of nearby ones, which keeps the time linear in their number."""
    if len(members) <= MAX_GROUP_CLUSTERS:
        return [np.arange(len(members))]
    centers = np.array([embedding[rng.choice(rows, 16)].mean(0) for rows in members])
    order = leaves_list(linkage(squareform(np.sqrt(compute_squared_distances(centers)), checks=False), "ward"))
    return np.array_split(order, -(-len(members) // MAX_GROUP_CLUSTERS))


def _cluster_subset(points: Array, cluster_count: int) -> Array:
    row_count = len(points)
    count = min(row_count, 1 + int(np.clip(row_count / cluster_count / 3, 3, 10)))
    tensor = torch.from_numpy(points)
    distances, indices = (result.numpy() for result in find_nearest(tensor, tensor, count))
    # Edges far longer than a point's shortest ones are dropped, or smoothing would pull a small group into a large one.
    is_edge = distances <= 2 * np.maximum(distances[:, :3][:, -1:], np.median(distances[:, -1]))
    graph = sp.csr_array((is_edge.ravel(), indices.ravel(), np.arange(row_count + 1) * count), (row_count,) * 2)
    graph = (graph + graph.T + sp.eye_array(row_count, dtype=bool)).astype(np.float32)
    walk = scale_rows(graph, 1 / graph.sum(1))
    for _ in range(SMOOTHING_STEPS if row_count >= 4 * cluster_count else 0):
        points = walk @ points

    distances = compute_squared_distances(points)
    component_count, components = connected_components(graph)
    if 1 < component_count <= cluster_count:
        # Ward's method prefers round clusters. Disconnected parts of any shape are joined last.
        distances += row_count * distances.max() * (components[:, None] != components)
    tree = linkage(np.sqrt(squareform(distances, checks=False)), "ward")
    return fcluster(tree, cluster_count, "maxclust").astype(np.int64) - 1


def compute_squared_distances(points: Array) -> Array:
    """Return the squared Euclidean distance of each pair of rows."""
    norms = compute_squared_norms(points)
    distances = points @ (-2 * points.T)
    distances += norms
    distances += norms[:, None]
    return np.abs(distances, out=distances)
