"""`sigma="auto"`: the width of the heat kernel from the distances between nearest neighbors."""

import torch
from torch import Tensor

from divide_fast.ops.dispatch import select_backend
from divide_fast.ops.loss.autograd import register_operator
from divide_fast.ops.loss.checks import BACKENDS, check_choice, check_embedding, check_tensors
from divide_fast.ops.protocol import get_result_dtype
from divide_fast.ops.tensors import normalize_with_inverse_norm

MIN_AUTO_SIGMA = 1e-6
MEDIAN_FRACTION = 0.25
MAX_DUPLICATE_DISTANCE = MIN_AUTO_SIGMA / MEDIAN_FRACTION  # a squared distance


def compute_nearest_distances(graph: Tensor, mask: Tensor | None, start: int, stop: int, backend: str) -> Tensor:
    """Return the squared distance of each of the rows start < stop to its nearest neighbor.

    It is infinite for a masked row, a zero row and a row with a duplicate, which say nothing about the scale.
    """
    dtype = get_result_dtype(graph)
    nearest_indices = select_backend(backend, graph.device, dtype).find_nearest_rows(graph, mask, start, stop)
    unit_rows, inverse_norm = normalize_with_inverse_norm(graph.to(dtype), mask)
    distances = unit_rows.index_select(0, nearest_indices).sub_(unit_rows[start:stop]).square_().sum(1)
    return distances.where((distances > MAX_DUPLICATE_DISTANCE) & (inverse_norm[start:stop, 0] > 0), torch.inf)


def compute_sigma_from_distances(distances: Tensor) -> Tensor:
    """Return a fraction of the lower median of the finite distances, or `MIN_AUTO_SIGMA` if there are none."""
    # `nanmedian` would wait for the device.
    median_index = (distances.isfinite().sum(0, keepdim=True) - 1).clamp_min_(0) // 2
    median = distances.sort().values.gather(0, median_index)[0]
    return (median * MEDIAN_FRACTION).nan_to_num_(posinf=MIN_AUTO_SIGMA)


def _estimate_sigma(graph: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    return compute_sigma_from_distances(compute_nearest_distances(graph, mask, 0, len(graph), backend))


def estimate_sigma(graph: Tensor, mask: Tensor | None, backend: str, use_operator: bool) -> float | Tensor:
    """Return the automatic sigma of a detached graph, without waiting for its device."""
    if use_operator:
        return torch.ops.divide_fast.estimate_sigma(graph, mask, backend)
    sigma = _estimate_sigma(graph, mask, backend)
    return sigma.item() if sigma.is_cpu else sigma


def _run_operator(graph: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    check_embedding("graph", graph)
    check_tensors(graph, None, None, mask, None)
    check_choice("backend", backend, BACKENDS)
    if not len(graph):
        return graph.new_full((), MIN_AUTO_SIGMA, dtype=get_result_dtype(graph))
    return _estimate_sigma(graph, mask, backend)


def _fake_operator(graph: Tensor, mask: Tensor | None, backend: str) -> Tensor:
    return graph.new_empty((), dtype=get_result_dtype(graph))


register_operator(
    "estimate_sigma", "(Tensor graph, Tensor? mask, str backend) -> Tensor", _run_operator, _fake_operator
)
