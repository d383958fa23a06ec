"""The C++ back end: one call, and one autograd node, for a whole group of MLPs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.addresses import get_address
from divide_fast.ops.layers.stack import EPSILON, MOMENTUM, LayerStack, MlpCall, Workspace


def run_training(calls: Sequence[MlpCall], workspace: Workspace) -> Sequence[Tensor]:
    trained_weight = next((call.stack.layers[0].weight for call in calls if not call.frozen), None)
    return _MlpGroup.apply(calls, workspace, torch.is_grad_enabled(), trained_weight, *(call.x for call in calls))


def run_inference(stack: LayerStack, x: Tensor, mask: Tensor | None) -> Tensor:
    x, mask = x.contiguous(), None if mask is None else mask.contiguous()
    row_count = x.shape[0]
    output = x.new_empty(row_count, stack.out_features)
    extension.run_mlp_inference(
        mlp=_get_native_mlp(stack),
        row_count=row_count,
        mask=get_address("mask", mask, row_count, torch.bool),
        source=get_address("x", x, row_count * stack.in_features),
        target=output.data_ptr(),
        thread_count=torch.get_num_threads(),
    )
    return output


class _MlpGroup(torch.autograd.Function):
    """`trained_weight` is an input only so that autograd records the node."""

    @staticmethod
    def forward(
        ctx: Any,
        calls: Sequence[MlpCall],
        workspace: Workspace,
        grad_enabled: bool,
        trained_weight: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.workspace, ctx.saved_calls = workspace, []
        seed, outputs, constant_outputs, native_calls = int(workspace.seed), [], [], []
        contiguous_inputs = [x.contiguous() for x in inputs]
        for (stack, _, mask, frozen), x, original in zip(calls, contiguous_inputs, inputs, strict=True):
            mask, cache = None if mask is None else mask.contiguous(), None
            outputs.append(x.new_empty(x.shape[0], stack.out_features))
            if grad_enabled and (original.requires_grad or not frozen):
                cache = workspace.acquire_buffer(_get_native_mlp(stack).get_cache_size(x.shape[0]))
            else:
                constant_outputs.append(outputs[-1])
            call_seed = (seed + workspace.reserve_seed_offset(stack)) % 2**32
            native_calls.append(_make_native_call(stack, mask, x, outputs[-1], False, cache, frozen, call_seed))
            ctx.saved_calls.append((stack, mask, frozen, cache, original.requires_grad))
        extension.run_mlp_forward(calls=native_calls, thread_count=torch.get_num_threads())
        ctx.mark_non_differentiable(*constant_outputs)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> tuple[Tensor | None, ...]:
        saved_calls, ctx.saved_calls = ctx.saved_calls, None  # the caches are reused, so a second pass must fail
        grads = [None if grad is None else grad.contiguous() for grad in grad_outputs]
        grad_inputs: list[Tensor | None] = []
        native_calls = []
        for (stack, mask, frozen, cache, needs_input_grad), grad in zip(saved_calls, grads, strict=True):
            grad_input = None
            if grad is not None and cache is not None:
                if not frozen and stack.layers[0].weight.grad is None:
                    raise RuntimeError("the parameters' .grad must exist before the forward pass")
                grad_input = grad.new_empty(grad.shape[0], stack.in_features) if needs_input_grad else None
                native_calls.append(_make_native_call(stack, mask, grad, grad_input, True, cache, frozen))
                ctx.workspace.release_buffer(cache)
            grad_inputs.append(grad_input)
        extension.run_mlp_backward(calls=native_calls, thread_count=torch.get_num_threads())
        return None, None, None, None, *grad_inputs


def _make_native_call(
    stack: LayerStack,
    mask: Tensor | None,
    source: Tensor,
    target: Tensor | None,
    is_backward: bool,
    cache: Tensor | None,
    frozen: bool,
    seed: int = 0,
) -> Any:
    row_count = source.shape[0]
    source_width, target_width = (stack.in_features, stack.out_features)[:: -1 if is_backward else 1]
    return extension.MlpCall(
        mlp=_get_native_mlp(stack),
        row_count=row_count,
        mask=get_address("mask", mask, row_count, torch.bool),
        source=get_address("x", source, row_count * source_width),
        target=get_address("output", target, row_count * target_width),
        cache=0 if cache is None else cache.data_ptr(),
        frozen=frozen,
        seed=seed,
    )


def _get_native_mlp(stack: LayerStack) -> Any:
    if stack.native is None:
        native_layers, aliases, in_features = [], [], stack.in_features
        for layer in stack.layers:
            out_features = layer.weight.shape[0]
            addresses = {"running": get_address("running", layer.running, 2 * out_features)}
            sizes = {"weight": out_features * in_features, "scale": out_features, "shift": out_features}
            for name, size in sizes.items():
                parameter = getattr(layer, name)
                grad = None if parameter is None else parameter.grad
                addresses[name] = get_address(name, parameter, size)
                addresses[f"grad_{name}"] = get_address(f"{name}.grad", grad, size)
                aliases += [tensor.detach() for tensor in (parameter, grad) if tensor is not None]
            native_layers.append(
                extension.Layer(
                    in_features=in_features,
                    out_features=out_features,
                    activate=layer.activate,
                    dropout=layer.dropout,
                    **addresses,
                )
            )
            in_features = out_features
        # The aliases keep the addressed memory alive, even if a parameter is rebound.
        stack.native = extension.Mlp(layers=native_layers, momentum=MOMENTUM, epsilon=EPSILON), aliases
    return stack.native[0]
