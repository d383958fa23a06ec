"""The walk alone: applied to a matrix with autograd, as an n x n matrix, and its chance of returning to a row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divide_fast.ops.dispatch import select_backend
from divide_fast.ops.loss.autograd import Grads, is_traced, register_operator
from divide_fast.ops.loss.checks import (
    BACKENDS,
    check_choice,
    check_embedding,
    check_row_vector,
    check_steps,
    check_tensors,
)
from divide_fast.ops.loss.scalars import join_scalar, read_scalar, split_scalar
from divide_fast.ops.protocol import Walk, get_result_dtype
from divide_fast.ops.tensors import disable_autocast

_CLASSES_PER_CHUNK = 512


class WalkInputs(NamedTuple):
    """The checked arguments of a walk."""

    graph: Tensor  # detached, and float64 if the walk's operand is
    mask: Tensor | None
    sigma: float | Tensor
    steps: int
    backend: str

    def to_operator_arguments(self) -> tuple[Any, ...]:
        return self.graph, self.mask, *split_scalar(self.sigma), self.steps, self.backend


# Builds the walk for operands of a given feature count.
WalkFactory = Callable[[WalkInputs, int], Walk]


def make_local_walk(inputs: WalkInputs, feature_count: int) -> Walk:
    graph, mask, sigma, steps, backend = inputs
    backend_module = select_backend(backend, graph.device, get_result_dtype(graph))
    return backend_module.make_walk(graph, mask, sigma, steps, feature_count)


def apply_walk(x: Tensor, inputs: WalkInputs, make_walk: WalkFactory, use_operator: bool) -> Tensor:
    """Return (M^steps - I) x, differentiable in `x`."""
    if use_operator and make_walk is make_local_walk:
        return torch.ops.divide_fast.apply_walk(x, False, *inputs.to_operator_arguments())
    return _EagerWalk.apply(x, inputs, make_walk)


class _EagerWalk(torch.autograd.Function):
    """Keeps the back end's walk, and with it a cached heat kernel, for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, inputs: WalkInputs, make_walk: WalkFactory) -> Tensor:
        _save_walk_inputs(ctx, inputs)
        with disable_autocast(x.device):
            ctx.walk, ctx.make_walk = make_walk(inputs, x.shape[1]), make_walk
            return ctx.walk(x, False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        # A loss that is kept for logging must not keep an n x n matrix alive.
        walk, ctx.walk, inputs = ctx.walk, None, _restore_walk_inputs(ctx)
        if ctx.make_walk is make_local_walk and is_traced(grad_output):
            return torch.ops.divide_fast.apply_walk(grad_output, True, *inputs.to_operator_arguments()), None, None
        with disable_autocast(grad_output.device):
            walk = walk or ctx.make_walk(inputs, grad_output.shape[1])
            return walk(grad_output.contiguous(), True), None, None


def _save_walk_inputs(ctx: Any, inputs: WalkInputs) -> None:
    (sigma_tensor, ctx.sigma), ctx.steps, ctx.backend = split_scalar(inputs.sigma), inputs.steps, inputs.backend
    ctx.save_for_backward(inputs.graph, inputs.mask, sigma_tensor)


def _restore_walk_inputs(ctx: Any) -> WalkInputs:
    graph, mask, sigma_tensor = ctx.saved_tensors
    return WalkInputs(graph, mask, join_scalar(sigma_tensor, ctx.sigma), ctx.steps, ctx.backend)


def compute_class_inflow(
    labels: Tensor, rows: slice, inputs: WalkInputs, make_walk: WalkFactory, use_operator: bool
) -> Tensor:
    """Return, for each row i among `rows`, the sum of (M^steps - I)[j, i] over the rows j that have its label.

    This takes one walk on the indicators of the classes, and waits for the device to count them.
    """
    if use_operator and make_walk is make_local_walk:
        return torch.ops.divide_fast.compute_class_inflow(labels, *inputs.to_operator_arguments())
    _, class_indices, class_sizes = labels.unique(return_inverse=True, return_counts=True)
    classes = (class_sizes > 1).nonzero()[:, 0]  # a row alone in its class has no loss
    dtype, class_indices = get_result_dtype(inputs.graph), class_indices[rows]
    inflow = class_indices.new_zeros(len(class_indices), dtype=dtype)
    if not len(classes):
        return inflow
    with disable_autocast(labels.device):
        walk = make_walk(inputs, len(classes))
        for chunk in classes.split(_CLASSES_PER_CHUNK):
            indicators = (class_indices[:, None] == chunk).to(dtype)
            inflow += (walk(indicators, True) * indicators).sum(1)
    return inflow


def compute_transition_matrix(z: Tensor, sigma: float | Tensor, steps: int, backend: str) -> Tensor:
    sigma_tensor, sigma = split_scalar(sigma)
    return torch.ops.divide_fast.transition_matrix(z, sigma, steps, backend, sigma_tensor)


def _check_operator_arguments(
    graph: Tensor, mask: Tensor | None, sigma_tensor: Tensor | None, sigma: float, steps: int, backend: str
) -> WalkInputs:
    """Check the arguments again, since anyone can call an operator and the kernels trust their shapes."""
    check_embedding("graph", graph)
    check_tensors(graph, None, None, mask, None)
    check_steps(steps)
    check_choice("backend", backend, BACKENDS)
    return WalkInputs(graph, mask, read_scalar("sigma", join_scalar(sigma_tensor, sigma), graph.device), steps, backend)


def _run_walk(x: Tensor, transposed: bool, *arguments: Any) -> Tensor:
    inputs = _check_operator_arguments(*arguments)
    check_embedding("x", x, inputs.graph.device)
    if len(x) != len(inputs.graph) or x.dtype is not get_result_dtype(inputs.graph):
        raise ValueError(f"x must be {get_result_dtype(inputs.graph)} and have the {len(inputs.graph)} rows of graph")
    if not inputs.steps or not len(x):
        return x.new_zeros(x.shape)
    with disable_autocast(x.device):
        return make_local_walk(inputs, x.shape[1])(x.contiguous(), transposed).contiguous()


def _setup_walk_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, ctx.transposed, graph, mask, sigma_tensor, sigma, steps, backend = inputs
    _save_walk_inputs(ctx, WalkInputs(graph, mask, join_scalar(sigma_tensor, sigma), steps, backend))


def _run_walk_backward(ctx: Any, grad_output: Tensor) -> Grads:
    arguments = not ctx.transposed, *_restore_walk_inputs(ctx).to_operator_arguments()
    return torch.ops.divide_fast.apply_walk(grad_output, *arguments), *[None] * len(arguments)


def _run_class_inflow(labels: Tensor, *arguments: Any) -> Tensor:
    inputs = _check_operator_arguments(*arguments)
    check_row_vector("labels", labels, inputs.graph)
    if not inputs.steps:
        raise ValueError("steps must be 1 or more")
    return compute_class_inflow(labels, slice(None), inputs, make_local_walk, False)


def _fake_class_inflow(labels: Tensor, graph: Tensor, *arguments: Any) -> Tensor:
    return graph.new_empty(labels.shape, dtype=get_result_dtype(graph))


def _run_transition(z: Tensor, sigma: float, steps: int, backend: str, sigma_tensor: Tensor | None = None) -> Tensor:
    sigma = float(_check_operator_arguments(z, None, sigma_tensor, sigma, steps, backend).sigma)
    if steps == 0 or not len(z):
        return torch.eye(len(z), dtype=get_result_dtype(z), device=z.device)
    return select_backend(backend, z.device, get_result_dtype(z)).compute_transition_matrix(z, sigma, steps)


def _fake_transition(z: Tensor, *arguments: Any) -> Tensor:
    return z.new_empty(z.shape[0], z.shape[0], dtype=get_result_dtype(z))


_ARGUMENTS = "Tensor graph, Tensor? mask, Tensor? sigma_tensor, float sigma, SymInt steps, str backend"
register_operator(
    "apply_walk",
    f"(Tensor x, bool transposed, {_ARGUMENTS}) -> Tensor",
    _run_walk,
    lambda x, *_: x.new_empty(x.shape),
    _run_walk_backward,
    _setup_walk_context,
)
register_operator(
    "compute_class_inflow", f"(Tensor labels, {_ARGUMENTS}) -> Tensor", _run_class_inflow, _fake_class_inflow
)
register_operator(
    "transition_matrix",
    "(Tensor z, float sigma, SymInt steps, str backend, Tensor? sigma_tensor=None) -> Tensor",
    _run_transition,
    _fake_transition,
)
