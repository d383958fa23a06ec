"""The heat kernel and the walk on it, in each strategy."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from divide_fast.ops.displacement import compute_displacement
from divide_fast.ops.protocol import SMALL_SIGMA, AffinityMatmul, Walk, get_forced_strategy, get_result_dtype
from divide_fast.ops.tensors import disable_autocast, dot_rows, normalize_rows, replace_nonpositive
from divide_fast.ops.torch_backend.blocks import (
    MAX_CACHED_ENTRIES,
    exp_clamped_,
    get_min_log_weight,
    iterate_row_blocks,
)


def _should_cache(entry_count: int) -> bool:
    """Return whether `entry_count` entries of the heat kernel are kept between steps."""
    strategy = get_forced_strategy()
    return entry_count <= MAX_CACHED_ENTRIES if strategy is None else strategy == "cached"


class HeatKernel:
    """The heat kernel of `unit_rows`, without its diagonal."""

    def __init__(self, unit_rows: Tensor, mask: Tensor | None, sigma: float | Tensor) -> None:
        self.dtype, self.row_count = unit_rows.dtype, len(unit_rows)
        needs_float64 = isinstance(sigma, Tensor) or sigma < SMALL_SIGMA
        self.unit_rows = unit_rows.double() if needs_float64 and unit_rows.device.type != "mps" else unit_rows
        if isinstance(sigma, Tensor):
            # The exponent is a function of the rows divided by sqrt(sigma), so the host need not read sigma.
            self.unit_rows = self.unit_rows * replace_nonpositive(sigma, self.unit_rows.dtype) ** -0.5
            sigma = 1.0
        self.inverse_sigma = min(1 / sigma, 1e30)
        self.bias = dot_rows(self.unit_rows, self.unit_rows)[:, 0].mul_(-self.inverse_sigma)
        if mask is not None:
            self.bias = self.bias.where(mask, -torch.inf)

    def compute_rows(self, rows: slice) -> Tensor:
        exponent = torch.addmm(self.bias, self.unit_rows[rows], self.unit_rows.T, alpha=2 * self.inverse_sigma)
        affinity = exp_clamped_(exponent.add_(self.bias[rows, None]).to(self.dtype))
        affinity.diagonal(rows.start).mul_(0)  # keeps a NaN
        return affinity

    def compute_power(self, steps: int) -> Tensor:
        """Compute M^steps by repeated squaring."""

        def make_stochastic(matrix: Tensor) -> Tensor:
            matrix /= matrix.sum(1, keepdim=True)
            return F.threshold(matrix, math.exp(get_min_log_weight(self.dtype)), 0, inplace=True)

        affinity = self.compute_rows(slice(0, self.row_count))
        affinity.diagonal().add_(1)
        power = base = make_stochastic(affinity)
        for bit in bin(steps)[3:]:
            power = make_stochastic(power @ power)
            if bit == "1":
                power = make_stochastic(power @ base)
        return power

    def make_affinity_matmul(self, start: int, stop: int) -> AffinityMatmul:
        if _should_cache((stop - start) * self.row_count):
            affinity = self.compute_rows(slice(start, stop))
            row_sums = affinity.sum(1)
            return lambda x: (affinity @ x, row_sums)

        def multiply_streaming(x: Tensor) -> tuple[Tensor, Tensor]:
            product, row_sums = x.new_empty(stop - start, x.shape[1]), x.new_empty(stop - start)
            for rows in iterate_row_blocks(start, stop, self.row_count, x.device):
                affinity, output_rows = self.compute_rows(rows), slice(rows.start - start, rows.stop - start)
                product[output_rows], row_sums[output_rows] = affinity @ x, affinity.sum(1)
            return product, row_sums

        return multiply_streaming

    def make_walk(self, steps: int, feature_count: int) -> Walk:
        """Return the walk in the strategy that is cheapest for operands of `feature_count` columns."""
        n, strategy = self.row_count, get_forced_strategy()
        squaring_products = steps.bit_length() + steps.bit_count() - 2
        is_squaring_cheaper = squaring_products * n < (steps - 1) * feature_count and 3 * n * n <= MAX_CACHED_ENTRIES
        if strategy == "squaring" or (strategy is None and is_squaring_cheaper):
            increment = self.compute_power(steps)
            increment.diagonal().mul_(0)
            increment.diagonal().sub_(increment.sum(1))
            return _make_cached_walk(increment, 1)
        if _should_cache(n * n):
            increment = self.compute_rows(slice(0, n))
            row_sums = increment.sum(1)
            increment.diagonal().sub_(row_sums)
            return _make_cached_walk(increment.mul_(row_sums.add_(1).reciprocal_()[:, None]), steps)
        affinity_matmul = self.make_affinity_matmul(0, n)
        return lambda x, transposed: compute_displacement(affinity_matmul, x, steps, transposed)


def _make_cached_walk(increment: Tensor, steps: int) -> Walk:
    """Return the walk of `steps` steps whose transition matrix is I + `increment`."""

    def walk(x: Tensor, transposed: bool) -> Tensor:
        matrix = increment.T if transposed else increment
        displacement = matrix @ x
        for _ in range(steps - 1):
            displacement += matrix @ (x + displacement)
        return displacement

    return walk


def _make_heat_kernel(z: Tensor, mask: Tensor | None, sigma: float | Tensor) -> HeatKernel:
    return HeatKernel(normalize_rows(z.to(get_result_dtype(z)), mask), mask, sigma)


def compute_transition_matrix(z: Tensor, sigma: float, steps: int) -> Tensor:
    with disable_autocast(z.device):
        return _make_heat_kernel(z, None, sigma).compute_power(steps)


def make_affinity_matmul(
    z: Tensor, mask: Tensor | None, sigma: float | Tensor, start: int, stop: int
) -> AffinityMatmul:
    with disable_autocast(z.device):
        return _make_heat_kernel(z, mask, sigma).make_affinity_matmul(start, stop)


def make_walk(z: Tensor, mask: Tensor | None, sigma: float | Tensor, steps: int, feature_count: int) -> Walk:
    with disable_autocast(z.device):
        return _make_heat_kernel(z, mask, sigma).make_walk(steps, feature_count)


def find_nearest_rows(z: Tensor, mask: Tensor | None, start: int, stop: int) -> Tensor:
    unit_rows = normalize_rows(z.to(get_result_dtype(z)), mask)
    indices = []
    with disable_autocast(z.device):
        for rows in iterate_row_blocks(start, stop, len(z), z.device):
            cosines = unit_rows[rows] @ unit_rows.T
            if mask is not None:
                cosines.masked_fill_(~mask, -2)
            cosines.diagonal(rows.start).fill_(-2)
            indices.append(cosines.argmax(1))
    return torch.cat(indices)
