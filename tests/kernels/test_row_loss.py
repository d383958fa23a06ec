"""`forward` and `compute_key_grads` against float64, on a GPU if there is one and otherwise in the interpreter."""

from dataclasses import replace
from itertools import cycle

import pytest
import torch

from divide_fast import random_walk_loss
from divide_fast.ops import torch_backend, triton_backend
from divide_fast.ops.protocol import STRATEGIES, LossInputs, force_strategy
from tests.helpers.loss_cases import CASES, HARD_CASES, Case, assert_parity, evaluate, relative_error
from tests.helpers.triton_cases import DEVICE, assert_errors_below, compute_results, make_hard_embeddings

# The cases take the strategies in turn.
PARITY = list(zip(CASES | HARD_CASES, cycle(STRATEGIES)))


@pytest.mark.parametrize(("name", "strategy"), PARITY)
def test_parity(name, strategy):
    tolerance = 1e-2 if name == "converged" else 1e-3
    assert_parity((CASES | HARD_CASES)[name], "triton", strategy, device=DEVICE, tolerance=tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_inputs(dtype):
    assert_parity(CASES["everything"], "triton", dtype=dtype, device=DEVICE, tolerance=1e-2)


def test_rows_that_are_no_power_of_two_wide():
    assert_parity(Case(n=9, d=400, settings={"steps": 2}), "triton", device=DEVICE, tolerance=1e-3)


@pytest.mark.parametrize(
    ("case", "tolerance"),
    [
        (replace(CASES["everything"], d=40, graph_width=None), 1e-3),
        (Case(n=40, d=140, negatives=7), 1e-3),
        (Case(n=90, d=32, noise=30, settings={"temperature": 0.1}), 1e-2),
    ],
)
def test_precision_of_a_large_batch(single_products, case, tolerance):
    assert_errors_below(tolerance, case.tensors(device=DEVICE), case.settings)


@pytest.mark.parametrize(
    ("d", "strategy", "hardware"),
    [
        (32, "streaming", {}),
        (32, "streaming", {"max_sum_length": 128}),
        (32, "cached", {"sm_count": 64, "max_sum_length": 128}),
        (130, "streaming", {"max_sum_length": 128}),
    ],
)
def test_parity_over_several_tiles(tiny_gpu, single_products, d, strategy, hardware):
    tiny_gpu(**hardware)
    case = Case(n=133, d=d, sets=2, negatives=3, masked=0.1, settings={"steps": 1 if d > 128 else 2})
    assert_parity(case, "triton", strategy, device=DEVICE, tolerance=1e-3)


def test_a_small_batch_of_tight_clusters():
    assert_parity(Case(n=20, d=64, cluster_std=0.05, noise=0.05), "triton", device=DEVICE, tolerance=2e-4)


def test_uneven_row_weights_on_nearly_collapsed_rows(single_products):
    """The transposed walk moves each row by its own length, nearly all of which the normalization then removes."""
    tensors = make_hard_embeddings(60, 64)["nearly collapsed"]
    actual, expected = (
        evaluate(tensors, {}, "triton"),
        evaluate({k: x.double() for k, x in tensors.items()}, {}, "torch"),
    )
    assert relative_error(actual["key"], expected["key"]) < 2e-3


def test_key_gradients_beside_negatives_that_need_none():
    tensors = Case(negatives=70).tensors(device=DEVICE)
    key = tensors["key"].requires_grad_()
    actual, expected = (
        torch.autograd.grad(random_walk_loss(**tensors, backend=backend), key)[0] for backend in ("triton", "torch")
    )
    assert relative_error(actual, expected) < 1e-3


def test_a_whole_tile_of_masked_keys():
    tensors = Case(n=140).tensors(device=DEVICE) | {"mask": torch.arange(140, device=DEVICE) >= 130}
    assert_errors_below(1e-3, tensors, {"steps": 2})


def test_more_steps_do_not_add_up_rounding():
    case = Case(n=30, d=32, cluster_std=0.6, settings={"steps": 10**6})
    assert_parity(case, "triton", device=DEVICE, tolerance=1e-2)


@pytest.mark.parametrize("d", [19, 140])
def test_loss_alone_equals_loss_with_gradients(d):
    tensors = Case(d=d, sets=2).tensors(device=DEVICE)
    alone = random_walk_loss(**tensors, steps=1, reduction="none", backend="triton")
    tensors["query"].requires_grad_()
    torch.testing.assert_close(alone, random_walk_loss(**tensors, steps=1, reduction="none", backend="triton"))


@pytest.mark.parametrize(("strategy", "scale"), [("streaming", 1e20), ("cached", 0.0), ("squaring", 1e-20)])
def test_key_gradients_without_a_cache_and_at_any_weight(strategy, scale):
    tensors = CASES["mask"].tensors(device=DEVICE)
    inputs = LossInputs(tensors["query"][None], tensors["key"], None, tensors["mask"], None, 0.5, 0.1, 2, 0.5)
    weights = torch.linspace(-scale, 2 * scale, 37, device=DEVICE).where(inputs.mask, torch.nan)[None]
    with force_strategy(strategy):
        actual, expected = (
            module.compute_key_grads(inputs, weights, module.forward(inputs, True, False).lse, None)[0]
            for module in (triton_backend, torch_backend)
        )
    assert relative_error(actual, expected) < 1e-3


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("name", ["query", "key", "graph", "negatives"])
def test_a_bad_number_gives_a_nan_loss(name, bad):
    tensors = Case(graph_width=7, negatives=5).tensors(device=DEVICE)
    tensors[name][3, 2] = bad
    assert random_walk_loss(**tensors, steps=1, backend="triton").isnan()


@pytest.mark.parametrize(("name", "value"), [("temperature", -1.0), ("sigma", 0.0), ("alpha", 1.5)])
def test_a_tensor_setting_out_of_range_gives_nan(name, value):
    tensors = Case().tensors(device=DEVICE)
    inputs = LossInputs(tensors["query"][None], tensors["key"], None, None, None, 0.5, 0.1, 1, 0.5)
    inputs = inputs._replace(**{name: torch.tensor(value, device=DEVICE)})
    assert triton_backend.forward(inputs, False, False).loss.isnan().all()


@pytest.mark.parametrize("sigma", [0.1, 0.005, 1e-5])
def test_tensor_settings(sigma):
    tensors = Case(d=40, cluster_std=sigma**0.5).tensors(device=DEVICE)
    settings = {"temperature": 0.3, "sigma": sigma, "alpha": 0.2}
    actual = compute_results(tensors, {name: torch.tensor(x, device=DEVICE) for name, x in settings.items()}, "triton")
    expected = compute_results({name: x.double() for name, x in tensors.items()}, settings, "torch")
    assert max(relative_error(actual[name], value) for name, value in expected.items()) < 1e-3
