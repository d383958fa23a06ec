"""Partitions of an embedding into a given number of clusters."""

import numpy as np
import torch
from torch import Tensor

from divide_fast.cluster.consensus import combine_partitions
from divide_fast.cluster.hierarchy import agglomerate, merge_by_connectivity
from divide_fast.cluster.knn_graph import average_by_label, build_graph, diffuse, find_weighted_neighbors
from divide_fast.cluster.silhouette import compute_silhouette
from divide_fast.linalg.eigensolver import compute_top_eigenpairs
from divide_fast.linalg.kmeans import run_kmeans
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.tensors import normalize_rows

MAX_SPECTRAL_CLUSTERS = 128
MAX_NEIGHBOR_COUNT = 64
MAX_TEMPERATURE, MIN_TEMPERATURE = 0.1, 0.004
DECISIVE_MARGIN_RANGE = (0.03, 0.06)
DECISIVE_SILHOUETTE_RANGE = (0.3, 0.45)
KMEANS_ROWS = slice(1, 3)
KMEANS_PENALTY = 0.015


def partition_by_consensus(points: Tensor, k: int, seed: int) -> Tensor:
    """Return the consensus of spectral, k-means and agglomerative partitions, weighted by their scores.

    Each method has its own bias on cluster sizes and shapes.
    """
    narrow_count = int(np.clip(min(len(points) / k, len(points) ** 0.5) / 2, 4, 15))
    wide_count = int(np.clip(len(points) / k / 3, narrow_count, MAX_NEIGHBOR_COUNT))
    indices, weights = find_weighted_neighbors(points, max(wide_count, 5))
    partitions = propose_partitions(points, indices, weights, narrow_count, k, seed)
    scores, silhouettes = score_partitions(points, indices[:, 1:6], partitions, k)
    if k <= MAX_SPECTRAL_CLUSTERS:
        scores[KMEANS_ROWS] -= KMEANS_PENALTY  # k-means minimizes the inertia, so the score overrates it
    best_silhouette = silhouettes.index_select(0, scores.argmax()[None])[0]
    return combine_partitions(partitions, compute_partition_weights(scores, best_silhouette), k)


def compute_partition_weights(scores: Tensor, best_silhouette: Tensor) -> Tensor:
    """Return a softmax of `scores`. The temperature falls with the best partition's score margin or silhouette.

    Among overlapping clusters, a small score margin is unreliable, and the average of all partitions is more accurate.
    """
    evidence = (scores.max() - scores.median(), DECISIVE_MARGIN_RANGE), (best_silhouette, DECISIVE_SILHOUETTE_RANGE)
    certainty = torch.stack([(value - low) / (high - low) for value, (low, high) in evidence]).max().clamp(0, 1)
    return (scores / (MAX_TEMPERATURE * (MIN_TEMPERATURE / MAX_TEMPERATURE) ** certainty)).softmax(0)


def score_partitions(points: Tensor, neighbors: Tensor, partitions: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return each partition's score and silhouette. The score corrects for the ways a poor partition can raise that.

    Merging two clusters frees a label and raises the silhouette. The inertia exposes the merge, and the cohesion a
    label that is spent on stray points. The fraction of neighbor pairs that are cut exposes a split through a cluster.
    A partition into sizable clusters that cuts no such pair wins whatever their shapes.
    """
    scores, silhouettes, cohesions = [], [], []
    for labels in partitions:
        is_internal = (labels[neighbors] == labels[:, None]).float().mean(1, keepdim=True)
        means, sizes = average_by_label(torch.hstack([is_internal, points]), labels, k)
        inertia = (points - means[labels, 1:]).square().sum()
        cut_by_chance = 1 - (sizes / len(points)).square().sum()
        relative_cut = (1 - is_internal.mean()) / cut_by_chance.clamp_min(1e-6)
        is_separated = (relative_cut < 1e-3) & (sizes.min() >= len(points) / k / 5)
        silhouettes.append(compute_silhouette(points, labels, k))
        score = silhouettes[-1] - 0.3 * (inertia + 1e-9).log()
        scores.append(score - relative_cut - 0.06 * (relative_cut + 0.005).log() + is_separated)
        cohesions.append(means[:, 0].min())
    cohesion_deficits = torch.stack(cohesions).median() - torch.stack(cohesions) - 0.02
    return torch.stack(scores) - 0.5 * cohesion_deficits.clamp_min(0), torch.stack(silhouettes)


def propose_partitions(
    points: Tensor, indices: Tensor, weights: Tensor, narrow_count: int, k: int, seed: int
) -> Tensor:
    """Return candidate label vectors as rows, from graphs of the first `narrow_count` neighbors and of all.

    The rows KMEANS_ROWS come from k-means on the smoothed points.
    """
    narrow_graph = build_graph(indices[:, : narrow_count + 1], weights[:, : narrow_count + 1])
    smoothed = diffuse(narrow_graph, points - points.mean(0), 2)
    partitions = [agglomerate(smoothed, k, "ward", seed)[None]]
    if k > MAX_SPECTRAL_CLUSTERS:
        centers = average_by_label(smoothed, partitions[0][0], k)[0]
        partitions.append(run_kmeans(smoothed, k, seed, initial_centers=centers, max_iterations=10).labels)
        partitions.append(run_kmeans(smoothed, k, seed, max_iterations=10).labels)
        return torch.cat(partitions)
    partitions.append(run_kmeans(smoothed, k, seed, run_count=2).labels)
    partitions.append(agglomerate(normalize_rows(diffuse(narrow_graph, smoothed, 6)), k, "average", seed)[None])
    # Smoothing erodes a cluster that has fewer points than each has neighbors.
    partitions.append(agglomerate(points, k, "average", seed)[None])
    fine_count = min(2 * k + 4, len(points))
    for fine_labels in run_kmeans(smoothed, fine_count, seed, run_count=2, max_iterations=10).labels:
        partitions.append(merge_by_connectivity(narrow_graph, fine_labels, fine_count, k)[None])
    # The narrow graph follows thin shapes and keeps small clusters; the wide one is not misled by near-duplicates.
    wide_weights = weights * (narrow_count / indices.shape[1] / 2)
    wide_weights[:, : narrow_count + 1] += weights[:, : narrow_count + 1]
    vectors = compute_top_eigenpairs(narrow_graph, k + k // 4 + 2, seed)[1]
    partitions += _cluster_eigenvectors(narrow_graph, vectors[:, :k], seed + 1)
    wide_graph = build_graph(indices, wide_weights)
    vectors = compute_top_eigenpairs(wide_graph, k, seed, vectors, iteration_count=3)[1]
    return torch.cat(partitions + _cluster_eigenvectors(wide_graph, vectors, seed + 2))


def _cluster_eigenvectors(graph: SparseMatrix, vectors: Tensor, seed: int) -> list[Tensor]:
    """Unit rows favor clusters of similar size; random-walk coordinates let a small cluster stand alone."""
    spaces = normalize_rows(vectors), vectors * graph.sum_rows().rsqrt()[:, None]
    return [run_kmeans(space, vectors.shape[1], seed, run_count=2).labels for space in spaces]


def partition_by_kmeans(points: Tensor, k: int, seed: int) -> Tensor:
    """Return k-means labels, started from the consensus of many runs, which varies less than the best run does."""
    runs = run_kmeans(points, k, seed, run_count=int(np.clip(1000 // k, 2, 20)))
    labels = combine_partitions(runs.labels, torch.ones_like(runs.inertia), k)
    return run_kmeans(points, k, seed, initial_centers=average_by_label(points, labels, k)[0]).labels[0]
