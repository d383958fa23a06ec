"""The C++ walk and nearest-row search, called directly."""

import pytest
import torch
from torch.nn.functional import normalize

from divide_fast.ops import cpu_backend
from divide_fast.ops.protocol import force_strategy
from tests.helpers.loss_cases import relative_error

MAX_DROPPED_MASS = 1e-5  # kMaxDroppedMass in csrc/loss/walk.h


def make_clusters(n, d, cluster_count, noise=0.3):
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(cluster_count, d, generator=generator)
    return centers[torch.randint(cluster_count, (n,), generator=generator)] + noise * torch.randn(
        n, d, generator=generator
    )


def compute_expected_transition(z, sigma, steps):
    z = normalize(z.double())
    return torch.matrix_power((2 * z @ z.T / sigma).softmax(1), steps)


def compute_displacement(z, x, strategy, steps=5, mask=None, transposed=False):
    with force_strategy(strategy):
        return cpu_backend.make_walk(z, mask, 0.1, steps, x.shape[1])(x, transposed)


@pytest.mark.parametrize("strategy", ["streaming", "cached", "partial_cache", "squaring", "sparse"])
@pytest.mark.parametrize("transposed", [False, True])
def test_displacement(isa, strategy, transposed):
    z, x, mask = make_clusters(260, 12, 8), 1e6 * make_clusters(260, 150, 3), torch.arange(260) % 9 > 0
    z[~mask], x[~mask] = torch.nan, 0
    transition = compute_expected_transition(z[mask], 0.1, 5)
    expected = torch.zeros_like(x, dtype=torch.float64)
    expected[mask] = (transition.T if transposed else transition) @ x[mask].double() - x[mask]
    assert relative_error(compute_displacement(z, x, strategy, mask=mask, transposed=transposed), expected) < 2e-5


@pytest.mark.parametrize("steps", [1, 5, 40])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_sparse_strategy_bounds_the_dropped_mass(isa, steps, is_sorted):
    z = make_clusters(400, 16, 10)
    z = z[z[:, 0].argsort()] if is_sorted else z
    identity = torch.eye(len(z))
    actual = compute_displacement(z, identity, "sparse", steps) + identity
    row_errors = (actual - compute_expected_transition(z, 0.1, steps)).abs().sum(1)
    assert row_errors.max() < MAX_DROPPED_MASS + steps * torch.finfo(torch.float32).eps
    if steps == 1:
        assert (actual == 0).float().mean() > 0.5
        assert torch.equal(actual == 0, actual.T == 0)


def test_sparse_strategy_keeps_the_small_weights_of_isolated_rows():
    z, x = make_clusters(300, 64, 1, noise=100), make_clusters(300, 8, 3)
    expected = compute_expected_transition(z, 0.1, 5) @ x.double() - x
    assert expected.abs().max() < 1e-1
    assert relative_error(compute_displacement(z, x, "sparse"), expected) < 2e-5


@pytest.mark.parametrize(("cluster_count", "expected_strategy"), [(20, "sparse"), (1, "cached")])
def test_strategy_follows_the_density(isa, cluster_count, expected_strategy):
    z = make_clusters(700, 128, cluster_count)
    actual = compute_displacement(z, z, None)
    for strategy in ("sparse", "cached"):
        assert torch.equal(actual, compute_displacement(z, z, strategy)) == (strategy == expected_strategy)


@pytest.mark.parametrize(("start", "stop"), [(0, 421), (0, 1), (37, 300)])
@pytest.mark.parametrize("thread_count", [1, 3])
def test_find_nearest_rows(isa, set_thread_count, start, stop, thread_count):
    set_thread_count(thread_count)
    z, mask = make_clusters(421, 200, 5), torch.arange(421) % 7 != 3
    cosines = (normalize(z.double()) @ normalize(z.double()).T).fill_diagonal_(-2).where(mask, -2)[start:stop]
    z[~mask] = torch.nan
    indices = cpu_backend.find_nearest_rows(z, mask, start, stop)
    errors = cosines.amax(1) - cosines.gather(1, indices[:, None])[:, 0]
    assert errors[mask[start:stop]].max() < 1e-6
