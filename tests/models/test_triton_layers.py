"""The Triton layers and optimizer against plain PyTorch, on a GPU or in Triton's interpreter."""

import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from divide_fast.ops.layers import dispatch
from tests.helpers.layer_cases import (
    MLP_KINDS,
    assert_relatively_close,
    check_optimizer_matches_adam_with_ema,
    make_mlp_case,
    run_forward_backward,
    use_backend,
)

pytest.importorskip("triton")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.mark.parametrize(
    ("row_count", "observed_count", "frozen"), [(300, 141, False), (20, None, True), (9, 1, False), (9, 0, False)]
)
@pytest.mark.parametrize("kind", MLP_KINDS)
def test_training_pass_matches_pytorch(kind, row_count, observed_count, frozen):
    cases = [make_mlp_case(kind, row_count, observed_count)]
    actual = run_forward_backward(cases, "triton", frozen, DEVICE)
    assert_relatively_close(actual, run_forward_backward(cases, "torch", frozen), tolerance=3e-3)


@pytest.mark.skipif(DEVICE == "cpu", reason="the interpreter does not round to bf16 as a GPU does")
def test_bf16_training_pass_follows_float32():
    cases = [make_mlp_case(kind, 1000, 900) for kind in MLP_KINDS]
    actual = run_forward_backward(cases, "triton", device=DEVICE, dtype=torch.bfloat16)
    assert_relatively_close(actual, run_forward_backward(cases, "torch"), tolerance=0.25)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][: 1 + (DEVICE == "cuda")])
def test_optimizer_matches_adam_with_ema(dtype):
    with use_backend("triton"):
        check_optimizer_matches_adam_with_ema(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_self_check_passes(dtype):
    assert import_module("divide_fast.ops.layers.self_check").check_kernels(torch.device(DEVICE), dtype) is None


@pytest.mark.parametrize(
    ("launcher", "wrong_arguments", "message"),
    [
        ("gpu.launch_epilogue_forward", {"seed_offset": 7}, "differed"),
        ("gpu.launch_epilogue_forward", {"momentum": 0.2}, "running statistics"),
        ("gpu.launch_epilogue_backward", {"dropout": 0.0}, "gradient"),
        ("gpu.launch_epilogue_backward", {"dropout": 1.0}, "failed to compile or run"),
        ("self_check.launch_adam", {"epsilon": 1e-8}, "Adam buffer master"),
        ("self_check.launch_adam", {"momentum": 0.9}, "Adam buffer ema"),
    ],
)
def test_a_faulty_kernel_warns_and_selects_torch(launcher, wrong_arguments, message, monkeypatch):
    module_name, name = launcher.split(".")
    module = import_module(f"divide_fast.ops.layers.{module_name}")
    launch = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args, **options: launch(*args, **options | wrong_arguments))
    monkeypatch.setattr(dispatch, "resolve_backend", lambda _: "triton")
    with pytest.warns(RuntimeWarning, match=message):
        assert dispatch._resolve_gpu_backend.__wrapped__(torch.device(DEVICE)) == "torch"


def test_kernels_compile_without_spills():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.models.compile_layers"]
    subprocess.run(command, env=environment, cwd=Path(__file__).parents[2], check=True)
