"""Assignment of embeddings to clusters, from aggregates of the training samples."""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from divide_fast.cluster.knn_graph import average_by_label, sum_by_label
from divide_fast.data import Array, make_row_chunks
from divide_fast.linalg.dense import draw_normal
from divide_fast.linalg.neighbors import find_nearest
from divide_fast.ops.knn import compute_neighbor_votes
from divide_fast.progress import track_progress
from divide_fast.tensors import CPU, find_row_maxima, normalize_rows, to_array, to_tensor

MIN_GROUP_SIZE = 3
MAX_ANCHOR_COUNT = 1024
VOTE_COUNT = 8
VOTE_EXPONENT = 12.0


@dataclass
class ClusterAssigner:
    """A sample's probabilities are a weighted mean of the `memberships` of its `neighbor_count` nearest `anchors`.

    The weights are Gaussian if there is a `bandwidth`, and otherwise the squared distance to the power -`exponent`.
    Each of `splits` in turn then divides one cluster among itself and new clusters, which get the next labels.
    """

    anchors: Array
    memberships: Array
    neighbor_count: int
    bandwidth: float | None = None
    exponent: float = 2.0
    splits: list[tuple[int, "ClusterAssigner"]] = field(default_factory=list)

    @property
    def cluster_count(self) -> int:
        return self.memberships.shape[1] + sum(assigner.cluster_count - 1 for _, assigner in self.splits)

    def compute_probabilities(self, points: Tensor) -> Tensor:
        anchors, memberships = to_tensor(self.anchors, points.device), to_tensor(self.memberships, points.device)
        probabilities = compute_neighbor_votes(
            points, anchors, memberships, self.neighbor_count, self.bandwidth, self.exponent
        )
        for cluster, assigner in self.splits:
            # The likeliest part inherits the cluster's whole probability, so no sample changes to another cluster.
            parts = assigner.compute_probabilities(points)
            parts = parts / parts.amax(1, keepdim=True) * probabilities[:, cluster, None]
            probabilities[:, cluster] = parts[:, 0]
            probabilities = torch.hstack([probabilities, parts[:, 1:]])
            probabilities /= probabilities.sum(1, keepdim=True)
        return probabilities

    def predict_proba(self, embedding: Array) -> Array:
        """Return float64 probabilities of shape (n_samples, cluster_count)."""
        probabilities = np.empty((len(embedding), self.cluster_count))
        for rows in make_row_chunks(len(embedding), self.cluster_count):
            probabilities[rows] = self.compute_probabilities(to_tensor(embedding[rows], CPU)).numpy()
        return probabilities

    def predict(self, embedding: Array, device: torch.device = CPU) -> tuple[Array, Array]:
        """Return each sample's cluster, and that cluster's probability."""
        labels, top_probabilities = np.empty(len(embedding), np.int64), np.empty(len(embedding))
        for rows in track_progress(make_row_chunks(len(embedding), self.cluster_count), "assigning", unit="chunk"):
            probabilities = self.compute_probabilities(to_tensor(embedding[rows], device))
            top_probabilities[rows], labels[rows] = find_row_maxima(probabilities)
        return labels, top_probabilities


def fit_voting_assigner(points: Tensor, labels: Tensor, k: int, seed: int) -> ClusterAssigner:
    """Return an assigner that reproduces clusters of any shape, from the means of small groups within each."""
    sizes = average_by_label(points[:, :0], labels, k)[1]
    min_sizes = (sizes / 4).floor().clamp(MIN_GROUP_SIZE, max(MIN_GROUP_SIZE, len(points) // MAX_ANCHOR_COUNT))
    groups, group_labels = _bisect_clusters(points, labels, min_sizes, seed)
    anchors = _compute_anchors(points, groups, len(group_labels))
    memberships = np.eye(k, dtype=np.float32)[to_array(group_labels)]
    return ClusterAssigner(to_array(anchors), memberships, VOTE_COUNT, exponent=VOTE_EXPONENT)


def fit_centroid_assigner(points: Tensor, labels: Tensor, k: int) -> ClusterAssigner:
    """Return an assigner to the nearest cluster mean."""
    anchors = _compute_anchors(points, labels, k)
    bandwidth = float((points - anchors[labels]).square().sum(1).mean()) / 2 + 1e-9
    return ClusterAssigner(to_array(anchors), np.eye(k, dtype=np.float32), min(k, 32), bandwidth)


def _bisect_clusters(points: Tensor, labels: Tensor, min_sizes: Tensor, seed: int) -> tuple[Tensor, Tensor]:
    """Halve every cluster along its main axis, repeatedly, down to its entry of `min_sizes`.

    Return each point's group, and each group's cluster.
    """
    n, groups = len(points), labels
    positions = torch.arange(n, device=points.device)
    for level in range(min(n // MIN_GROUP_SIZE, 2 * MAX_ANCHOR_COUNT).bit_length()):
        group_count = min(n, len(min_sizes) << level)
        means, sizes = average_by_label(points, groups, group_count)
        centered = points - means[groups]
        projections = centered @ draw_normal((points.shape[1],), seed + level, points.device)
        for _ in range(2):
            axes = normalize_rows(sum_by_label(centered * projections[:, None], groups, group_count))
            projections = (centered * axes[groups]).sum(1)
        order = projections.argsort(stable=True)
        order = order[groups[order].argsort(stable=True)]
        ranks = positions - (sizes.cumsum(0) - sizes)[groups[order]]
        own_sizes = sizes[groups[order]]
        is_upper_half = (ranks >= own_sizes / 2) & (own_sizes >= 2 * min_sizes[labels[order]])
        codes = 2 * groups[order] + is_upper_half
        groups = torch.empty_like(groups).index_copy_(0, order, (codes.diff(prepend=codes[:1]) > 0).cumsum(0))
    return groups, labels.new_zeros(int(groups.max()) + 1).index_copy_(0, groups, labels)


def _compute_anchors(points: Tensor, groups: Tensor, group_count: int) -> Tensor:
    """Return the group means. One of fewer than MIN_GROUP_SIZE points is blended with the points around it."""
    means, sizes = average_by_label(points, groups, group_count)
    surroundings = points[find_nearest(means, points, 2 * MIN_GROUP_SIZE)[1]].mean(1)
    return means.where(sizes[:, None] >= MIN_GROUP_SIZE, means.lerp(surroundings, 0.25))
