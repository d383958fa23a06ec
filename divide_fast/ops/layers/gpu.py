"""The Triton back end: cuBLAS computes the products, and one kernel per layer and direction does the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divide_fast.kernels.layers.epilogue import launch_epilogue_backward, launch_epilogue_forward
from divide_fast.ops.layers.stack import EPSILON, MOMENTUM, MlpCall, Workspace


class _SavedLayer(NamedTuple):
    x: Tensor
    product: Tensor
    output: Tensor
    statistics: Tensor | None


def run_training(calls: Sequence[MlpCall], workspace: Workspace) -> Sequence[Tensor]:
    trained_weight = next((call.stack.layers[0].weight for call in calls if not call.frozen), None)
    return _MlpGroup.apply(calls, workspace, trained_weight, *(call.x for call in calls))


class _MlpGroup(torch.autograd.Function):
    """`trained_weight` is an input only so that autograd records the node."""

    @staticmethod
    def forward(
        ctx: Any, calls: Sequence[MlpCall], workspace: Workspace, trained_weight: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.calls, ctx.tapes = calls, [_run_forward(call, workspace) for call in calls]
        outputs = [tape[-1].output.detach() for tape in ctx.tapes]  # detach avoids a reference cycle with the tape
        ctx.mark_non_differentiable(
            *(output for output, call in zip(outputs, calls, strict=True) if call.frozen and not call.x.requires_grad)
        )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        tapes, ctx.tapes = ctx.tapes, None
        return None, None, None, *map(_run_backward, ctx.calls, tapes, grad_outputs)


def _run_forward(call: MlpCall, workspace: Workspace) -> list[_SavedLayer]:
    x, offset, tape = call.x, workspace.reserve_seed_offset(call.stack), []
    for index, layer in enumerate(call.stack.layers):
        product = output = torch.mm(x, layer.weight.T)
        statistics = None
        # A bare linear layer keeps masked rows at zero, unless it is the first.
        if layer.running is not None or layer.shift is not None or layer.activate or not index:
            output, statistics = launch_epilogue_forward(
                product,
                call.mask,
                scale=layer.scale,
                shift=layer.shift,
                running=layer.running,
                activate=layer.activate,
                dropout=layer.dropout,
                seed=workspace.seed,
                seed_offset=offset + index,
                momentum=MOMENTUM,
                epsilon=EPSILON,
            )
        tape.append(_SavedLayer(x, product, output, statistics))
        x = output
    return tape


def _run_backward(call: MlpCall, tape: list[_SavedLayer], grad_output: Tensor | None) -> Tensor | None:
    if grad_output is None:
        return None
    grad = grad_output.contiguous()
    for layer, saved in zip(reversed(call.stack.layers), reversed(tape), strict=True):
        if saved.statistics is not None:
            grad = launch_epilogue_backward(
                grad,
                saved.product,
                saved.output,
                call.mask,
                saved.statistics,
                scale=layer.scale,
                grad_scale=None if call.frozen or layer.scale is None else layer.scale.grad,
                grad_shift=None if call.frozen or layer.shift is None else layer.shift.grad,
                normalize=layer.running is not None,
                activate=layer.activate,
                dropout=layer.dropout,
            )
        if not call.frozen:
            assert layer.weight.grad is not None
            layer.weight.grad.addmm_(grad.T, saved.x)
        if saved is tape[0] and not call.x.requires_grad:
            return None
        grad = torch.mm(grad, layer.weight)
    return grad
