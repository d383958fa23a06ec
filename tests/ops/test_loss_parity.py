"""The back ends in every strategy against float64, and the reference against a plain loop."""

import math
import random

import pytest
import torch

from divide_fast import random_walk_loss, transition_matrix
from divide_fast.ops.protocol import STRATEGIES, force_strategy
from tests.helpers.loss_cases import (
    CASES,
    HARD_CASES,
    Case,
    assert_parity,
    make_clustered_rows,
)

# Several tiles in every direction, and enough work for several threads.
LARGE_CASES = {
    "large": Case(n=419, d=35, sets=2, negatives=210, masked=0.1),
    "large and cold": Case(n=290, d=33, negatives=140, settings={"temperature": 0.01}),
    "very long walk": Case(n=19, d=5, settings={"steps": 250, "sigma": 0.2}),
}
ALL_CASES = CASES | HARD_CASES | LARGE_CASES


@pytest.fixture(params=["torch", "auto"])
def backend(request):
    return request.param


@pytest.mark.parametrize("name", ALL_CASES)
def test_matches_float64(backend, name):
    for strategy in STRATEGIES:
        assert_parity(ALL_CASES[name], backend, strategy)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["everything", "strided", "long walk", "cold", "small sigma", "large"])
def test_half_precision(backend, name, dtype):
    for strategy in STRATEGIES:
        assert_parity(ALL_CASES[name], backend, strategy, dtype, tolerance=1e-2)


def test_endless_walk(backend):
    assert_parity(Case(settings={"steps": 10**6, "sigma": 0.5}), backend)


@pytest.mark.parametrize("name", CASES)
def test_reference_in_fp32(name):
    assert_parity(CASES[name], "reference")


def test_float64_keeps_its_precision(backend):
    assert_parity(CASES["everything"], backend, dtype=torch.float64, tolerance=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_random_cases(backend, seed):
    generator = random.Random(seed)
    settings = {
        "temperature": 10 ** generator.uniform(-1.7, 0.5),
        "sigma": 10 ** generator.uniform(-2.5, 1),
        "steps": generator.randrange(12),
        "alpha": generator.random(),
    }
    case = Case(
        n=generator.randrange(3, 90),
        d=generator.randrange(2, 70),
        sets=generator.choice([None, 1, 3]),
        graph_width=generator.choice([None, 3, 40]),
        negatives=generator.choice([0, 1, 50]),
        masked=generator.choice([0, 0.3]),
        seed=seed,
        settings=settings,
    )
    assert_parity(case, backend, generator.choice([None, *STRATEGIES]))


def test_row_order_and_masked_rows_do_not_matter(backend):
    tensors = Case(n=50, masked=0.3).tensors()
    kept = tensors["mask"].nonzero()[:, 0].flip(0)
    losses = random_walk_loss(**tensors, reduction="none", backend=backend)
    alone = random_walk_loss(tensors["query"][kept], tensors["key"][kept], reduction="none", backend=backend)
    torch.testing.assert_close(losses[kept], alone)
    assert not losses[~tensors["mask"]].any()


@pytest.mark.parametrize("settings", [{"steps": 0}, {"alpha": 1}])
def test_without_a_walk_it_is_infonce(backend, settings):
    query, key = (torch.nn.functional.normalize(x) for x in Case().tensors().values())
    expected = torch.nn.functional.cross_entropy(query @ key.T / 0.5, torch.arange(len(key)))
    torch.testing.assert_close(random_walk_loss(query, key, backend=backend, **settings), expected)


@pytest.mark.parametrize("bad_value", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["query", "key", "graph", "negatives"])
@pytest.mark.parametrize("n", [1, 16, 37])
def test_a_bad_number_gives_nan(backend, name, bad_value, n):
    for dtype in (torch.float32, torch.bfloat16):
        tensors = Case(n=n, graph_width=4, negatives=3).tensors(dtype)
        tensors[name][-1, 2] = bad_value
        for strategy, temperature in zip(STRATEGIES, (0.5, 0.01, 0.5), strict=True):
            with force_strategy(strategy):
                assert random_walk_loss(**tensors, temperature=temperature, backend=backend).isnan()


@pytest.mark.parametrize(
    ("n", "sigma", "steps"),
    [
        (1, 0.1, 5),
        (37, 0.1, 0),
        (37, 0.1, 1),
        (150, 0.1, 5),
        (64, 0.005, 2),
        (33, 0.3, 1023),
        (20, 1.0, 10**9),
    ],
)
def test_transition_matrix(backend, n, sigma, steps):
    z = make_clustered_rows(n, 11, torch.Generator().manual_seed(0)).requires_grad_()
    actual = transition_matrix(z, sigma=sigma, steps=steps, backend=backend)
    expected = transition_matrix(z.double(), sigma=sigma, steps=steps, backend="reference")
    assert actual.dtype == torch.float32 and not actual.requires_grad
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-12)


def test_reference_against_a_plain_loop():
    tensors = Case(n=6, d=3, graph_width=2, negatives=2).tensors(torch.float64)
    query, key, graph, negatives = ([[v / math.hypot(*r) for v in r] for r in x.tolist()] for x in tensors.values())
    affinity = [[math.exp(-(math.dist(a, b) ** 2) / 0.4) for b in graph] for a in graph]
    expected = []
    for i, row in enumerate(query):
        distribution = [float(i == j) for j in range(6)]
        for _ in range(3):
            distribution = [
                sum(distribution[a] * affinity[a][b] / sum(affinity[a]) for a in range(6)) for b in range(6)
            ]
        weights = [math.exp(math.sumprod(row, other) / 0.2) for other in key + negatives]
        expected.append(
            -sum((0.3 * (i == j) + 0.7 * distribution[j]) * math.log(weights[j] / sum(weights)) for j in range(6))
        )
    settings = {"temperature": 0.2, "sigma": 0.4, "steps": 3, "alpha": 0.3, "reduction": "none"}
    assert random_walk_loss(**tensors, **settings, backend="reference").tolist() == pytest.approx(expected)


@pytest.mark.parametrize("name", ["reference", "torch"])
def test_gradcheck(name):
    tensors = Case(n=4, d=3, sets=2, graph_width=2, negatives=2).tensors(torch.float64)
    fixed = {"graph": tensors.pop("graph"), "mask": torch.tensor([True, True, False, True])}

    def loss(query, key, negatives, temperature):
        return random_walk_loss(
            query, key, negatives=negatives, temperature=temperature, reduction="none", backend=name, **fixed
        )

    leaves = [x.requires_grad_() for x in (*tensors.values(), torch.tensor(0.4, dtype=torch.float64))]
    assert torch.autograd.gradcheck(loss, leaves)
