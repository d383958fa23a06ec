"""A training step uses no host memory, as the capture of a CUDA graph requires. It runs on meta tensors, in bf16."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from divide_fast.kernels import step, tiles
from divide_fast.ops import torch_backend, triton_backend
from divide_fast.training.loop import Stage, Trainer
from divide_fast.training.optimizer import Optimizer
from divide_fast.training.samples import Samples
from tests.helpers.layer_cases import use_backend
from tests.helpers.triton_work import H100
from tests.training.test_device_residency import FEATURE_COUNTS, MASK, META, make_network


class HostAccessLog(TorchDispatchMode):
    """Lists the operators that take or return a host tensor, other than a scalar that is passed by value."""

    def __init__(self):
        super().__init__()
        self.operators = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        is_copy = "copy" in operator.__name__ or "index_put" in operator.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs, result)) if isinstance(leaf, torch.Tensor)]
        if any(tensor.is_cpu and (tensor.ndim or is_copy) for tensor in tensors):
            self.operators.append(operator)
        return result


class HostDataLog(TorchFunctionMode):
    """Adds the calls that convert Python data, which reach no operator on the meta device."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_function__(self, function, types, args=(), kwargs=None):
        indices = args[1] if function.__name__ in ("__getitem__", "__setitem__") else ()
        has_host_indices = any(
            isinstance(x, list | np.ndarray) for x in (indices if type(indices) is tuple else [indices])
        )
        if has_host_indices or function.__name__ in ("tensor", "as_tensor", "new_tensor"):
            self.log.operators.append(function)
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("access", [lambda x: x[[0, 1]], lambda x: x.new_tensor(1), lambda x: torch.ones(()).to(x)])
def test_the_logs_detect_a_transfer(access):
    with HostAccessLog() as log, HostDataLog(log):
        access(torch.empty(3, device=META))
    assert log.operators


@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize("name", ["divide", "cimic", "cimic-paper"])
def test_a_training_step_has_no_host_access(name, backend, monkeypatch):
    launched, loss_backend = [], triton_backend if backend == "triton" else torch_backend
    monkeypatch.setattr(type(step.step_kernel), "run", lambda kernel, *args, **options: launched.append(kernel))
    monkeypatch.setattr(tiles, "get_hardware", lambda device: H100)
    monkeypatch.setattr("divide_fast.ops.loss.weighted_sum.select_backend", lambda *_: loss_backend)
    network, rows = make_network(name), np.arange(len(MASK))
    views = [torch.zeros(len(MASK), feature_count) for feature_count in FEATURE_COUNTS]
    samples = Samples(views, MASK, np.zeros((len(MASK), 2), int), META, torch.bfloat16)
    trainer = Trainer(network, Optimizer(network, torch.bfloat16, (0.9, 0.99), 1e-8, 0.98), samples, [], 0)
    losses = [lambda batch, steps=steps: network.compute_loss(batch, steps=steps) for steps in (0, 5)]
    losses += [] if name == "divide" else [network.compute_adversarial_loss]
    batch = next(samples.draw_batches(rows[None], np.random.default_rng(0)))
    with use_backend(backend), HostAccessLog() as log, HostDataLog(log):
        for loss in losses:
            trainer._step(Stage(loss, rows, len(rows), 1, float), False, batch)
    assert log.operators == []
    assert bool(launched) == (backend == "triton")
