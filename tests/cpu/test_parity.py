"""The public loss on the C++ back end against float64, in every instruction set, strategy and thread count."""

import pytest
import torch

from divide_fast import random_walk_loss, transition_matrix
from divide_fast.ops.protocol import STRATEGIES, force_strategy
from tests.helpers.loss_cases import CASES, HARD_CASES, Case, assert_parity, evaluate, relative_error

CPU_STRATEGIES = (*STRATEGIES, "partial_cache", "sparse")
# Several tiles in every direction, and enough work for several threads.
LARGE_CASE = Case(n=419, d=35, sets=2, negatives=210, masked=0.1)
ALL_CASES = (
    CASES
    | HARD_CASES
    | {
        "large": LARGE_CASE,
        "large and cold": Case(n=290, d=33, negatives=140, settings={"temperature": 0.01}),
        "large and converged": Case(n=250, d=64, cluster_std=3, noise=0.3, settings={"temperature": 0.03}),
    }
)


@pytest.mark.parametrize("name", ALL_CASES)
def test_matches_float64(isa, name):
    for strategy in CPU_STRATEGIES:
        assert_parity(ALL_CASES[name], "cpu", strategy)


@pytest.mark.parametrize("name", ["everything", "long walk", "cold", "small sigma", "large"])
def test_bfloat16(isa, name):
    for strategy in CPU_STRATEGIES:
        assert_parity(ALL_CASES[name], "cpu", strategy, torch.bfloat16, tolerance=1e-2)


@pytest.mark.parametrize("strategy", CPU_STRATEGIES)
@pytest.mark.parametrize("thread_count", [2, 3])
def test_threads_are_correct_and_deterministic(set_thread_count, thread_count, strategy):
    tensors = LARGE_CASE.tensors()
    expected = evaluate(tensors, {}, "torch")
    set_thread_count(thread_count)
    with force_strategy(strategy):
        first, second = evaluate(tensors, {}, "cpu"), evaluate(tensors, {}, "cpu")
    for name, value in expected.items():
        assert torch.equal(first[name], second[name]), name
        assert relative_error(first[name], value) < 1e-4, name


@pytest.mark.parametrize("name", ["query", "key", "graph", "negatives"])
@pytest.mark.parametrize("n", [1, 16, 37])
def test_non_finite_input_gives_nan(isa, name, n):
    for dtype, value, temperature in [(torch.float32, torch.nan, 0.01), (torch.bfloat16, torch.inf, 0.5)]:
        tensors = Case(n=n, graph_width=4, negatives=3).tensors(dtype)
        tensors[name][-1, 2] = value
        for strategy in CPU_STRATEGIES:
            with force_strategy(strategy):
                assert random_walk_loss(**tensors, temperature=temperature, backend="cpu").isnan()


@pytest.mark.parametrize(("sigma", "steps"), [(0.1, 1), (0.1, 5), (0.005, 2)])
def test_transition_matrix(isa, sigma, steps):
    z = Case(n=150, d=11).tensors()["key"]
    actual = transition_matrix(z, sigma=sigma, steps=steps, backend="cpu")
    expected = transition_matrix(z.double(), sigma=sigma, steps=steps, backend="reference")
    torch.testing.assert_close(actual.double(), expected, rtol=1e-4, atol=1e-12)
