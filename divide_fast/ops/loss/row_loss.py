"""The loss in one direction with its walk, as an autograd function and as `torch.ops.divide_fast.random_walk_loss`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from divide_fast.ops.dispatch import select_backend
from divide_fast.ops.loss.autograd import Grads, is_traced, register_operator, run_once_differentiable
from divide_fast.ops.loss.checks import BACKENDS, check_choice, check_steps, check_tensors
from divide_fast.ops.loss.scalars import join_scalar, read_scalar, split_scalar
from divide_fast.ops.protocol import Backend, ForwardOutput, LossInputs, NeedsGrad, get_result_dtype
from divide_fast.ops.rows import multiply_by_scalar
from divide_fast.ops.tensors import reduce_rows

_QUERY_GRAD_ONLY = NeedsGrad(query=True)


def compute_row_loss(inputs: LossInputs, reduction: str, backend: str, use_operator: bool) -> Tensor:
    """Compute the reduced loss of checked inputs within one process."""
    differentiable = inputs.query, inputs.key, inputs.negatives, inputs.temperature
    is_recording = torch.is_grad_enabled()
    if not use_operator:
        return _EagerRowLoss.apply(*differentiable, (inputs, backend, reduction, is_recording))
    compute_grads = is_recording and any(isinstance(x, Tensor) and x.requires_grad for x in differentiable)
    losses = torch.ops.divide_fast.random_walk_loss(*OperatorArguments.from_inputs(inputs, backend, compute_grads))[0]
    return reduce_rows(losses, inputs.mask, reduction)[0]


def _select_backend(inputs: LossInputs, backend: str) -> Backend:
    dtype = get_result_dtype(inputs.query, inputs.key, inputs.graph, inputs.negatives)
    return select_backend(backend, inputs.key.device, dtype)


def _save_for_backward(ctx: Any, inputs: LossInputs, output: ForwardOutput, save_negatives: bool) -> None:
    temperature, ctx.temperature = split_scalar(inputs.temperature)
    sigma, ctx.sigma = split_scalar(inputs.sigma)
    alpha, ctx.alpha = split_scalar(inputs.alpha)
    ctx.steps = inputs.steps
    # Given the log-sum-exp, a frozen queue is not read again, so its owner may overwrite it before backward.
    negatives = inputs.negatives if save_negatives else None
    tensors = inputs.query, inputs.key, inputs.graph, inputs.mask, negatives, temperature, sigma, alpha
    ctx.save_for_backward(*tensors, output.query_row_grad, output.temperature_row_grad, output.lse)


def _is_host_scalar(x: Tensor) -> bool:
    """Return whether `x.item()` is immediate. The gradients of a vectorized Jacobian have no storage to read."""
    return not x.ndim and x.is_cpu and torch._C._has_storage(x)


def _compute_input_grads(ctx: Any, grad_output: Tensor, backward_cache: Any, use_operator: bool) -> Grads:
    """Return the gradients in the order of `NeedsGrad`, given one `grad_output` for all rows or one for each."""
    query, key, graph, mask, negatives, temperature, sigma, alpha, *row_results = ctx.saved_tensors
    needs_grad = ctx.needs_grad

    def restore_inputs() -> LossInputs:
        # The negatives, which may be absent here, can have been the only float64 input.
        promoted_query = query.double() if row_results[-1].dtype is torch.float64 else query
        settings = join_scalar(temperature, ctx.temperature), join_scalar(sigma, ctx.sigma), ctx.steps
        return LossInputs(promoted_query, key, graph, mask, negatives, *settings, join_scalar(alpha, ctx.alpha))

    def compute_key_grads(weights: Tensor, lse: Tensor) -> tuple[Tensor, Tensor | None]:
        inputs = restore_inputs()
        if use_operator:
            arguments = OperatorArguments.from_inputs(inputs, ctx.backend, True)
            return torch.ops.divide_fast.compute_key_grads(weights, lse, *arguments)
        return _select_backend(inputs, ctx.backend).compute_key_grads(inputs, weights, lse, backward_cache)

    def backward() -> Grads:
        if ctx.has_row_grads:
            query_row_grad, temperature_row_grad, lse = row_results
        else:  # the forward pass was traced on inputs that required no gradient
            arguments = OperatorArguments.from_inputs(restore_inputs(), ctx.backend, True)
            _, query_row_grad, temperature_row_grad, lse = torch.ops.divide_fast.random_walk_loss(*arguments)
        if needs_grad == _QUERY_GRAD_ONLY and not use_operator and _is_host_scalar(grad_output):
            return multiply_by_scalar(query_row_grad, grad_output.item() / float(ctx.divisor)), None, None, None
        if grad_output.ndim:
            weights = grad_output if mask is None else grad_output.where(mask, 0)
            weight_column = weights.unsqueeze(-1)
        else:
            weights = weight_column = grad_output / ctx.divisor
        key_grad = negatives_grad = None
        if needs_grad.key or needs_grad.negatives:
            key_grad, negatives_grad = compute_key_grads(weights.expand_as(lse), lse)
        return (
            query_row_grad * weight_column if needs_grad.query else None,
            key_grad if needs_grad.key else None,
            negatives_grad if needs_grad.negatives else None,
            (temperature_row_grad * weights).sum() if needs_grad.logit_scale else None,
        )

    return run_once_differentiable(backward, (grad_output, query, key, negatives, temperature))


class _EagerRowLoss(torch.autograd.Function):
    """The loss and its reduction as one node. It skips the dispatcher, whose cost shows on small batches.

    The arguments are the differentiable fields of the inputs, in the order of `NeedsGrad`, then the call itself.
    """

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, negatives: Any, temperature: Any, call: Any) -> Tensor:
        inputs, backend, reduction, is_recording = call
        needs_grad = NeedsGrad._make(ctx.needs_input_grad[:-1])
        compute_grads = is_recording and any(needs_grad)
        cache_for_backward = compute_grads and (needs_grad.key or needs_grad.negatives)
        output = _select_backend(inputs, backend).forward(inputs, compute_grads, cache_for_backward)
        if reduction == "mean" and inputs.mask is None and output.mean_loss is not None:
            loss, ctx.divisor = output.mean_loss, output.loss.numel()
        else:
            loss, ctx.divisor = reduce_rows(output.loss, inputs.mask, reduction)
        if compute_grads:
            _save_for_backward(ctx, inputs, output, needs_grad.negatives)
            ctx.needs_grad, ctx.backend, ctx.has_row_grads = needs_grad, backend, True
            ctx.backward_cache = output.backward_cache
        return loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        # A loss that is kept for logging must not keep an n x n matrix alive.
        backward_cache, ctx.backward_cache = ctx.backward_cache, None
        return *_compute_input_grads(ctx, grad_output, backward_cache, is_traced(grad_output)), None


class OperatorArguments(NamedTuple):
    """`LossInputs` as an operator's arguments. A setting's tensor, if given, overrides its float."""

    query: Tensor
    key: Tensor
    graph: Tensor | None
    mask: Tensor | None
    negatives: Tensor | None
    temperature: Tensor | None
    fixed_temperature: float
    sigma: float
    steps: int
    alpha: float
    backend: str
    compute_grads: bool
    sigma_tensor: Tensor | None = None
    alpha_tensor: Tensor | None = None

    @staticmethod
    def from_inputs(inputs: LossInputs, backend: str, compute_grads: bool) -> "OperatorArguments":
        temperature, fixed_temperature = split_scalar(inputs.temperature)
        (sigma_tensor, sigma), (alpha_tensor, alpha) = split_scalar(inputs.sigma), split_scalar(inputs.alpha)
        tensors = inputs.query, inputs.key, inputs.graph, inputs.mask, inputs.negatives
        settings = temperature, fixed_temperature, sigma, inputs.steps, alpha
        return OperatorArguments(*tensors, *settings, backend, compute_grads, sigma_tensor, alpha_tensor)

    def to_inputs(self) -> LossInputs:
        return LossInputs(
            query=self.query,
            key=self.key,
            graph=self.graph,
            mask=self.mask,
            negatives=self.negatives,
            temperature=join_scalar(self.temperature, self.fixed_temperature),
            sigma=join_scalar(self.sigma_tensor, self.sigma),
            steps=self.steps,
            alpha=join_scalar(self.alpha_tensor, self.alpha),
        )

    def to_checked_inputs(self) -> LossInputs:
        """Check the arguments again, since anyone can call an operator and the kernels trust their shapes."""
        inputs, negatives = self.to_inputs(), self.negatives
        check_tensors(self.query, self.key, self.graph, self.mask, negatives)
        check_steps(self.steps)
        check_choice("backend", self.backend, BACKENDS)
        if self.query.ndim != 3 or not len(self.key) or (negatives is not None and not len(negatives)):
            raise ValueError("query must have shape (m, n, d) with n >= 1, and negatives must be None or have rows")
        return inputs._replace(
            temperature=read_scalar("temperature", inputs.temperature, self.key.device),
            sigma=read_scalar("sigma", inputs.sigma, self.key.device),
            alpha=read_scalar("alpha", inputs.alpha, self.key.device),
        )


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = OperatorArguments(*arguments)
    inputs = call.to_checked_inputs()
    output = _select_backend(inputs, call.backend).forward(inputs, call.compute_grads, False)
    results = output.loss, output.query_row_grad, output.temperature_row_grad, output.lse
    return tuple(output.loss.new_empty(0) if result is None else result for result in results)


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = OperatorArguments(*arguments)
    rows, dtype = call.query.shape[:2], get_result_dtype(call.query, call.key, call.graph, call.negatives)
    shapes = (rows, call.query.shape, rows, rows) if call.compute_grads else (rows, 0, 0, 0)
    return tuple(call.query.new_empty(shape, dtype=dtype) for shape in shapes)


def _run_key_grads(weights: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = OperatorArguments(*arguments)
    inputs = call.to_checked_inputs()
    if not weights.shape == lse.shape == call.query.shape[:2] or not weights.device == lse.device == call.key.device:
        raise ValueError("weights and lse must have one entry per query row, on the device of query")
    key_grad, negatives_grad = _select_backend(inputs, call.backend).compute_key_grads(inputs, weights, lse, None)
    return key_grad, key_grad.new_empty(0) if negatives_grad is None else negatives_grad


def _fake_key_grads(weights: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, Tensor]:
    call = OperatorArguments(*arguments)
    return lse.new_empty(call.key.shape), lse.new_empty(0 if call.negatives is None else call.negatives.shape)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call = OperatorArguments(*inputs)
    differentiable = call.query, call.key, call.negatives, call.temperature
    ctx.needs_grad = NeedsGrad._make(x is not None and x.requires_grad for x in differentiable)
    ctx.backend, ctx.has_row_grads = call.backend, call.compute_grads
    save_negatives = ctx.needs_grad.negatives or not call.compute_grads
    _save_for_backward(ctx, call.to_inputs(), ForwardOutput(*output), save_negatives)
    ctx.mark_non_differentiable(*output[1:])


def _run_backward(ctx: Any, grad_output: Tensor, *unused: Tensor) -> Grads:
    grads = _compute_input_grads(ctx, grad_output, None, True)
    grads_by_name = dict(zip(("query", "key", "negatives", "temperature"), grads, strict=True))
    return tuple(map(grads_by_name.get, OperatorArguments._fields[: len(ctx.needs_input_grad)]))


# Exported programs store these names and this order, so `compute_grads` stays `slopes` and additions need defaults.
_ARGUMENTS = (
    "Tensor query, Tensor key, Tensor? graph, Tensor? mask, Tensor? negatives, Tensor? temperature, "
    "float fixed_temperature, float sigma, SymInt steps, float alpha, str backend, bool slopes, "
    "Tensor? sigma_tensor=None, Tensor? alpha_tensor=None"
)
register_operator(
    "random_walk_loss",
    f"({_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    _run_backward,
    _setup_context,
)
register_operator(
    "compute_key_grads",
    f"(Tensor weights, Tensor lse, {_ARGUMENTS}) -> (Tensor, Tensor)",
    _run_key_grads,
    _fake_key_grads,
)
