"""Calls from several Python threads, and on a busy machine."""

import operator
import os
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch

from divide_fast import native
from divide_fast.models.mlp import MLP, Application, run_mlps
from divide_fast.ops.kmeans import assign_to_centers
from divide_fast.ops.knn import compute_nearest_keys
from divide_fast.ops.layers.stack import Workspace
from tests.helpers.loss_cases import Case, evaluate


def test_kernels_share_the_openmp_runtime_of_torch():
    assert native.threaded == torch.backends.openmp.is_available()


def make_loss_call(index):
    tensors = Case(n=150 + 40 * index, d=24, seed=index).tensors()
    return partial(evaluate, tensors, {"steps": 5 * (index % 2), "reduction": "mean"}, "cpu")


def make_points(index, feature_count=24):
    return torch.randn(900 + 50 * index, feature_count, generator=torch.Generator().manual_seed(index))


def make_training_call(index):
    def train():
        mlp, x = MLP([24, 96, 8], torch.Generator().manual_seed(index), dropout=0.2), make_points(index)
        for parameter in mlp.parameters():
            parameter.grad = torch.zeros_like(parameter)
        [output] = run_mlps([Application(mlp, x, None)], Workspace(x.device))
        output.square().sum().backward()
        return [output.detach(), *(parameter.grad for parameter in mlp.parameters())]

    return train


SHARED_MLP = MLP([24, 96, 8], torch.Generator().manual_seed(0))
CALL_FACTORIES = {
    "loss": make_loss_call,
    "training": make_training_call,
    "inference": lambda index: partial(SHARED_MLP.infer, make_points(index)),
    "knn": lambda index: partial(compute_nearest_keys, make_points(index), make_points(9), 5),
    "kmeans": lambda index: partial(
        assign_to_centers, make_points(index), make_points(index, 1)[:, 0], make_points(0).view(9, 100, 24)
    ),
}


@pytest.mark.parametrize("kernel", CALL_FACTORIES)
def test_concurrent_calls_do_not_share_scratch_memory(kernel):
    calls = [CALL_FACTORIES[kernel](index) for index in range(4)]
    with ThreadPoolExecutor(1) as pool:
        expected = list(pool.map(operator.call, calls))
    with ThreadPoolExecutor(20) as pool:  # more threads than the extension's pool has buffers
        actual = list(pool.map(operator.call, 20 * calls))
    torch.testing.assert_close(actual, 20 * expected, rtol=0, atol=0)


@pytest.mark.skipif(not sysconfig.get_config_var("Py_GIL_DISABLED"), reason="requires free-threaded Python")
def test_import_leaves_the_gil_disabled():
    assert not sys._is_gil_enabled()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity") or not native.threaded, reason="requires CPU affinity")
def test_stalled_threads_are_suspended_without_changing_the_result():
    # Both threads share one core, so each region stalls while the waiting thread spins.
    script = """
import os, torch
from divide_fast import native
from tests.helpers.loss_cases import Case, evaluate
torch.set_num_threads(2)
os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
tensors = Case(n=300, d=32).tensors()
expected = evaluate(tensors, {}, "cpu")
for _ in range(100):
    was_suspended = native.extension.is_threading_suspended()
    torch.testing.assert_close(evaluate(tensors, {}, "cpu"), expected, rtol=0, atol=0)
    if was_suspended:
        break
assert was_suspended
"""
    subprocess.run([sys.executable, "-c", script], check=True, env=os.environ | {"OMP_WAIT_POLICY": "ACTIVE"})
