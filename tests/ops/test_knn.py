"""The top-k search against a full sort of all inner products."""

import numpy as np
import pytest
import torch

from divide_fast.ops import knn

SHAPES = [(1, 1, 1, 1), (1, 1700, 21, 8), (3, 5, 2, 9), (65, 97, 17, 6), (200, 2100, 129, 101), (130, 33, 300, 33)]


def check_search(query_count, key_count, feature_count, k):
    rng = np.random.default_rng(query_count)
    queries, keys = (
        torch.from_numpy(np.asfortranarray(rng.integers(-9, 10, (row_count, feature_count)), np.float32))
        for row_count in (query_count, key_count)
    )
    products = (queries @ keys.T).numpy()
    scores, indices = (tensor.numpy() for tensor in knn.compute_top_k_inner_products(queries, keys, k))
    np.testing.assert_array_equal(scores, -np.sort(-products)[:, :k])
    np.testing.assert_array_equal(scores, np.take_along_axis(products, indices, 1))
    assert all(len(set(row)) == len(row) for row in indices)
    return indices, products


@pytest.mark.parametrize("shape", SHAPES)
def test_kernel_matches_a_stable_sort(isa, shape):
    indices, products = check_search(*shape)
    np.testing.assert_array_equal(indices, np.argsort(-products, kind="stable")[:, : shape[3]])


@pytest.mark.parametrize("shape", SHAPES)
def test_chunked_fallback_matches_a_sort(monkeypatch, shape):
    monkeypatch.setattr(knn, "extension", None)
    monkeypatch.setattr(knn, "MAX_CHUNK_ELEMENTS", 4096)
    check_search(*shape)


def test_padding_lanes_are_never_selected(isa):
    scores, indices = knn.compute_top_k_inner_products(torch.ones(1, 1), -torch.arange(1.0, 4)[:, None], 2)
    assert (scores.tolist(), indices.tolist()) == ([[-1, -2]], [[0, 1]])


def test_mismatched_feature_counts_are_rejected():
    with pytest.raises(ValueError, match="same feature count"):
        knn.compute_top_k_inner_products(torch.ones(2, 3), torch.ones(2, 4), 1)
