"""The loss on fused Triton kernels, for CUDA and ROCm devices and for Triton's interpreter."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import triton
from torch import Tensor

from divide_fast.kernels import loss, tiles
from divide_fast.kernels.affinity import compute_affinity, compute_power
from divide_fast.kernels.cost_model import plan_walk, select_precision
from divide_fast.kernels.launch_cache import Results, replay
from divide_fast.kernels.nearest import run_nearest_search
from divide_fast.kernels.pack import pack
from divide_fast.kernels.walk import WalkWeights
from divide_fast.ops import torch_backend
from divide_fast.ops.kernel_check import find_kernel_fault
from divide_fast.ops.protocol import (
    AffinityMatmul,
    ContrastiveInputs,
    ContrastiveOutput,
    ForwardOutput,
    LossInputs,
    NeedsGrad,
    Walk,
    get_forced_strategy,
)

ACCEPTS_TENSOR_SCALARS = True

_INTERPRETED = triton.knobs.runtime.interpret  # Triton reads this once, as each kernel is defined
_TOLERANCE = 1e-3
# A replay holds all of a call's buffers at once. Beyond this, the kernels outlast the Python that launches them.
_MAX_REPLAYED_ROWS = 16384
_TYPICAL_STEPS = 5


def _run(function: Callable[..., Results], rows: Tensor, /, **arguments: Any) -> Any:
    """Run one of the functions of `kernels.loss` on the device of `rows`."""
    with torch.cuda.device_of(rows):
        return replay(function, **arguments) if len(rows) <= _MAX_REPLAYED_ROWS else function(**arguments)


def _make_contiguous(mask: Tensor | None) -> Tensor | None:
    return None if mask is None else mask.contiguous()


def _clamp_sigma(sigma: float | Tensor) -> float | Tensor:
    """Keep a float finite and nonzero in fp32."""
    return sigma if isinstance(sigma, Tensor) else min(max(sigma, 1e-30), 1e30)


def _has_fp32(query: Tensor, key: Tensor | None) -> bool:
    """The negatives do not count: a memory bank in fp32 holds rows that were computed in the dtype of the keys."""
    return query.dtype is torch.float32 or (key is not None and key.dtype is torch.float32)


def _get_arguments(inputs: LossInputs) -> dict[str, Any]:
    """Return the arguments that the forward and the backward pass share."""
    gpu, (n, d), plan = tiles.get_hardware(inputs.key.device), inputs.key.shape, None
    is_fp32, strategy = _has_fp32(inputs.query, inputs.key), get_forced_strategy()
    if inputs.steps:
        graph_d = d if inputs.graph is None else inputs.graph.shape[1]
        plan = plan_walk(gpu, (n, d), graph_d, inputs.sigma, inputs.steps, is_fp32=is_fp32, strategy=strategy)
    return {
        "gpu": gpu,
        "precision": select_precision(is_fp32, inputs.temperature, n, d),
        "plan": plan,
        "query": inputs.query,
        "key": inputs.key,
        "graph": inputs.graph,
        "mask": _make_contiguous(inputs.mask),
        "negatives": inputs.negatives,
        "temperature": inputs.temperature,
        "sigma": _clamp_sigma(inputs.sigma),
        "alpha": inputs.alpha,
    }


def forward(inputs: LossInputs, compute_grads: bool, cache_for_backward: bool) -> ForwardOutput:
    arguments = _get_arguments(inputs)
    row_losses, query_row_grad, temperature_row_grad, lse, *weights = _run(
        loss.run_forward, inputs.key, **arguments, compute_grads=compute_grads, keep_weights=cache_for_backward
    )
    cache = (arguments["plan"], WalkWeights(*weights)) if cache_for_backward else None
    return ForwardOutput(row_losses, query_row_grad, temperature_row_grad, lse, cache)


def compute_key_grads(
    inputs: LossInputs, row_weights: Tensor, lse: Tensor, backward_cache: Any
) -> tuple[Tensor, Tensor | None]:
    arguments = _get_arguments(inputs)
    arguments["plan"], weights = backward_cache or (arguments["plan"], WalkWeights())
    key_grad, negatives_grad = _run(
        loss.run_key_backward,
        inputs.key,
        **arguments,
        **weights._asdict(),
        row_weights=row_weights,
        lse=lse.contiguous(),
    )
    return key_grad, negatives_grad


def compute_loss_and_grads(
    inputs: ContrastiveInputs, row_weights: float | Tensor | None, needs_grad: NeedsGrad
) -> ContrastiveOutput:
    scale, (n, d) = inputs.logit_scale, inputs.query.shape
    temperature = scale if isinstance(scale, Tensor) else 1 / scale  # a tensor's value does not matter
    results = _run(
        loss.run_contrastive_loss,
        inputs.query,
        **inputs._asdict() | {"mask": _make_contiguous(inputs.mask)},
        gpu=tiles.get_hardware(inputs.query.device),
        precision=select_precision(_has_fp32(inputs.query, inputs.key), temperature, n, d),
        row_weights=row_weights,
        needs_grad=needs_grad,
    )
    return ContrastiveOutput(*results)


def compute_transition_matrix(z: Tensor, sigma: float | Tensor, steps: int) -> Tensor:
    with torch.cuda.device_of(z):
        gpu, n = tiles.get_hardware(z.device), len(z)
        # Here each weight is seen on its own, and two more dots cost little beside the squaring.
        graph = pack(gpu, z, has_low=True, sigma=_clamp_sigma(sigma), allow_single=False)
        affinity = graph.high.new_empty((len(graph.keys), len(graph.keys)))
        compute_affinity(gpu, graph, graph.keys, affinity, graph.metadata.new_empty(len(graph.keys)))
        power = compute_power(gpu, affinity, steps)[:n, :n].float()
        return power.div_(power.sum(1, keepdim=True))


class _Graph:
    """Walks any vectors on the heat kernel of `z`, and keeps its weights from one walk to the next."""

    def __init__(self, z: Tensor, mask: Tensor | None, sigma: float | Tensor, **arguments: Any) -> None:
        self.z, self.weights = z, WalkWeights()
        self.arguments = arguments | {"z": z, "mask": _make_contiguous(mask), "sigma": _clamp_sigma(sigma)}

    def compute_displacement(self, x: Tensor, is_transposed: bool) -> Tensor:
        displacement, *weights = _run(
            loss.run_walk,
            self.z,
            **self.arguments,
            **self.weights._asdict(),
            x=x,
            max_abs=torch.linalg.vector_norm(x, torch.inf),
            is_transposed=is_transposed,
        )
        self.weights = WalkWeights(*weights) if weights else self.weights
        return displacement[: len(x), : x.shape[1]]


def make_walk(z: Tensor, mask: Tensor | None, sigma: float | Tensor, steps: int, feature_count: int) -> Walk:
    gpu, (n, graph_d) = tiles.get_hardware(z.device), z.shape
    is_fp32 = z.dtype is torch.float32
    plan = plan_walk(gpu, (n, feature_count), graph_d, sigma, steps, is_fp32=is_fp32, strategy=get_forced_strategy())
    return _Graph(z, mask, sigma, gpu=gpu, plan=plan, rows=None).compute_displacement


def make_affinity_matmul(
    z: Tensor, mask: Tensor | None, sigma: float | Tensor, start: int, stop: int
) -> AffinityMatmul:
    gpu, (n, d) = tiles.get_hardware(z.device), z.shape
    rows = gpu.pad_range(start, stop)
    # The walk's length and width are not known here: assume the default length and the graph's width.
    plan = plan_walk(
        gpu, (n, d), d, sigma, _TYPICAL_STEPS, is_fp32=True, strategy=get_forced_strategy(), row_count=len(rows)
    )
    # The caller walks x itself, not its displacement, so each step needs both of its parts.
    plan = plan._replace(
        steps=1, strategy="streaming" if plan.strategy == "streaming" else "cached", split_vectors=True
    )
    graph = _Graph(z, mask, sigma, gpu=gpu, plan=plan, rows=rows)

    def multiply(x: Tensor) -> tuple[Tensor, Tensor]:
        displacement = graph.compute_displacement(x, False)[start:stop]
        assert graph.weights.row_sums is not None
        row_sums = graph.weights.row_sums[start:stop, None]
        return torch.addcmul(row_sums * x[start:stop], displacement, row_sums + 1), row_sums[:, 0].clone()

    return multiply


def find_nearest_rows(z: Tensor, mask: Tensor | None, start: int, stop: int) -> Tensor:
    gpu = tiles.get_hardware(z.device)
    rows = gpu.pad_range(start, stop)
    nearest = z.new_full((len(rows),), torch.iinfo(torch.int64).max, dtype=torch.int64)
    _run(run_nearest_search, z, gpu=gpu, z=z, mask=_make_contiguous(mask), rows=rows, nearest=nearest)
    return (nearest[start - rows.start : stop - rows.start] & 0xFFFFFFFF).clamp_max_(len(z) - 1)


def get_unavailable_reason(device: torch.device) -> str | None:
    if device.type != "cuda":
        usable = device.type == "cpu" and _INTERPRETED
        return None if usable else "it needs a CUDA or ROCm device, or TRITON_INTERPRET=1 on the CPU"
    if torch.cuda.is_current_stream_capturing():
        # Raised, not returned: the answer would be remembered for the device.
        raise RuntimeError("call the loss once before capturing it in a CUDA graph: its first use runs a check")
    return self_check(device)


@torch.no_grad()
def self_check(device: torch.device) -> str | None:
    """Compare the kernels with the PyTorch back end on small inputs. Returns what went wrong, if anything."""
    generator = torch.Generator("cpu").manual_seed(0)
    noise = torch.randn((3, 2200, 192), generator=generator, dtype=torch.float32, device="cpu").to(device)
    key = noise[0, :5].repeat(440, 1) + 0.25 * noise[1]
    query, weights, mask = key + noise[2], noise[:1, :530, 0], noise[1, :256, 0] > -1

    def compute_results(backend: Any, convert: Callable[[Tensor], Tensor]) -> dict[str, Tensor]:
        """The default loss runs on the fused kernels, and a wide symmetric one on library matmuls."""

        def make_inputs(query: Tensor, key: Tensor, mask: Tensor | None = None) -> LossInputs:
            return LossInputs(
                convert(query.contiguous()), convert(key.contiguous()), None, mask, None, 0.5, 0.1, 5, 0.5
            )

        inputs = make_inputs(query[None, :530, :128], key[:530, :128])
        output = backend.forward(inputs, True, True)
        wide_inputs = ContrastiveInputs(convert(query[:300]), convert(key[:300]), None, None, None, None, 2.0, True)
        # The estimators' default call: two query sets, a mask, bf16, and so few rows that every product is split.
        fit_inputs = make_inputs(query[:512, :64].unflatten(0, (2, 256)).bfloat16(), key[:256, :64].bfloat16(), mask)
        results = {
            "loss": output.loss,
            "query gradient": output.query_row_grad,
            "key gradient": backend.compute_key_grads(inputs, convert(weights), output.lse, output.backward_cache)[0],
            "symmetric key gradient": backend.compute_loss_and_grads(wide_inputs, 1.0, NeedsGrad(True, True)).key_grad,
            "masked batch's query gradient": backend.forward(fit_inputs, True, False).query_row_grad,
        }
        if tiles.get_hardware(device).architecture == 90:  # a larger batch has other tiles, and tensor descriptors
            inputs = make_inputs(query[None, :, :128], key[:, :128])
            results["larger batch's query gradient"] = backend.forward(inputs, True, False).query_row_grad
        return results

    def compute_actual() -> dict[str, Tensor]:
        compute_results(sys.modules[__name__], torch.clone)  # so that the next call replays it
        return compute_results(sys.modules[__name__], torch.clone)

    # In float64, so that the caller's TF32 settings cannot blur the comparison.
    return find_kernel_fault(compute_actual, compute_results(torch_backend, Tensor.double), _TOLERANCE)
