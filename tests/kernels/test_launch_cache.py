"""A call that is replayed gives exactly what a planned one gives."""

import ctypes
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from divide_fast import random_walk_loss
from divide_fast.kernels import launch, launch_cache, tiles
from divide_fast.ops import triton_backend
from divide_fast.ops.protocol import force_strategy
from tests.helpers.loss_cases import CASES, Case, evaluate
from tests.helpers.triton_cases import CONTRASTS, DEVICE, GPU, ContrastCase, compute_results


def get_layout(x):
    return (x.shape, x.stride(), x.dtype) if isinstance(x, torch.Tensor) else None


def make_tensor_at(address, layout):
    if isinstance(address, TensorDescriptor):  # the interpreter tells storages apart by their addresses alone
        return replace(address, base=make_tensor_at(address.base.data_ptr(), get_layout(address.base)))
    if layout is None:
        return address
    shape, strides, dtype = layout
    length = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    memory = (ctypes.c_char * (length * dtype.itemsize)).from_address(address)
    return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


@pytest.fixture
def plays(monkeypatch):
    """A list that grows with each replay. The interpreter compiles nothing, so there it is made to take addresses."""
    played, play = [], launch_cache.Recording.play
    monkeypatch.setattr(launch_cache.Recording, "play", lambda *args: played.append(1) or play(*args))
    if not GPU:
        from triton.runtime.interpreter import InterpretedFunction

        interpret = InterpretedFunction.run

        def compile_and_run(kernel, *recorded, **options):
            layouts = [get_layout(x) for x in recorded]

            def run(*args):
                interpret(kernel, *map(make_tensor_at, args[9:], layouts), **options | {"grid": args[:3]})

            interpret(kernel, *recorded, **options)
            return SimpleNamespace(run=run, function=None, packed_metadata=None)

        monkeypatch.setattr(InterpretedFunction, "run", compile_and_run)
        monkeypatch.setattr(triton.runtime.driver, "_active", SimpleNamespace(get_current_stream=lambda device: 0))
    launch_cache.get_recordings.cache_clear()
    yield played
    launch_cache.get_recordings.cache_clear()
    assert launch.active_recorder.get() is None


def assert_same_as_planned(compute):
    actual = compute()
    launch_cache.get_recordings.cache_clear()
    torch.testing.assert_close(actual, compute(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "strategy"),
    [("default", "squaring"), ("wide", "cached"), ("strided", "streaming")],
)
def test_new_values_and_settings_in_the_same_layout(plays, name, strategy):
    case = CASES[name]
    tensors, settings = (
        replace(case, seed=1).tensors(device=DEVICE),
        {"temperature": 0.3, "sigma": 0.2, "alpha": 0.1, "steps": 3},
    )
    with force_strategy(strategy):
        evaluate(case.tensors(device=DEVICE), {"steps": 3}, "triton")
        plays.clear()
        assert_same_as_planned(lambda: evaluate(tensors, settings, "triton"))
    assert len(plays) == 2


def test_a_tensor_that_was_passed_twice_may_be_two_the_next_time(plays):
    tensors = Case(negatives=37).tensors(device=DEVICE)
    with force_strategy("cached"):
        random_walk_loss(**tensors | {"negatives": tensors["key"]}, backend="triton")
        plays.clear()
        assert_same_as_planned(lambda: random_walk_loss(**tensors, backend="triton"))
    assert plays


@pytest.mark.parametrize(("name", "d"), [("symmetric", 19), ("classes", 140)])
def test_a_new_logit_scale_without_a_walk(plays, name, d):
    case = ContrastCase(d=d, **CONTRASTS[name])
    case.compute()
    assert_same_as_planned(replace(case, seed=1, logit_scale=7.0).compute)
    assert len(plays) == 1


def test_tensor_descriptors(plays, monkeypatch):
    if not GPU:
        descriptor_tiles = tiles.Tiles(64, 64, 4, 1, descriptors=True)
        monkeypatch.setattr("divide_fast.kernels.walk.select_tiles", lambda *_: descriptor_tiles)
    cases = [Case(n=4100 if GPU else 37, d=32, seed=seed).tensors(device=DEVICE) for seed in range(2)]
    with force_strategy("cached"):
        compute_results(cases[0], {"steps": 2}, "triton")
        plays.clear()
        assert_same_as_planned(lambda: compute_results(cases[1], {"steps": 2}, "triton"))
    assert plays


@pytest.mark.parametrize("change", ["dtype", "strides", "alignment"])
def test_another_layout_is_planned_again(plays, change):
    key = Case().tensors(device=DEVICE)["key"]
    shifted = torch.cat([key[0, :1], key.flatten()])[1:].view_as(key)
    triton_backend.find_nearest_rows(key, None, 0, 5)
    other = {"dtype": key.half(), "strides": key.T.contiguous().T, "alignment": shifted}[change]
    triton_backend.find_nearest_rows(other, None, 0, 5)
    assert not plays
    triton_backend.find_nearest_rows(key.clone(), None, 0, 5)
    assert plays
