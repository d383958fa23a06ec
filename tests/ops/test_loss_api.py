"""The loss as PyTorch sees it: checks, autograd, autocast and installation."""

import subprocess
import sys

import pytest
import torch
from torch import nn

from divide_fast import RandomWalkLoss, random_walk_loss, transition_matrix
from divide_fast.native import extension
from divide_fast.ops import backend_info, dispatch, resolve_backend
from tests.helpers.loss_cases import CASES, Case, evaluate

X = torch.ones(4, 3)
both_backends = pytest.mark.parametrize("backend", ["auto", "torch"])


def run_python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (TypeError, "query", X.numpy()),
        (TypeError, "query", X.long()),
        (ValueError, "query", X[0]),
        (ValueError, "query", X[:, :0]),
        (ValueError, "query", torch.ones(0, 4, 3)),
        (ValueError, "key", X[:3]),
        (ValueError, "key", X.to("meta")),
        (TypeError, "key", X.to_sparse()),
        (ValueError, "graph", X[:3]),
        (TypeError, "mask", torch.ones(4)),
        (ValueError, "mask", torch.ones(4, 1, dtype=torch.bool)),
        (ValueError, "negatives", X.T),
        (ValueError, "temperature", 0),
        (ValueError, "temperature", float("nan")),
        (ValueError, "temperature", torch.tensor(-1.0)),
        (ValueError, "temperature", torch.ones(2)),
        (TypeError, "temperature", "0.5"),
        (ValueError, "sigma", float("inf")),
        (TypeError, "steps", 2.0),
        (TypeError, "steps", True),
        (ValueError, "steps", -1),
        (ValueError, "alpha", 1.5),
        (ValueError, "alpha", torch.tensor(-0.5)),
        (ValueError, "alpha", torch.tensor(0.5, requires_grad=True)),
        (TypeError, "sigma", "median"),
        (ValueError, "logit_scale", -1.0),
        (TypeError, "labels", [0, 1, 2, 3]),
        (ValueError, "labels", torch.arange(3)),
        (TypeError, "key", None),
        (ValueError, "batch_negatives", "queries"),
        (ValueError, "reduction", "max"),
        (ValueError, "backend", "cuda"),
    ],
)
@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_bad_arguments_are_named(error, name, value, backend):
    with pytest.raises(error, match=f"^{name} must"):
        random_walk_loss(**{"query": X, "key": X, "backend": backend, name: value})


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("symmetric", {"batch_negatives": "all"}),
        ("labels", {"batch_negatives": "all", "symmetric": True, "labels": torch.arange(4)}),
        ("negatives", {"batch_negatives": "none", "steps": 0}),
        ("steps", {"batch_negatives": "none", "negatives": X}),
        ("key", {"key": None, "symmetric": True, "labels": torch.arange(4)}),
    ],
)
def test_bad_combinations_are_named(name, arguments):
    with pytest.raises(ValueError, match=f"^{name} must"):
        random_walk_loss(**{"query": X, "key": X} | arguments)


def test_other_bad_calls():
    with pytest.raises(ValueError, match="at least one row"):
        random_walk_loss(X[:0], X[:0])
    with pytest.raises(ValueError, match='backend="cpu" cannot run on meta'):
        random_walk_loss(X.to("meta"), X.to("meta"), backend="cpu")
    with pytest.raises(ValueError, match=r"^z must have shape"):
        transition_matrix(X[0])
    with pytest.raises(ValueError, match=r"^sigma must"):
        RandomWalkLoss(sigma=0)


def test_module_learns_its_temperature():
    tensors = CASES["everything"].tensors()
    module = RandomWalkLoss(nn.Parameter(torch.tensor([0.2])), steps=2)
    loss = module(**tensors)
    loss.backward()
    assert loss == random_walk_loss(**tensors, temperature=torch.tensor(0.2), steps=2)
    assert [parameter.grad.shape for parameter in module.parameters()] == [(1,)]
    assert list(RandomWalkLoss(torch.tensor(0.2)).state_dict()) == ["temperature"]


@both_backends
def test_autocast_no_grad_and_defaults_change_nothing(backend):
    tensors = CASES["everything"].tensors()
    expected = evaluate(tensors, {}, backend)
    with torch.autocast("cpu"):
        torch.testing.assert_close(evaluate(tensors, {}, backend), expected, rtol=0, atol=0)
    for mode in (torch.no_grad(), torch.inference_mode(), torch.device("meta")):
        with mode:
            torch.testing.assert_close(random_walk_loss(**tensors, reduction="none", backend=backend), expected["loss"])


@both_backends
def test_mixed_dtypes(backend):
    query, key = Case().tensors().values()
    query = query.bfloat16().requires_grad_()
    loss = random_walk_loss(query, key, backend=backend)
    loss.backward()
    assert (loss.dtype, query.grad.dtype) == (torch.float32, torch.bfloat16)
    torch.testing.assert_close(loss, random_walk_loss(query.float(), key, backend="reference"))
    temperature = torch.tensor(0.5, dtype=torch.float64, requires_grad=True)
    loss = random_walk_loss(query, key, labels=torch.arange(37), temperature=temperature, backend=backend)
    assert loss.dtype is torch.float32


@both_backends
@pytest.mark.parametrize("settings", [{}, {"steps": 0}, {"symmetric": True}])
def test_backward_twice_after_frozen_negatives_are_overwritten(backend, settings):
    tensors = Case(negatives=9).tensors()
    expected = evaluate(tensors, settings | {"reduction": "mean"}, "reference")["key"]
    loss = random_walk_loss(**tensors | {"key": tensors["key"].requires_grad_()}, **settings, backend=backend)
    tensors["negatives"].zero_()
    for _ in range(2):
        (grad,) = torch.autograd.grad(-0.375 * loss, tensors["key"], retain_graph=True)
        torch.testing.assert_close(grad, expected)


@pytest.mark.parametrize("settings", [{}, {"steps": 0}, {"symmetric": True}])
def test_second_derivative_raises(settings):
    query, key = Case().tensors().values()
    loss = random_walk_loss(query.requires_grad_(), key, **settings)
    (grad,) = torch.autograd.grad(loss, query, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        (loss + grad.square().sum()).backward()


@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "torch"), ((8, 0), "triton")])
def test_auto_picks_triton_from_sm_80(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(dispatch, "_get_unavailable_reason", lambda name, device: None)
    assert dispatch._resolve_auto.__wrapped__(torch.device("cuda")) == expected


def test_backend_info():
    info = backend_info()
    assert info["threads"] == str(torch.get_num_threads())
    assert (info["cpu back end"] == "available") == (resolve_backend("cpu") == "cpu")
    assert resolve_backend("mps") == "torch"


@pytest.mark.skipif(not extension, reason="the C++ kernels are not built")
def test_kernels_restore_the_denormal_mode_of_torchs_threads():
    run_python(
        "import torch, divide_fast\n"
        "torch.set_num_threads(2)\n"
        "x = torch.randn(200, 64)\n"
        "divide_fast.random_walk_loss(x, x)\n"
        "assert (torch.full((200_000,), 1e-30) * 1e-10).view(torch.int32).all(), 'flushed'\n"
    )


def test_missing_kernels_warn_once_and_the_loss_imports_no_optional_library():
    result = run_python(
        "import sys, warnings, torch, divide_fast.native\n"
        "divide_fast.native.extension = None\n"
        "warnings.simplefilter('always')\n"
        "for dtype in (torch.float32, torch.bfloat16, torch.float32):\n"
        "    x = torch.eye(3, dtype=dtype, requires_grad=True)\n"
        "    divide_fast.random_walk_loss(x, x).backward()\n"
        "    divide_fast.transition_matrix(x)\n"
        "print(divide_fast.ops.backend_info()['cpu back end'])\n"
        "assert not {'sklearn', 'pandas', 'triton', 'torch._dynamo'} & set(sys.modules)\n"
    )
    assert result.stderr.count("C++ kernels were not built") == 1
    assert "C++ kernels were not built" in result.stdout


@both_backends
def test_vectorized_backward_scales_the_gradient(backend):
    query, key = torch.randn(2, 9, 4, generator=torch.Generator().manual_seed(0))
    loss, scales = random_walk_loss(query.requires_grad_(), key, backend=backend), torch.tensor([1.0, -3.0])
    [grad] = torch.autograd.grad(loss, query, scales[1], retain_graph=True)
    [grads] = torch.autograd.grad(loss, query, scales, is_grads_batched=True)
    torch.testing.assert_close(grads, torch.stack([grad / -3, grad]))
