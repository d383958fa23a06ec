"""Scores for each number of clusters."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.spatial.distance import pdist
from torch import Tensor

from divide_fast.cluster.compactness import compute_boundary_density
from divide_fast.cluster.hierarchy import build_tree, cut_tree
from divide_fast.cluster.knn_graph import build_graph, diffuse, find_weighted_neighbors, sum_by_label
from divide_fast.cluster.sampling import find_distinct_rows
from divide_fast.cluster.silhouette import compute_silhouette
from divide_fast.data import Array
from divide_fast.linalg.eigensolver import compute_top_eigenpairs
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.tensors import to_array, to_tensor

MAX_CLUSTER_COUNT = 128
SAMPLE_COUNT = 2560
MAX_HEIGHT_RATIO = 4.5
MIN_SLICE_DENSITY = 0.8
MAX_COMPONENT_COUNT = 10
MIN_EIGENVALUE_RATIO = 5.5


@dataclass(frozen=True)
class TreeCut:
    """The statistics of one cut of the tree.

    `cohesions` are the fractions of each cluster's edge weight that stay inside it. `height_ratio` compares the last
    merge that the cut undoes with the next one. `radius` is the root-mean-square distance to the own center.
    """

    k: int
    silhouette: float
    smoothed_silhouette: float
    cohesions: Array
    height_ratio: float
    min_center_distance: float
    radius: float
    has_mixed_patterns: bool
    labels: Array

    @property
    def score(self) -> float:
        """Cohesion and the height ratio favor natural cuts. `prior` offsets the silhouettes' bias to k = 2."""
        silhouette = max(self.silhouette, 0.01) * max(self.smoothed_silhouette, 0.01)
        prior = (1 - 1 / self.k) ** 2.7 / self.k**0.3
        return float(silhouette * self.cohesions.mean() * min(self.height_ratio, MAX_HEIGHT_RATIO) * prior)


def score_cluster_counts(points: Tensor, complete_mask: Array) -> dict[int, float]:
    """Score each cut of one Ward tree of the points, smoothed along their neighbor graph."""
    distinct_rows, is_discrete = find_distinct_rows(points)
    if not is_discrete:
        points, complete_mask = points[to_tensor(distinct_rows, points.device)], complete_mask[distinct_rows]
    max_k = min(max(2, min(MAX_CLUSTER_COUNT, len(points) // 4)), len(distinct_rows))
    if max_k < 2:
        return {2: 0.0}
    points = points - points.mean(0)
    graph = build_graph(*find_weighted_neighbors(points, int(np.clip(len(points) / 10, 2, 10))))
    cuts = describe_cuts(points, graph, complete_mask, max_k)
    scores = {cut.k: cut.score for cut in cuts}
    if k := _count_separated_clusters(cuts) or _count_graph_components(points, graph, cuts):
        scores[k] = 2 * max(map(abs, scores.values()))
    return scores


def _count_separated_clusters(cuts: list[TreeCut]) -> int | None:
    """Return the number of clusters, if the best silhouette is that of clusters which no edges join.

    Means over samples overlook a small cluster, so finer cuts count too while they separate distant clusters, unless
    they only separate the samples that lack a view from the rest of their cluster. So does the cut with the top
    score, if its clusters are separate too, though closer, and about as compact after smoothing.
    """
    best = max(cuts, key=lambda cut: cut.silhouette)
    if best.cohesions.min() < 0.995:
        return None
    counts = [best.k]
    for cut in cuts:
        is_distant = cut.min_center_distance > 0.6 * best.min_center_distance
        if is_distant and cut.has_mixed_patterns and cut.cohesions.min() > 0.9:
            counts.append(cut.k)
    top = max(cuts, key=lambda cut: cut.score)
    is_separate = top.cohesions.min() > 0.85 and top.min_center_distance > 0.8 * top.radius
    if is_separate and top.smoothed_silhouette > 0.92 * best.smoothed_silhouette:
        counts.append(top.k)
    return max(counts)


def _count_graph_components(points: Tensor, graph: SparseMatrix, cuts: list[TreeCut]) -> int | None:
    """Return the number of large, nearly disconnected parts of `graph`, if the top-scoring cut only slices them.

    Clusters such as rings are not compact, so the best cut divides them where the density does not drop.
    """
    top = max(cuts, key=lambda cut: cut.score)
    if top.k < 4 or compute_boundary_density(points, to_tensor(top.labels, points.device), top.k) < MIN_SLICE_DENSITY:
        return None
    values, vectors = compute_top_eigenpairs(graph, min(top.k, MAX_COMPONENT_COUNT + 1), 0)
    laplacian_values = 1 - to_array(values)
    ratios = laplacian_values[2:] / (laplacian_values[1:-1].clip(0) + 1e-5)
    k, degrees = int(ratios.argmax()) + 2, graph.sum_rows()
    # A node's squared norm in the first k eigenvectors is its fraction of its own part's total degree.
    part_fractions = degrees / degrees.sum() / vectors[:, :k].square().sum(1)
    return k if ratios.max() > MIN_EIGENVALUE_RATIO and part_fractions.min() > 1 / (3 * k) else None


def describe_cuts(points: Tensor, graph: SparseMatrix, complete_mask: Array, max_k: int) -> list[TreeCut]:
    """Return the cuts into 2 to `max_k` clusters of the centered `points`."""
    device, n = points.device, len(points)
    smoothed = diffuse(graph, points, 8 if n > 20 else 0)
    tree = build_tree(smoothed, "ward")

    # Every cut merges clusters of the finest one, so points and edges are summed over those once.
    finest = cut_tree(tree, max_k)
    representatives = np.unique(finest, return_index=True)[1]
    finest_labels = to_tensor(finest, device)
    point_sums = to_array(sum_by_label(points, finest_labels, max_k))
    one_hot = torch.nn.functional.one_hot(finest_labels, max_k).float()
    edge_sums = to_array(one_hot.T @ (graph @ one_hot)).astype(np.float64)
    counts = range(2, max_k + 1)
    all_labels = np.stack([cut_tree(tree, k) for k in counts])
    silhouettes = torch.stack(
        [
            compute_silhouette(x, labels, k)
            for k, labels in zip(counts, to_tensor(all_labels, device), strict=True)
            for x in (points, smoothed)
        ]
    )
    cuts, total_variance = [], float(points.square().sum()) / n
    for k, labels, (silhouette, smoothed_silhouette) in zip(
        counts, all_labels, silhouettes.view(-1, 2).tolist(), strict=True
    ):
        merges = np.eye(k)[labels[representatives]]
        between, sizes = merges.T @ edge_sums @ merges, np.bincount(labels)
        centers = merges.T @ point_sums / sizes[:, None]
        between_variance = sizes @ np.square(centers).sum(1) / n
        cuts.append(
            TreeCut(
                k,
                silhouette,
                smoothed_silhouette,
                between.diagonal() / between.sum(1),
                float(tree[1 - k, 2] / max(tree[max(-k, 1 - n), 2], 1e-12)),
                pdist(centers).min(),
                max(0.0, total_variance - between_variance) ** 0.5,
                bool((np.bincount(labels, complete_mask) >= sizes * complete_mask.mean() / 3).all()),
                labels,
            )
        )
    return cuts
