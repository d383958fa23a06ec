"""One partition from several."""

import torch
from torch import Tensor

from divide_fast.cluster.knn_graph import count_pairs
from divide_fast.linalg.sparse import SparseMatrix

ITERATION_COUNT = 4


def combine_partitions(partitions: Tensor, weights: Tensor, k: int) -> Tensor:
    """Return the partition that best matches the weighted co-association matrix of `partitions`, which is (m, n).

    This is k-means on the concatenated one-hot labels, started from the partition that agrees most with the others.
    """
    partition_count, n = partitions.shape
    votes = partitions.T + k * torch.arange(partition_count, device=partitions.device)
    vote_matrix = SparseMatrix.from_neighbors(votes, weights.expand(n, -1), partition_count * k)
    vote_weights = weights.repeat_interleave(k)

    def compute_centers(labels: Tensor) -> tuple[Tensor, Tensor]:
        counts = count_pairs(votes, labels[:, None], (partition_count * k, k))
        sizes = counts[:k].sum(0)
        return counts / sizes.clamp_min(1), sizes

    fits = [vote_weights @ centers.square() @ sizes for centers, sizes in map(compute_centers, partitions)]
    initial = labels = partitions.index_select(0, torch.stack(fits).argmax()[None])[0]
    for _ in range(ITERATION_COUNT):
        centers, _ = compute_centers(labels)
        labels = (vote_matrix @ centers).sub_(vote_weights @ centers.square(), alpha=0.5).argmax(1)
    return labels.where((compute_centers(labels)[1] > 0).all(), initial)
