"""`compute_loss_and_grads` against float64, with both softmax strategies."""

import pytest
import torch

from divide_fast.ops.protocol import NeedsGrad
from tests.helpers.loss_cases import CONTRASTIVE_CASES, assert_parity
from tests.helpers.triton_cases import CONTRASTS, DEVICE, ContrastCase

WIDTHS = pytest.mark.parametrize("d", [40, 140], ids=["fused", "blocked"])
# Settings of `tiny_gpu`.
SPLIT_COLUMNS, TWO_LEVELS, KEPT_STRIPS = {"sm_count": 64}, {"max_sum_length": 128}, {"memory": 2**30}


@WIDTHS
@pytest.mark.parametrize("name", CONTRASTS)
def test_parity(name, d):
    ContrastCase(d=d, **CONTRASTS[name]).assert_parity(1e-3)


@pytest.mark.parametrize(
    ("name", "d", "hardware"),
    [
        ("one direction", 40, SPLIT_COLUMNS),
        ("one direction", 40, TWO_LEVELS),
        ("classes", 40, SPLIT_COLUMNS | TWO_LEVELS),
        ("pairs", 40, {}),
        ("symmetric labels", 140, TWO_LEVELS),
        ("one direction", 140, {}),
        ("pairs", 140, KEPT_STRIPS),
        ("classes", 140, {}),
    ],
)
def test_parity_over_several_tiles(tiny_gpu, name, d, hardware):
    tiny_gpu(**hardware)
    ContrastCase(n=150, d=d, **CONTRASTS[name]).assert_parity(1e-3)


@WIDTHS
@pytest.mark.parametrize(
    ("dtype", "logit_scale", "tolerance"),
    [
        (torch.float32, 2.0, 1e-3),
        (torch.float32, 50.0, 1e-3),
        (torch.bfloat16, 14.0, 1e-2),
        (torch.float16, 14.0, 1e-2),
    ],
)
def test_precision_of_a_large_batch(single_products, d, dtype, logit_scale, tolerance):
    case = ContrastCase(n=60, d=d, symmetric=True, dtype=dtype, logit_scale=logit_scale, weights="mean")
    case.assert_parity(tolerance)


@pytest.mark.parametrize(
    "name", ["one direction", "query gradient alone", "key and scale gradients alone", "memory bank"]
)
def test_one_direction_in_one_pass(single_products, name):
    ContrastCase(n=70, d=140, **CONTRASTS[name]).assert_parity(2e-3)


def test_one_pass_keeps_the_gradients_of_converged_rows(single_products):
    ContrastCase(d=140, dtype=torch.bfloat16, logit_scale=40.0, cluster_std=3.0, noise=0.3).assert_parity(1e-2)


@pytest.mark.parametrize(("dtype", "grad_dtype"), [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32)])
def test_no_gradient_is_float16(dtype, grad_dtype):
    assert ContrastCase(dtype=dtype, needs_grad=NeedsGrad(query=True)).compute().query_grad.dtype is grad_dtype


def test_a_gradient_that_takes_its_accumulators_place():
    ContrastCase(n=128, d=192, symmetric=True).assert_parity(1e-3)


@WIDTHS
def test_a_logit_scale_that_is_not_positive_gives_nan(d):
    assert ContrastCase(d=d, logit_scale=torch.tensor(-1.0, device=DEVICE)).compute().loss.isnan()


@pytest.mark.parametrize("name", list(CONTRASTIVE_CASES)[:: len(CONTRASTIVE_CASES) // 9])
def test_parity_through_the_public_function(name):
    assert_parity(CONTRASTIVE_CASES[name], "triton", device=DEVICE, tolerance=1e-3)
