"""Clustering of the training embedding, shared by `fit` and `recluster`."""

from dataclasses import dataclass, field, replace
from numbers import Integral

import numpy as np
import torch

from divide_fast.cluster.assignment import ClusterAssigner, fit_centroid_assigner, fit_voting_assigner
from divide_fast.cluster.model_selection import SAMPLE_COUNT, score_cluster_counts
from divide_fast.cluster.partition import partition_by_consensus, partition_by_kmeans
from divide_fast.cluster.sampling import find_distinct_rows, sample_with_rare_rows
from divide_fast.data import Array
from divide_fast.progress import show_stage
from divide_fast.tensors import CPU, to_tensor

MAX_GRAPH_ROWS = 8192
GRAPH_ROWS_PER_CLUSTER = 24


@dataclass
class ClusteringResult:
    """`confidence` is the assigner's own probability of each label."""

    assigner: ClusterAssigner
    labels: Array
    confidence: Array
    k_scores: dict[int, float] = field(default_factory=dict)


@dataclass
class Clusterer:
    """What clustering needs besides the embedding. `complete_mask` marks the samples that have every view."""

    complete_mask: Array
    spectral: bool
    seed: int

    def __call__(
        self, embedding: Array, n_clusters: int | str, has_clusters: bool = True, device: torch.device = CPU
    ) -> ClusteringResult:
        """Cluster all samples. Without `has_clusters`, "auto" gives one cluster."""
        k_scores: dict[int, float] = {}
        if isinstance(n_clusters, str):
            with show_stage("choosing the number of clusters"):
                rows = sample_with_rare_rows(embedding, SAMPLE_COUNT, self.seed, device)
                k_scores = score_cluster_counts(to_tensor(embedding[rows], device), self.complete_mask[rows])
            n_clusters = max(k_scores, key=k_scores.__getitem__) if has_clusters else 1
        # A scattered cluster can lose all its samples in the anchors' vote. k-means is then the fallback.
        for spectral in sorted({self.spectral, False}, reverse=True):
            assigner = self._fit_assigner(embedding, int(n_clusters), spectral, device)
            labels, confidence = assigner.predict(embedding, device)
            if (cluster_count := np.count_nonzero(np.bincount(labels))) == n_clusters:
                return ClusteringResult(assigner, labels, confidence, k_scores)
        raise RuntimeError(
            f"the fit collapsed: the embedding separates {cluster_count} clusters, but n_clusters={n_clusters}"
        )

    def split_cluster(
        self, embedding: Array, assigner: ClusterAssigner, labels: Array, cluster: int, n_clusters: int | str
    ) -> ClusteringResult:
        """Split `cluster` into `n_clusters` parts. The first keeps its label, and the others get the next free ones."""
        if not isinstance(cluster, Integral) or not 0 <= cluster < assigner.cluster_count:
            raise ValueError(f"cluster must be an integer from 0 to {assigner.cluster_count - 1}, got {cluster!r}")
        rows = np.flatnonzero(labels == cluster)
        parts = replace(self, complete_mask=self.complete_mask[rows])(embedding[rows], n_clusters)
        assigner = replace(assigner, splits=[*assigner.splits, (int(cluster), parts.assigner)])
        return ClusteringResult(assigner, *assigner.predict(embedding), parts.k_scores)

    @show_stage("clustering")
    def _fit_assigner(self, embedding: Array, k: int, spectral: bool, device: torch.device) -> ClusterAssigner:
        rows = sample_with_rare_rows(embedding, max(MAX_GRAPH_ROWS, GRAPH_ROWS_PER_CLUSTER * k), self.seed, device)
        points = to_tensor(embedding[rows], device)
        if k == 1:
            return fit_centroid_assigner(points, points.new_zeros(len(points), dtype=torch.int64), k)
        distinct_rows, is_discrete = find_distinct_rows(points)
        if len(distinct_rows) < k:
            raise ValueError(f"n_clusters={k} is more than the {len(distinct_rows)} different samples in the embedding")
        if not spectral or is_discrete or len(distinct_rows) < 4 * k:
            return fit_centroid_assigner(points, partition_by_kmeans(points, k, self.seed), k)
        points = points[to_tensor(distinct_rows, device)]
        return fit_voting_assigner(points, partition_by_consensus(points, k, self.seed), k, self.seed)
