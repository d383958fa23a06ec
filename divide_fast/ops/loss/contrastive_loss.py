"""The loss without a walk, as an autograd function and as `torch.ops.divide_fast.contrastive_loss`.

A reduced loss computes its gradients in the forward pass, and backward only scales them. Row losses get their weights
in backward, which therefore computes the scores again.
"""

from itertools import compress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from divide_fast.ops.dispatch import select_backend
from divide_fast.ops.loss.autograd import Grads, is_traced, register_operator, run_once_differentiable
from divide_fast.ops.loss.checks import BACKENDS, REDUCTIONS, check_choice, check_row_vector, check_tensors
from divide_fast.ops.loss.scalars import join_scalar, read_scalar, split_scalar
from divide_fast.ops.protocol import ContrastiveInputs, ContrastiveOutput, NeedsGrad, get_result_dtype

_NO_GRADS = NeedsGrad()


class Reduction(NamedTuple):
    """How row losses become the result."""

    name: str
    weights: Tensor | None = None  # if given, "mean" and "sum" both stand for the sum with these (n,) weights

    def apply(self, losses: Tensor) -> Tensor:
        if self.name == "none":
            return losses
        if self.weights is not None:
            return (losses * self.weights).sum()
        return losses.mean() if self.name == "mean" else losses.sum()


def compute_contrastive_loss(
    inputs: ContrastiveInputs, reduction: Reduction, backend: str, use_operator: bool
) -> Tensor:
    """Compute the reduced loss of checked inputs within one process."""
    differentiable = inputs.query, inputs.key, inputs.negatives, inputs.logit_scale
    compute_grads = torch.is_grad_enabled() and reduction.name != "none"
    if not use_operator:
        return _EagerContrastiveLoss.apply(*differentiable, (inputs, reduction, backend, compute_grads))
    needs_grad = NeedsGrad(*[compute_grads and isinstance(x, Tensor) and x.requires_grad for x in differentiable])
    return _call_operator(inputs, reduction, backend, needs_grad).loss


def _call_backend(
    inputs: ContrastiveInputs, reduction: Reduction, backend: str, needs_grad: NeedsGrad
) -> ContrastiveOutput:
    row_weights: float | Tensor | None = reduction.weights
    if row_weights is None and reduction.name != "none":
        row_weights = 1 / inputs.query.shape[0] if reduction.name == "mean" else 1.0
    dtype = get_result_dtype(inputs.query, inputs.key, inputs.negatives)
    return select_backend(backend, inputs.query.device, dtype).compute_loss_and_grads(inputs, row_weights, needs_grad)


def _call_operator(
    inputs: ContrastiveInputs, reduction: Reduction, backend: str, needs_grad: NeedsGrad
) -> ContrastiveOutput:
    arguments = OperatorArguments.from_inputs(inputs, reduction, backend, needs_grad)
    return ContrastiveOutput(*torch.ops.divide_fast.contrastive_loss(*arguments))


def _save_for_backward(
    ctx: Any, inputs: ContrastiveInputs, reduction: Reduction, output: ContrastiveOutput, has_grads: bool
) -> None:
    ctx.has_grads = has_grads
    query, key, negatives, mask, labels, positive_counts, logit_scale, symmetric, batch_negatives = inputs
    if has_grads:
        # The inputs only tie the gradients to the graph, so the owner of a frozen queue may overwrite it.
        differentiable = zip((query, key, negatives, logit_scale), ctx.needs_grad, strict=True)
        ctx.save_for_backward(*output[1:], *[x for x, is_needed in differentiable if is_needed])
    else:
        scale_tensor, ctx.logit_scale = split_scalar(logit_scale)
        ctx.save_for_backward(query, key, negatives, mask, labels, positive_counts, scale_tensor, reduction.weights)
        ctx.options, ctx.reduction_name = (symmetric, batch_negatives), reduction.name


def _compute_input_grads(ctx: Any, grad_output: Tensor, use_operator: bool) -> Grads:
    """Return the gradients in the order of `NeedsGrad`."""
    saved_tensors, needs_grad = ctx.saved_tensors, ctx.needs_grad

    def recompute_grads() -> Grads:
        query, key, negatives, mask, labels, positive_counts, scale_tensor, weights = saved_tensors
        logit_scale = join_scalar(scale_tensor, ctx.logit_scale)
        inputs = ContrastiveInputs(query, key, negatives, mask, labels, positive_counts, logit_scale, *ctx.options)
        reduction = Reduction(ctx.reduction_name, weights)
        if grad_output.ndim:
            reduction = Reduction("sum", (grad_output if mask is None else grad_output.where(mask, 0)).contiguous())
        return (_call_operator if use_operator else _call_backend)(inputs, reduction, ctx.backend, needs_grad)[1:]

    def backward() -> Grads:
        grads: Any = saved_tensors[: len(needs_grad)] if ctx.has_grads else recompute_grads()
        grads = list(compress(grads, needs_grad))
        scaled_grads = iter(grads if grad_output.ndim else torch._foreach_mul(grads, grad_output))
        return tuple(next(scaled_grads) if is_needed else None for is_needed in needs_grad)

    return run_once_differentiable(backward, (grad_output, *saved_tensors))


class _EagerContrastiveLoss(torch.autograd.Function):
    """Takes the differentiable fields of the inputs, in the order of `NeedsGrad`, then the call itself."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Any, negatives: Any, logit_scale: Any, call: Any) -> Tensor:
        inputs, reduction, ctx.backend, compute_grads = call
        ctx.needs_grad = needs_grad = NeedsGrad._make(ctx.needs_input_grad[:-1])
        output = _call_backend(inputs, reduction, ctx.backend, needs_grad if compute_grads else _NO_GRADS)
        _save_for_backward(ctx, inputs, reduction, output, compute_grads)
        return output.loss

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> Grads:
        return *_compute_input_grads(ctx, grad_output, not ctx.has_grads and is_traced(grad_output)), None


class OperatorArguments(NamedTuple):
    """`ContrastiveInputs` and its `Reduction` as an operator's arguments."""

    query: Tensor
    key: Tensor | None
    negatives: Tensor | None
    logit_scale: Tensor | None  # overrides `fixed_logit_scale`
    fixed_logit_scale: float
    mask: Tensor | None
    labels: Tensor | None
    positive_counts: Tensor | None
    symmetric: bool
    batch_negatives: bool
    reduction: str
    row_weights: Tensor | None
    backend: str
    needs_grad: list[bool]

    @staticmethod
    def from_inputs(
        inputs: ContrastiveInputs, reduction: Reduction, backend: str, needs_grad: NeedsGrad
    ) -> "OperatorArguments":
        query, key, negatives, mask, labels, positive_counts, logit_scale, symmetric, batch_negatives = inputs
        scale_tensor, fixed_scale = split_scalar(logit_scale)
        options = mask, labels, positive_counts, symmetric, batch_negatives, reduction.name, reduction.weights
        return OperatorArguments(query, key, negatives, scale_tensor, fixed_scale, *options, backend, list(needs_grad))

    def to_inputs(self) -> ContrastiveInputs:
        tensors = self.query, self.key, self.negatives, self.mask, self.labels, self.positive_counts
        logit_scale = join_scalar(self.logit_scale, self.fixed_logit_scale)
        return ContrastiveInputs(*tensors, logit_scale, self.symmetric, self.batch_negatives)

    def get_differentiable_inputs(self) -> tuple[Tensor | None, ...]:
        return self.query, self.key, self.negatives, self.logit_scale

    def get_grad_dtype(self, x: Tensor | None) -> torch.dtype:
        is_bfloat16_matrix = x is not None and x.ndim == 2 and x.dtype is torch.bfloat16
        return torch.bfloat16 if is_bfloat16_matrix else get_result_dtype(self.query, self.key, self.negatives)

    def check(self) -> None:
        """Check the arguments again, since anyone can call an operator and the kernels trust them."""
        query, key, negatives, labels = self.query, self.key, self.negatives, self.labels
        check_tensors(query, key, None, self.mask, negatives)
        check_choice("reduction", self.reduction, REDUCTIONS)
        check_choice("backend", self.backend, BACKENDS)
        if query.ndim != 2 or not len(query) or (negatives is not None and not len(negatives)):
            raise ValueError("query must have shape (n, d) with n >= 1, and negatives must be None or have rows")
        vectors = {"labels": torch.int32, "positive_counts": torch.float32, "row_weights": self.get_grad_dtype(None)}
        for name, dtype in vectors.items():
            if (vector := getattr(self, name)) is not None:
                check_row_vector(name, vector, query)
                if vector.dtype is not dtype or not vector.is_contiguous():
                    raise TypeError(f"{name} must be a contiguous tensor of {dtype}, got {vector.dtype}")
        if labels is not None and labels.is_cpu and not 0 <= labels.min() <= labels.max() < len(query):
            raise ValueError(f"labels must lie in [0, {len(query)})")
        needed_inputs = zip(self.get_differentiable_inputs(), self.needs_grad, strict=True)
        if (
            (labels is None) != (self.positive_counts is None)
            or (key is None and (self.symmetric or (labels is None and len(query) % 2)))
            or not (self.batch_negatives or (key is not None and negatives is not None))
            or not (self.batch_negatives or (labels is None and not self.symmetric))
            or (self.reduction == "none" and (self.row_weights is not None or any(self.needs_grad)))
            or any(x is None and is_needed for x, is_needed in needed_inputs)
        ):
            raise ValueError("the arguments must be a combination that ContrastiveInputs describes")


def _run_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = OperatorArguments(*arguments)
    call.check()
    inputs = call.to_inputs()
    inputs = inputs._replace(logit_scale=read_scalar("logit_scale", inputs.logit_scale, call.query.device))
    reduction = Reduction(call.reduction, call.row_weights)
    loss, *grads = _call_backend(inputs, reduction, call.backend, NeedsGrad(*call.needs_grad))
    assert loss is not None
    return loss, *[
        loss.new_empty(0) if grad is None else grad.to(call.get_grad_dtype(x))
        for grad, x in zip(grads, call.get_differentiable_inputs(), strict=True)
    ]


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    call = OperatorArguments(*arguments)
    loss_shape = call.query.shape[:1] if call.reduction == "none" else ()
    loss = call.query.new_empty(loss_shape, dtype=call.get_grad_dtype(None))
    return loss, *[
        loss.new_empty(x.shape, dtype=call.get_grad_dtype(x)) if is_needed and x is not None else loss.new_empty(0)
        for x, is_needed in zip(call.get_differentiable_inputs(), call.needs_grad, strict=True)
    ]


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    call = OperatorArguments(*inputs)
    ctx.backend = call.backend
    ctx.needs_grad = NeedsGrad._make(x is not None and x.requires_grad for x in call.get_differentiable_inputs())
    # A traced program may run on inputs that require more gradients than those it was traced on.
    has_grads = all(
        was_computed >= is_needed for was_computed, is_needed in zip(call.needs_grad, ctx.needs_grad, strict=True)
    )
    reduction = Reduction(call.reduction, call.row_weights)
    _save_for_backward(ctx, call.to_inputs(), reduction, ContrastiveOutput(*output), has_grads)
    ctx.mark_non_differentiable(*output[1:])


def _run_backward(ctx: Any, grad_output: Tensor, *unused: Tensor) -> Grads:
    grads = _compute_input_grads(ctx, grad_output, True)
    return *grads, *[None] * (len(OperatorArguments._fields) - len(grads))


register_operator(
    "contrastive_loss",
    "(Tensor query, Tensor? key, Tensor? negatives, Tensor? logit_scale, float fixed_logit_scale, Tensor? mask, "
    "Tensor? labels, Tensor? positive_counts, bool symmetric, bool batch_negatives, str reduction, "
    "Tensor? row_weights, str backend, bool[] needs_grad) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
    _run_forward,
    _fake_forward,
    _run_backward,
    _setup_context,
)
