"""Maximum inner product and nearest neighbor search: the C++ kernel on CPUs, chunked matrix products elsewhere."""

import torch
import torch.nn.functional as F
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.addresses import get_address
from divide_fast.ops.rows import is_kernel_input

MAX_CHUNK_ELEMENTS = 1 << 24
MAX_DEVICE_CHUNK_ELEMENTS = 1 << 27
MAX_KERNEL_K = 384  # the kernel's selection is quadratic in k


def compute_top_k_inner_products(
    queries: Tensor, keys: Tensor, k: int, key_bias: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return each query's `k` largest inner products with `keys`, in descending order, and the keys' indices.

    `queries` is (n, d) and `keys` is (m, d), on one device. `key_bias`, of shape (m,), is added to every query's
    products. Both results are (n, min(k, m)): float32 scores and int64 indices. The (n, m) matrix of products is
    never allocated.
    """
    return _search(queries, keys, k, key_bias, is_euclidean=False)


def compute_nearest_keys(queries: Tensor, keys: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Return the squared distances and indices of each query's `k` nearest keys, nearest first."""
    return _search(queries, keys, k, None, is_euclidean=True)


def compute_neighbor_votes(
    queries: Tensor, keys: Tensor, memberships: Tensor, k: int, bandwidth: float | None, exponent: float
) -> Tensor:
    """Return a weighted sum of the `memberships` rows of each query's `k` nearest keys, normalized to 1, in float64.

    The weights are Gaussian if there is a `bandwidth`, and otherwise the squared distance to the power -`exponent`.
    """
    distances, indices = compute_nearest_keys(queries, keys, k)
    if not is_kernel_input(memberships) or not queries.is_cpu:
        if bandwidth is None:
            logits = distances.add(distances[:, -1:], alpha=1e-3).add_(1e-6).log_().mul_(-exponent)
        else:
            logits = distances / -bandwidth
        votes = F.embedding_bag(indices, memberships, mode="sum", per_sample_weights=logits.softmax(1)).double()
        return votes.div_(votes.sum(1, keepdim=True))
    (row_count, neighbor_count), cluster_count = indices.shape, memberships.shape[1]
    if not neighbor_count:
        raise ValueError(f"k and the key count must be positive, got k={k} and {len(keys)} keys")
    probabilities = queries.new_empty(row_count, cluster_count, dtype=torch.float64)
    extension.compute_votes(
        row_count=row_count,
        neighbor_count=neighbor_count,
        cluster_count=cluster_count,
        distances=distances.data_ptr(),
        indices=indices.data_ptr(),
        memberships=get_address("memberships", memberships, keys.shape[0] * cluster_count),
        bandwidth=bandwidth or 0.0,
        exponent=exponent,
        probabilities=probabilities.data_ptr(),
        thread_count=torch.get_num_threads(),
    )
    return probabilities


def _search(
    queries: Tensor, keys: Tensor, k: int, key_bias: Tensor | None, is_euclidean: bool
) -> tuple[Tensor, Tensor]:
    if queries.ndim != 2 or keys.ndim != 2 or queries.shape[1] != keys.shape[1] or queries.device != keys.device:
        raise ValueError(
            "queries and keys must be matrices with the same feature count on one device, got "
            f"{tuple(queries.shape)} on {queries.device} and {tuple(keys.shape)} on {keys.device}"
        )
    queries, keys = queries.float().contiguous(), keys.float().contiguous()
    key_bias = None if key_bias is None else key_bias.float().contiguous()
    (query_count, feature_count), key_count = queries.shape, keys.shape[0]
    k = min(k, key_count)
    scores = queries.new_empty(query_count, k)
    indices = queries.new_empty(query_count, k, dtype=torch.int64)
    if extension and queries.is_cpu and feature_count and 0 < k <= MAX_KERNEL_K:
        extension.compute_top_k(
            query_count=query_count,
            key_count=key_count,
            feature_count=feature_count,
            k=k,
            queries=queries.data_ptr(),
            keys=keys.data_ptr(),
            key_bias=get_address("key_bias", key_bias, key_count),
            is_euclidean=is_euclidean,
            scores=scores.data_ptr(),
            indices=indices.data_ptr(),
            thread_count=torch.get_num_threads(),
        )
        return scores, indices
    chunk_size = max(1, (MAX_CHUNK_ELEMENTS if queries.is_cpu else MAX_DEVICE_CHUNK_ELEMENTS) // max(1, key_count))
    with torch.no_grad():
        if is_euclidean:
            key_bias = keys.square().sum(1).mul_(-0.5)
        for start in range(0, query_count, chunk_size):
            rows = slice(start, start + chunk_size)
            torch.topk(F.linear(queries[rows], keys, key_bias), k, out=(scores[rows], indices[rows]))
        if is_euclidean:
            scores.mul_(-2).add_(queries.square().sum(1, keepdim=True)).clamp_min_(0)
    return scores, indices
