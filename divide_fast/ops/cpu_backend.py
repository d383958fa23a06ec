"""The C++ back end: passes the addresses of contiguous tensors to the kernels in csrc/loss."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from divide_fast.native import extension
from divide_fast.ops.protocol import (
    SMALL_SIGMA,
    STRATEGIES,
    AffinityMatmul,
    ContrastiveInputs,
    ContrastiveOutput,
    ForwardOutput,
    LossInputs,
    NeedsGrad,
    Walk,
    get_forced_strategy,
)

# The values of `Strategy` in csrc/loss/loss.h.
_STRATEGY_CODES = {name: code for code, name in enumerate((None, *STRATEGIES, "partial_cache", "sparse"))}
_MAX_CACHED_ENTRIES = 2**26  # of one rank's heat kernel, between steps


class _ArgumentConverter:
    """Converts tensors to kernel arguments, and holds a reference to every copy that it makes."""

    def __init__(self) -> None:
        self._tensors: list[Tensor] = []

    def to_address(self, x: Tensor | None) -> int:
        if x is None:
            return 0
        x = x.resolve_neg().contiguous()
        self._tensors.append(x)
        return x.data_ptr()

    def to_matrix(self, x: Tensor | None) -> tuple[int, int, int, bool]:
        """Return the fields of `InputMatrix`: address, row count, feature count, and whether it is bf16."""
        if x is None:
            return 0, 0, 0, False
        dtype, feature_count = x.dtype, x.shape[-1]
        address = self.to_address(x.float() if dtype is torch.float16 else x)
        return address, x.numel() // feature_count, feature_count, dtype is torch.bfloat16

    def to_loss_arguments(self, inputs: LossInputs) -> dict[str, Any]:
        """Return the arguments that `compute_forward` and `compute_key_grads` share."""
        return {
            "query": self.to_matrix(inputs.query),
            "key": self.to_matrix(inputs.key),
            "graph": self.to_matrix(inputs.graph),
            "negatives": self.to_matrix(inputs.negatives),
            "mask": self.to_address(inputs.mask),
            "temperature": float(inputs.temperature),
            "alpha": float(inputs.alpha),
            "walk": _make_walk_settings(float(inputs.sigma), inputs.steps, get_forced_strategy()),
            "thread_count": torch.get_num_threads(),
        }


@lru_cache(maxsize=16)
def _make_walk_settings(sigma: float, steps: int, strategy: str | None) -> Any:
    return extension.WalkSettings(
        sigma=sigma, exact_distances=sigma < SMALL_SIGMA, steps=steps, strategy=_STRATEGY_CODES[strategy]
    )


def _allocate(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=torch.float32, device="cpu")


def _get_address(output: Tensor | None) -> int:
    return 0 if output is None else output.data_ptr()


def instruction_set() -> str:
    return extension.current_isa()


def get_unavailable_reason(device: torch.device) -> str | None:
    if extension is None:
        return "the C++ kernels were not built; install a C++20 compiler, then reinstall divide-fast"
    return None if device.type == "cpu" else "it takes CPU tensors only"


def forward(inputs: LossInputs, compute_grads: bool, cache_for_backward: bool) -> ForwardOutput:
    converter, (set_count, row_count, feature_count) = _ArgumentConverter(), inputs.query.shape
    loss = _allocate(set_count, row_count)
    output = ForwardOutput(
        loss=loss,
        query_row_grad=_allocate(set_count, row_count, feature_count) if compute_grads else None,
        temperature_row_grad=torch.empty_like(loss) if compute_grads else None,
        lse=torch.empty_like(loss) if compute_grads else None,
        mean_loss=_allocate(),
    )
    extension.compute_forward(
        **converter.to_loss_arguments(inputs),
        loss=_get_address(output.loss),
        query_row_grad=_get_address(output.query_row_grad),
        temperature_row_grad=_get_address(output.temperature_row_grad),
        lse=_get_address(output.lse),
        mean_loss=_get_address(output.mean_loss),
    )
    return output


def compute_key_grads(
    inputs: LossInputs, weights: Tensor, lse: Tensor, backward_cache: Any
) -> tuple[Tensor, Tensor | None]:
    converter = _ArgumentConverter()
    key_grad = _allocate(*inputs.key.shape)
    negatives_grad = None if inputs.negatives is None else _allocate(*inputs.negatives.shape)
    extension.compute_key_grads(
        **converter.to_loss_arguments(inputs),
        weights=converter.to_address(weights.float()),
        lse=converter.to_address(lse.float()),
        key_grad=_get_address(key_grad),
        negatives_grad=_get_address(negatives_grad),
    )
    return key_grad, negatives_grad


def compute_loss_and_grads(
    inputs: ContrastiveInputs, row_weights: float | Tensor | None, needs_grad: NeedsGrad
) -> ContrastiveOutput:
    def allocate_grad(x: Tensor | None, is_needed: bool) -> Tensor | None:
        return _allocate(*x.shape) if x is not None and is_needed else None

    converter = _ArgumentConverter()
    output = ContrastiveOutput(
        loss=_allocate(len(inputs.query)) if row_weights is None else _allocate(),
        query_grad=allocate_grad(inputs.query, needs_grad.query),
        key_grad=allocate_grad(inputs.key, needs_grad.key),
        negatives_grad=allocate_grad(inputs.negatives, needs_grad.negatives),
        logit_scale_grad=_allocate() if needs_grad.logit_scale else None,
    )
    extension.compute_loss_and_grads(
        query=converter.to_matrix(inputs.query),
        key=converter.to_matrix(inputs.key),
        negatives=converter.to_matrix(inputs.negatives),
        mask=converter.to_address(inputs.mask),
        labels=converter.to_address(inputs.labels),
        positive_counts=converter.to_address(inputs.positive_counts),
        row_weights=converter.to_address(row_weights.float() if isinstance(row_weights, Tensor) else None),
        loss_weight=1.0 if row_weights is None or isinstance(row_weights, Tensor) else row_weights,
        logit_scale=float(inputs.logit_scale),
        symmetric=inputs.symmetric,
        batch_negatives=inputs.batch_negatives,
        partial_cache=get_forced_strategy() == "streaming",
        thread_count=torch.get_num_threads(),
        row_losses=_get_address(output.loss if row_weights is None else None),
        loss=_get_address(None if row_weights is None else output.loss),
        query_grad=_get_address(output.query_grad),
        key_grad=_get_address(output.key_grad),
        negatives_grad=_get_address(output.negatives_grad),
        logit_scale_grad=_get_address(output.logit_scale_grad),
    )
    return output


def make_walk(z: Tensor, mask: Tensor | None, sigma: float | Tensor, steps: int, feature_count: int) -> Walk:
    settings = _make_walk_settings(float(sigma), steps, get_forced_strategy())

    def compute_displacement(x: Tensor, transposed: bool) -> Tensor:
        converter, result = _ArgumentConverter(), _allocate(*x.shape)
        extension.compute_displacement(
            z=converter.to_matrix(z),
            x=converter.to_matrix(x),
            mask=converter.to_address(mask),
            walk=settings,
            transposed=transposed,
            result=_get_address(result),
            thread_count=torch.get_num_threads(),
        )
        return result

    return compute_displacement


def find_nearest_rows(z: Tensor, mask: Tensor | None, start: int, stop: int) -> Tensor:
    converter, indices = _ArgumentConverter(), torch.empty(stop - start, dtype=torch.int64, device="cpu")
    extension.find_nearest_rows(
        z=converter.to_matrix(z),
        mask=converter.to_address(mask),
        start=start,
        stop=stop,
        result=_get_address(indices),
        thread_count=torch.get_num_threads(),
    )
    return indices


def compute_transition_matrix(z: Tensor, sigma: float, steps: int) -> Tensor:
    converter, result = _ArgumentConverter(), _allocate(len(z), len(z))
    extension.compute_transition_matrix(
        z=converter.to_matrix(z),
        walk=_make_walk_settings(float(sigma), steps, get_forced_strategy()),
        result=_get_address(result),
        thread_count=torch.get_num_threads(),
    )
    return result


def make_affinity_matmul(
    z: Tensor, mask: Tensor | None, sigma: float | Tensor, start: int, stop: int
) -> AffinityMatmul:
    strategy = get_forced_strategy()
    cache_size = extension.get_affinity_cache_size(column_count=len(z), row_count=stop - start)
    use_cache = strategy == "cached" or (strategy is None and cache_size <= _MAX_CACHED_ENTRIES)
    cache = _allocate(cache_size) if use_cache else None
    sums, cache_filled = _allocate(stop - start), False

    def multiply_affinity(x: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal cache_filled
        converter, product = _ArgumentConverter(), _allocate(stop - start, x.shape[1])
        extension.multiply_affinity(
            z=converter.to_matrix(z),
            x=converter.to_matrix(x),
            mask=converter.to_address(mask),
            walk=_make_walk_settings(float(sigma), 1, strategy),
            start=start,
            stop=stop,
            cache=_get_address(cache),
            cache_filled=cache_filled,
            product=_get_address(product),
            sums=_get_address(sums),
            thread_count=torch.get_num_threads(),
        )
        cache_filled = use_cache
        return product, sums

    return multiply_affinity
