"""The fused MLPs and optimizer against plain PyTorch."""

from copy import deepcopy

import pytest
import torch
from torch import nn

from divide_fast.models.mlp import MLP, Application, run_mlps
from divide_fast.ops.layers.stack import Workspace
from tests.helpers.layer_cases import (
    MLP_KINDS,
    assert_relatively_close,
    check_optimizer_matches_adam_with_ema,
    make_generator,
    make_mlp_case,
    run_forward_backward,
    use_backend,
)

CPU = torch.device("cpu")


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("observed_count", [None, 41, 1, 0])
@pytest.mark.parametrize("kind", MLP_KINDS)
def test_cpp_training_pass_matches_pytorch(isa, kind, observed_count, frozen):
    case = make_mlp_case(kind, 67, observed_count)
    assert_relatively_close(run_forward_backward([case], "cpu", frozen), run_forward_backward([case], "torch", frozen))


@pytest.mark.parametrize("kind", MLP_KINDS)
@pytest.mark.parametrize(("row_count", "observed_count"), [(1, None), (700, 450), (5, 0)])
def test_cpp_inference_matches_pytorch(isa, kind, row_count, observed_count):
    mlp, x, mask, _ = make_mlp_case(kind, row_count, observed_count)
    actual = mlp.infer(x, mask)
    with use_backend("torch"):
        torch.testing.assert_close(actual, mlp.infer(x, mask), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("mlp_count", [1, 2, 3])
def test_results_do_not_depend_on_the_thread_count(isa, mlp_count):
    cases = [make_mlp_case("encoder", 400, 390)] * mlp_count
    original_count, results = torch.get_num_threads(), []
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            results.append(run_forward_backward(cases, "cpu"))
    finally:
        torch.set_num_threads(original_count)
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_quantized_products_do_not_depend_on_the_gradient_scale(isa, scale):
    case = make_mlp_case("encoder", 67, None)
    case = case._replace(grad_output=case.grad_output * scale)
    assert_relatively_close(run_forward_backward([case], "cpu"), run_forward_backward([case], "torch"))


def test_a_nan_input_reaches_the_output(isa):
    case = make_mlp_case("encoder", 20, None)
    case.x[3, 2] = torch.nan
    assert run_forward_backward([case], "cpu")[0].isnan().all()


def test_masked_rows_are_equivalent_to_removed_rows():
    mlp = MLP([4, 16, 3], make_generator(), normalize_output=True)
    x, mask = torch.randn(20, 4, generator=make_generator()), torch.arange(20) % 3 > 0
    plain = nn.Sequential(nn.Linear(4, 16, False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 3, False))
    plain.append(nn.BatchNorm1d(3, affine=False))
    plain[0].weight, plain[3].weight = (layer.weight for layer in mlp.layers)
    (output,) = run_mlps([Application(mlp, x, mask)], Workspace(CPU))
    torch.testing.assert_close(output[mask], plain(x[mask]), atol=2e-3, rtol=0)
    torch.testing.assert_close(mlp.infer(x), plain.eval()(x), atol=2e-3, rtol=0)


def test_inference_follows_rebound_and_copied_parameters():
    mlp, x, _, _ = make_mlp_case("perceptron", 5, None)
    before, copied = mlp.infer(x), deepcopy(mlp)
    for parameter in mlp.parameters():
        parameter.data = torch.zeros_like(parameter)
    assert not mlp.infer(x).any()
    torch.testing.assert_close(copied.infer(x), before)


def test_dropout_rate_and_independence():
    mlp = MLP([4, 256, 256], make_generator(), dropout=0.2)
    first, last = mlp.layers
    first.scale.data.zero_(), first.shift.data.fill_(1), nn.init.eye_(last.weight)
    workspace, x = Workspace(CPU), torch.randn(512, 4, generator=make_generator())
    with torch.no_grad():
        one, two = (run_mlps([Application(mlp, x, None)], workspace)[0] for _ in range(2))
    assert one[one != 0].numpy() == pytest.approx(1.25, abs=1e-3)
    assert (one == 0).float().mean() == pytest.approx(0.2, abs=0.005)
    for a, b in ((one, two), (one[1:], one[:-1]), (one[:, 1:], one[:, :-1])):
        assert ((a == 0) & (b == 0)).float().mean() == pytest.approx(0.04, abs=0.003)


@pytest.mark.parametrize("backend", ["cpu", "torch"])
def test_optimizer_matches_adam_with_ema(isa, backend):
    with use_backend(backend):
        check_optimizer_matches_adam_with_ema()
