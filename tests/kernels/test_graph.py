"""The functions of the Triton back end that work on a graph alone."""

import pytest
import torch

from divide_fast import transition_matrix
from divide_fast.ops import torch_backend, triton_backend
from divide_fast.ops.protocol import STRATEGIES, force_strategy
from divide_fast.ops.tensors import normalize_rows
from tests.helpers.loss_cases import Case, relative_error
from tests.helpers.triton_cases import DEVICE


@pytest.mark.parametrize(
    ("n", "d", "sigma", "steps"),
    [(1, 3, 0.1, 5), (70, 19, 0.1, 1), (70, 19, 0.1, 5), (37, 140, 0.5, 1000), (37, 5, 1e-6, 3)],
)
def test_transition_matrix(n, d, sigma, steps):
    z = Case(n=n, d=d, cluster_std=min(0.25, sigma**0.5), degenerate=n > 9).tensors(device=DEVICE)["key"]
    actual = transition_matrix(z, sigma=sigma, steps=steps, backend="triton")
    expected = transition_matrix(z.double(), sigma=sigma, steps=steps, backend="reference")
    assert actual.is_contiguous()
    assert relative_error(actual, expected) < 1e-3
    torch.testing.assert_close(actual.sum(1), torch.ones(n, device=DEVICE))


@pytest.mark.parametrize(
    ("strategy", "start", "stop", "d"), [("cached", 0, 5, 19), ("streaming", 131, 150, 19), ("cached", 70, 140, 32)]
)
def test_one_ranks_part_of_a_step(strategy, start, stop, d):
    tensors = Case(n=150, d=d, masked=0.2).tensors(device=DEVICE)
    z, mask = tensors["key"], tensors["mask"]
    with force_strategy(strategy):
        multiply = triton_backend.make_affinity_matmul(z, mask, 0.1, start, stop)
    exact = torch_backend.make_affinity_matmul(z.double(), mask, 0.1, start, stop)
    for width, scale in ((1, 1e-12), (19, 1e12)):
        x = scale * tensors["query"][:, :width].nan_to_num()
        for actual, expected in zip(multiply(x), exact(x.double()), strict=True):
            assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_walk_of_any_vectors_in_both_directions(strategy):
    tensors = Case(d=150, graph_width=32, masked=0.2).tensors(device=DEVICE)
    z, mask, x = tensors["graph"], tensors["mask"], 1e-9 * tensors["query"].nan_to_num()
    with force_strategy(strategy):
        walk = triton_backend.make_walk(z, mask, 0.1, 7, 150)
    exact_walk = torch_backend.make_walk(z.double(), mask, 0.1, 7, 150)
    for transposed in (False, True):
        assert relative_error(walk(x, transposed), exact_walk(x.double(), transposed)) < 1e-3


@pytest.mark.parametrize(("d", "cluster_std"), [(19, 0.25), (140, 0.01)])
def test_nearest_rows(d, cluster_std):
    tensors = Case(n=150, d=d, cluster_std=cluster_std, masked=0.2, degenerate=True).tensors(device=DEVICE)
    z, mask, rows = tensors["key"], tensors["mask"], slice(3, 140)
    unit_rows = normalize_rows(z.double(), mask)
    actual, expected = (
        (unit_rows[module.find_nearest_rows(x, mask, rows.start, rows.stop)] - unit_rows[rows])[mask[rows]].norm(dim=1)
        for module, x in ((triton_backend, z), (torch_backend, z.double()))
    )
    torch.testing.assert_close(actual, expected, rtol=0.02, atol=0)
