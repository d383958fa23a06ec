"""What the Triton tests share. They run on a GPU, or else on the CPU through Triton's interpreter.

Run as a script, this prints the table of errors in docs/gpu.md.
"""

import os
import warnings
from dataclasses import dataclass
from importlib import import_module

import pytest
import torch

from divide_fast import random_walk_loss
from divide_fast.ops import torch_backend
from divide_fast.ops.protocol import ContrastiveInputs, NeedsGrad, force_strategy
from tests.helpers.loss_cases import Case, relative_error

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
if not GPU:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is first imported
pytest.importorskip("triton")


def skip_repeated_patching():
    """The interpreter patches `triton.language` on each call of a device function, which takes most of its time."""
    interpreter = import_module("triton.runtime.interpreter")
    call, patched_modules = interpreter.InterpretedFunction.__call__, set()

    def call_device_function(function, *args, **kwargs):
        if function.fn.__module__ in patched_modules:
            return function.rewrite()(*args, **kwargs)
        patched_modules.add(function.fn.__module__)
        return call(function, *args, **kwargs)

    interpreter.InterpretedFunction.__call__ = call_device_function


if not GPU:
    skip_repeated_patching()

only_on_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")
# With DIVIDE_FAST_REHEARSAL set, these run on the CPU at tiny sizes.
needs_gpu = pytest.mark.skipif(not GPU and "DIVIDE_FAST_REHEARSAL" not in os.environ, reason="needs a GPU")


def compute_results(tensors, settings, backend):
    """The row losses, and the gradients of their mean. The temperature stays a number."""
    leaves = {name: tensors[name].detach().requires_grad_() for name in tensors.keys() - {"graph", "mask"}}
    loss = random_walk_loss(**tensors | leaves, **settings, reduction="none", backend=backend)
    grads = torch.autograd.grad(loss.mean(), list(leaves.values()))
    return {"loss": loss.detach(), **dict(zip(leaves, grads, strict=True))}


def compute_errors(tensors, settings):
    """The relative error of each result against float64."""
    exact = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    actual = compute_results(tensors, settings, "triton")
    with force_strategy(None):
        expected = compute_results(exact, settings, "torch")
    return {name: relative_error(actual[name], value) for name, value in expected.items()}


def assert_errors_below(tolerance, tensors, settings):
    errors = compute_errors(tensors, settings)
    assert all(error <= tolerance for error in errors.values()), errors


def make_hard_embeddings(n, d, dtype=torch.float32):
    """Inputs that stress rounding in different ways, by name."""
    collapsed = Case(n, d, cluster_std=10, noise=4).tensors()
    offset = 200 * torch.randn(d, generator=torch.Generator().manual_seed(1))
    centers = Case(n // 2 + 1, d, cluster_std=10).tensors()["key"].repeat(2, 1)[:n]
    pairs = {name: centers + 0.1 * x for name, x in Case(n, d, cluster_std=10, noise=10, seed=1).tensors().items()}
    kinds = {
        "clustered": Case(n, d).tensors(),
        "tight clusters": Case(n, d, cluster_std=0.03, noise=0.03).tensors(),
        "pairs": pairs,
        "scattered, query = key": Case(n, d, cluster_std=10, noise=0).tensors(),
        "nearly collapsed": {name: x + offset for name, x in collapsed.items()},
    }
    return {kind: {name: x.to(DEVICE, dtype) for name, x in pair.items()} for kind, pair in kinds.items()}


@dataclass
class ContrastCase:
    """A direct call of `compute_loss_and_grads`."""

    n: int = 38
    d: int = 19
    has_key: bool = True
    class_count: int = 0
    negatives: int = 0
    masked: float = 0.0
    symmetric: bool = False
    batch_negatives: bool = True
    logit_scale: float = 5.0
    weights: str | None = "uneven"  # or "mean"; None asks for the row losses
    needs_grad: NeedsGrad | None = None  # all that can be needed
    dtype: torch.dtype = torch.float32
    noise: float = 1.0
    cluster_std: float = 0.25
    degenerate: bool = False
    seed: int = 0

    def make_arguments(self, dtype=None):
        row_count = self.n if self.has_key else self.n // 2
        tensors = Case(
            row_count, self.d, negatives=self.negatives, masked=self.masked, noise=self.noise,
            cluster_std=self.cluster_std, degenerate=self.degenerate, seed=self.seed,
        ).tensors(self.dtype, DEVICE)  # fmt: skip
        embeddings = {name: x.to(dtype or self.dtype) for name, x in tensors.items() if name != "mask"}
        query, key, negatives = map(embeddings.get, ("query", "key", "negatives"))
        mask, indices = tensors.get("mask"), torch.arange(self.n, device=DEVICE)
        if not self.has_key:
            query, key, mask = torch.cat([query, key]), None, None if mask is None else mask.repeat(2)
        real_dtype, labels, counts = dtype or torch.float32, None, None
        if self.class_count:
            labels = (indices**2 % self.class_count).where(indices > 0, self.n - 2)  # row 0 is alone in its class
            labels = (labels if mask is None else labels.where(mask, self.n - 1)).int()
            counts = labels.bincount()[labels].float() - int(key is None)
        inputs = ContrastiveInputs(
            query, key, negatives, mask, labels, counts, self.logit_scale, self.symmetric, self.batch_negatives
        )
        if self.weights is None:
            return inputs, None, NeedsGrad()
        weights = (indices % 7 / 4 - 0.375).to(real_dtype)
        weights = 1 / self.n if self.weights == "mean" else weights if mask is None else weights * mask
        return inputs, weights, self.needs_grad or NeedsGrad(True, self.has_key, self.negatives > 0, True)

    def compute(self):
        return import_module("divide_fast.ops.triton_backend").compute_loss_and_grads(*self.make_arguments())

    def compute_errors(self):
        actual, expected = self.compute(), torch_backend.compute_loss_and_grads(*self.make_arguments(torch.float64))
        assert [x if x is None else x.shape for x in actual] == [x if x is None else x.shape for x in expected]
        return {
            name: relative_error(x, value, floor=1e-30 if value.abs().max() > 1e-14 else 1.0)
            for name, x, value in zip(actual._fields, actual, expected, strict=True)
            if value is not None
        }

    def assert_parity(self, tolerance):
        errors = self.compute_errors()
        assert all(error <= tolerance for error in errors.values()), errors


CONTRASTS = {
    "one direction": {"weights": "mean", "negatives": 5},
    "query gradient alone": {"needs_grad": NeedsGrad(query=True), "masked": 0.3},
    "key and scale gradients alone": {"needs_grad": NeedsGrad(key=True, logit_scale=True), "negatives": 5},
    "symmetric": {"symmetric": True, "negatives": 5, "masked": 0.3, "degenerate": True},
    "symmetric row losses": {"symmetric": True, "weights": None, "class_count": 5},
    "symmetric with a large scale": {"symmetric": True, "logit_scale": 500.0, "noise": 30.0},
    "symmetric and converged": {"symmetric": True, "logit_scale": 20.0, "cluster_std": 3.0, "noise": 0.3},
    "labels": {"class_count": 5, "masked": 0.3, "negatives": 5},
    "symmetric labels": {"class_count": 5, "symmetric": True},
    "pairs": {"has_key": False, "masked": 0.3},
    "pairs and frozen negatives": {"has_key": False, "negatives": 5, "needs_grad": NeedsGrad(True, False, False, True)},
    "one pair": {"has_key": False, "n": 2},
    "classes": {"has_key": False, "class_count": 5, "masked": 0.3, "negatives": 5},
    "memory bank": {"batch_negatives": False, "negatives": 70, "masked": 0.3},
}


def print_error_table():
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
    if not GPU:  # the interpreter is faster on large tiles
        tiles = import_module("divide_fast.kernels.tiles")
        tiles.get_hardware = lambda device: tiles.Hardware("interpreter", sm_count=1, memory=2**32, padding=512)
    clip = {"steps": 0, "symmetric": True}
    for d, dtype, settings in [
        (128, torch.float32, {}),
        (32, torch.float32, {}),
        (8, torch.float32, {}),
        (256, torch.float32, {}),
        (32, torch.float32, {"temperature": 0.1, "sigma": 0.02}),
        (32, torch.float32, {"temperature": 0.02, "sigma": 0.002}),
        (256, torch.float32, clip | {"temperature": 0.07}),
        (128, torch.bfloat16, {}),
        (128, torch.bfloat16, clip | {"temperature": 0.07}),
        (256, torch.bfloat16, clip | {"temperature": 0.07}),
        (256, torch.bfloat16, clip | {"temperature": 0.01}),
    ]:
        worst = {
            kind: max(compute_errors(x, settings).values()) for kind, x in make_hard_embeddings(512, d, dtype).items()
        }
        print(d, dtype, settings, *(f"| {kind}: {error:.0e}" for kind, error in worst.items()), flush=True)


if __name__ == "__main__":
    print_error_table()
