"""The row-wise kernels and their PyTorch fallbacks against float64 formulas."""

import numpy as np
import pytest
import torch
from torch.nn.functional import cosine_similarity

from divide_fast.ops import knn, row_errors, rows


@pytest.fixture(params=["kernel", "fallback"])
def backend(request, monkeypatch):
    for module in (knn, row_errors, rows) if request.param == "fallback" else ():
        monkeypatch.setattr(module, "extension", None)


def make_matrices(row_count, *feature_counts):
    generator = torch.Generator().manual_seed(row_count)
    return [torch.randn(row_count, feature_count, generator=generator) for feature_count in feature_counts]


@pytest.mark.parametrize("row_count", [0, 1, 1500])
def test_concatenate_scaled(isa, backend, row_count):
    blocks, scales = make_matrices(row_count, 37, 0, 1, 16), [0.5, 2.0, -3.0, 0.1]
    expected = torch.hstack([x * scale for x, scale in zip(blocks, scales, strict=True)])
    torch.testing.assert_close(rows.concatenate_scaled(blocks, scales), expected)
    torch.testing.assert_close(rows.concatenate_scaled([blocks[0][:, ::2]], [2.0]), 2 * blocks[0][:, ::2])
    torch.testing.assert_close([rows.multiply_by_scalar(x[None], 0.3) for x in blocks], [0.3 * x[None] for x in blocks])


def test_blocks_with_unequal_row_counts_are_rejected():
    with pytest.raises(RuntimeError, match="must match"):
        rows.concatenate_scaled([torch.ones(3, 2), torch.ones(2, 2)], [1.0, 1.0])


@pytest.mark.parametrize("apply_sqrt", [False, True])
@pytest.mark.parametrize(("dtype", "unit"), [(np.float32, 1), (np.float32, 1e-40), (np.float64, 1e200)])
def test_scale_columns(isa, apply_sqrt, dtype, unit):
    rng = np.random.default_rng(0)
    x = np.asfortranarray(unit * rng.gamma(2, size=(4000, 19)), dtype)
    x[::7, 3], x[5] = np.nan, 0
    low, high, center, scale = unit * rng.random(19), unit * (3 + rng.random(19)), *rng.random((2, 19))
    scaled_unit = unit**0.5 if apply_sqrt else unit
    center, scale = center * scaled_unit, scale * np.logspace(0, 8, 19) / scaled_unit
    clipped = x.astype(np.float64).clip(low, high)
    expected = (((np.sqrt(clipped) if apply_sqrt else clipped) - center) * scale).clip(-1e6, 1e6)
    assert rows.can_scale_columns(x, torch.device("cpu"))
    np.testing.assert_allclose(rows.scale_columns(x, low, high, apply_sqrt, center, scale), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="one per column"):
        rows.scale_columns(x, low[1:], high, apply_sqrt, center, scale)


@pytest.mark.parametrize("dtype", [np.float16, np.int32, np.dtype(np.float64).newbyteorder()])
def test_other_types_do_not_reach_the_scaling_kernel(dtype):
    assert not rows.can_scale_columns(np.ones((2, 2), dtype), torch.device("cpu"))


@pytest.mark.parametrize("bandwidth", [None, 0.7])
@pytest.mark.parametrize(("row_count", "k"), [(1, 8), (700, 8), (5, 99)])
def test_neighbor_votes(isa, backend, bandwidth, row_count, k):
    [queries], (keys, memberships) = make_matrices(row_count, 4), make_matrices(40, 4, 11)
    memberships = memberships.softmax(1)
    distances, indices = torch.cdist(queries.double(), keys.double()).square().topk(min(k, 40), largest=False)
    weights = (distances + 1e-3 * distances[:, -1:] + 1e-6) ** -3 if bandwidth is None else (-distances / 0.7).exp()
    expected = (weights[..., None] * memberships[indices]).sum(1) / weights.sum(1, keepdim=True)
    actual = knn.compute_neighbor_votes(queries, keys, memberships, k, bandwidth, exponent=3.0)
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("compute_errors", "formula", "feature_counts"),
    [
        (row_errors.compute_mean_squared_errors, lambda x, y: (x - y).square().mean(1), (1, 21, 70)),
        (row_errors.compute_cosine_errors, lambda x, y: 2 - 2 * cosine_similarity(x, y), (70, 70)),
    ],
)
def test_row_errors_and_their_gradients(isa, backend, compute_errors, formula, feature_counts):
    matrices = make_matrices(1000, *feature_counts, *feature_counts, len(feature_counts))
    outputs, targets, weights = matrices[: len(feature_counts)], matrices[len(feature_counts) : -1], matrices[-1].T
    outputs[0][0], targets[0][:2], weights[0, 0] = 0, 0, 0  # a masked row, and a row whose target is missing
    outputs = [x.requires_grad_() for x in outputs]
    actual = compute_errors(outputs, targets)
    expected = torch.stack([formula(x.double(), y.double()) for x, y in zip(outputs, targets, strict=True)]).float()
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*(torch.autograd.grad(errors, outputs, weights) for errors in (actual, expected)))
