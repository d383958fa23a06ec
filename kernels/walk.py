"""Launch the walk, in each of its three strategies.

As the heat kernel is symmetric, (M^t)^T = D M^t D^-1 for degrees D, so the same steps serve the transposed walk.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .affinity import compute_affinity, compute_power
from .cost_model import WalkPlan, count_strip_rows
from .launch import describe, launch, matmul
from .pack import PackedRows
from .primitives import VECTOR_SCALE, replace_zero, split
from .step import step_kernel
from .tiles import (
    MAX_FUSED_DIM,
    Hardware,
    Loop,
    Tiles,
    count_splits,
    pad_dim,
    select_row_tiles,
    select_stored_dim,
    select_tiles,
    should_peel,
    should_use_library,
)

_CYCLE_STEPS = 5  # each step repeats the rounding error of u_1, so a longer walk restarts from where it has arrived
_MERGE_COST = 6.0  # that of a further launch, in iterations of the step kernel's loop
# The step kernel's arguments where a launch does not use them.
_UNUSED: dict[str, Any] = dict.fromkeys(name for name in step_kernel.arg_names if name.endswith("_ptr")) | {
    **dict.fromkeys(("graph", "metadata", "matrix", "source", "source_low")),
    **dict.fromkeys(("total_rows", "padded_n", "column_start", "column_count", "partial_count", "GRAPH_DIM"), 0),
    **dict.fromkeys(("FINISH", "ACCUMULATE", "PEEL", "COMPUTE_SUMS", "IS_NORMALIZED", "ADD_DISPLACEMENT"), False),
}


class Vectors(NamedTuple):
    """What a walk starts from: padded unit rows, or any rows scaled by VECTOR_SCALE / `max_abs`."""

    high: Tensor
    low: Tensor | None
    max_abs: Tensor | None = None
    is_transposed: bool = False  # the rows have been divided by their degrees


class WalkWeights(NamedTuple):
    """What one walk computes and the next on the same graph can reuse."""

    row_sums: Tensor | None = None  # each row's degree less 1
    matrix: Tensor | None = None  # the heat kernel, or a power of M, without its diagonal
    power_row_sums: Tensor | None = None  # given with a power


@triton.jit(do_not_specialize=["n"])
def scale_vectors_kernel(
    x_ptr, row_stride, column_stride, n, d, max_abs_ptr, row_sums_ptr, high_ptr, low_ptr,
    DIM: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    dims = tl.arange(0, BLOCK_N)[None, :]
    x = tl.load(x_ptr + rows * row_stride + dims.to(tl.int64) * column_stride, (rows < n) & (dims < d), 0.0)
    x = x / replace_zero(tl.load(max_abs_ptr)) * VECTOR_SCALE
    if row_sums_ptr is not None:
        x /= 1 + tl.load(row_sums_ptr + rows)
    high, low = split(x)
    tl.store(high_ptr + rows * DIM + dims, high, dims < DIM)
    tl.store(low_ptr + rows * DIM + dims, low, dims < DIM)


class Walk:
    """The walk on the keys of `graph`. A walk of one step may be limited to some whole tiles of `rows`."""

    def __init__(
        self, gpu: Hardware, plan: WalkPlan, graph: PackedRows, weights: WalkWeights, rows: range | None = None
    ) -> None:
        self.gpu, self.plan, self.graph, self.weights = gpu, plan, graph, weights
        self.padded_n, self.rows = len(graph.keys), rows or graph.keys

    def compute_weights(self) -> Tensor:
        """Compute whatever the strategy keeps, unless that is done. Returns the row sums."""
        if self.weights.row_sums is not None:
            return self.weights.row_sums
        row_sums, matrix = self._allocate_weights()
        for rows in self._divide_rows() if matrix is None else [self.rows]:
            compute_affinity(self.gpu, self.graph, rows, matrix, row_sums)
        if self.plan.strategy == "squaring" and matrix is not None:
            power_row_sums = row_sums.new_empty(self.padded_n)
            power = compute_power(self.gpu, matrix, self.plan.steps, power_row_sums)
            self.weights = WalkWeights(row_sums, power, power_row_sums)
        return row_sums

    def _allocate_weights(self) -> tuple[Tensor, Tensor | None]:
        row_sums, is_kept = self.graph.metadata.new_empty(self.padded_n), self.plan.strategy != "streaming"
        matrix = self.graph.high.new_empty((len(self.rows), self.padded_n)) if is_kept else None
        self.weights = WalkWeights(row_sums, matrix)
        return row_sums, matrix

    def _divide_rows(self) -> list[range]:
        row_count = count_strip_rows(self.gpu, self.padded_n, 2)
        return [self.rows[start : start + row_count] for start in range(0, len(self.rows), row_count)]

    def scale_vectors(self, x: Tensor, max_abs: Tensor, is_transposed: bool) -> Vectors:
        """Prepare fp32 rows whose entries are at most `max_abs` in magnitude."""
        dim = pad_dim(x.shape[1])
        high, low = (self.graph.high.new_empty((self.padded_n, dim)) for _ in range(2))
        tiles = select_row_tiles(self.gpu, dim)
        launch(
            scale_vectors_kernel, (self.padded_n // tiles.rows,), tiles,
            x_ptr=x, row_stride=x.stride(0), column_stride=x.stride(1), n=len(x), d=x.shape[1], max_abs_ptr=max_abs,
            row_sums_ptr=self.compute_weights() if is_transposed else None, high_ptr=high, low_ptr=low, DIM=dim,
        )  # fmt: skip
        return Vectors(high, low, max_abs, is_transposed)

    def compute_displacement(self, x: Vectors) -> Tensor:
        """Return (M^steps - I) x or its transposed form, padded and in fp32."""
        shape, remaining = (self.padded_n, x.high.shape[1]), self.plan.steps
        is_split = self.plan.split_transposed if x.is_transposed else self.plan.split_vectors
        if self.plan.strategy == "squaring":
            self.compute_weights()
            remaining = 1

        def allocate(is_needed: bool) -> Tensor | None:
            return x.high.new_empty(shape) if is_needed else None

        displacement = None
        while remaining:
            step_count = min(remaining, _CYCLE_STEPS)
            remaining -= step_count
            source, source_low = x.high, x.low if is_split else None
            common: dict[str, Any] = {"max_abs_ptr": x.max_abs}
            for index in range(step_count - 1):
                target, target_low = source.new_empty(shape), allocate(is_split)
                self._run_step(source, source_low, **common, target_ptr=target, target_low_ptr=target_low)
                source, source_low = target, target_low
                if index == 0:
                    common |= {"first_ptr": target, "first_low_ptr": target_low}
            is_continued = displacement is not None
            displacement = source.new_empty(shape, dtype=torch.float32) if displacement is None else displacement
            next_high, next_low = allocate(remaining > 0), allocate(remaining > 0)
            self._run_step(
                source, source_low, **common, x_high_ptr=x.high, x_low_ptr=x.low,
                next_high_ptr=next_high, next_low_ptr=next_low, displacement_ptr=displacement,
                degrees_ptr=self.weights.row_sums if x.is_transposed else None, ADD_DISPLACEMENT=is_continued,
            )  # fmt: skip
            if next_high is not None:
                x = x._replace(high=next_high, low=next_low)
        assert displacement is not None
        return displacement

    def _run_step(self, source: Tensor, source_low: Tensor | None, **finish: Any) -> None:
        """Run one step. `finish` holds the step kernel's arguments for what follows the product."""
        finish |= {"source_ptr": source, "source_low_ptr": source_low, "FINISH": True}
        weights, dim = self.weights, source.shape[1]
        if self.plan.is_fused and weights.matrix is None and dim <= MAX_FUSED_DIM:
            compute_sums = weights.row_sums is None
            row_sums, matrix = self._allocate_weights() if compute_sums else (weights.row_sums, None)
            self._stream(source, matrix, compute_sums, finish | {"row_sums_ptr": row_sums})
        elif self.plan.strategy == "streaming":
            row_sums = self._allocate_weights()[0] if weights.row_sums is None else weights.row_sums
            for rows in self._divide_rows():
                strip = source.new_empty((len(rows), self.padded_n))
                compute_affinity(self.gpu, self.graph, rows, strip, row_sums)
                self._multiply(strip, rows, source, finish | {"row_sums_ptr": row_sums})
                del strip
        else:
            row_sums = self.compute_weights()
            _, matrix, power_row_sums = self.weights
            assert matrix is not None
            finish["IS_NORMALIZED"] = power_row_sums is not None
            finish["row_sums_ptr"] = row_sums if power_row_sums is None else power_row_sums
            self._multiply(matrix, self.rows, source, finish)

    def _stream(self, source: Tensor, matrix: Tensor | None, compute_sums: bool, finish: dict[str, Any]) -> None:
        graph, dim, source_low = self.graph, source.shape[1], finish["source_low_ptr"]
        loop: Loop = "split" if source_low is not None else "streamed" if matrix is None else "filling"
        tiles = select_tiles(self.gpu, loop, len(self.rows))
        product = {
            "graph_ptr": graph.high,
            "graph": describe(graph.high, tiles, tiles.columns, graph.dim),
            "metadata_ptr": graph.metadata,
            "metadata": describe(graph.metadata, tiles, tiles.columns),
            "scalars_ptr": graph.scalars,
            "total_rows": len(graph.high),
            "matrix": describe(matrix, tiles, tiles.rows, tiles.columns),
            "source": None if source is graph.high else describe(source, tiles, tiles.columns, dim),
            "source_low": source_low,
            "PRODUCT": "streamed",
            "COMPUTE_SUMS": compute_sums,
            "GRAPH_DIM": graph.dim,
        }
        self._launch_product(tiles, self.rows, dim, dim, product, finish)

    def _multiply(self, matrix: Tensor, rows: range, source: Tensor, finish: dict[str, Any]) -> None:
        dim, source_low = source.shape[1], finish["source_low_ptr"]
        if should_use_library(self.gpu, len(rows), dim):
            partials = source.new_empty((1, len(rows), dim), dtype=torch.float32)
            for columns in self.gpu.divide_sum(self.graph.keys):
                terms = slice(columns.start, columns.stop)
                matmul(matrix[:, terms], source[terms], partials[0], columns.start > 0)
                if source_low is not None:
                    matmul(matrix[:, terms], source_low[terms], partials[0], accumulate=True)
            self._merge(rows, partials, None, finish)
            return
        tiles = select_tiles(self.gpu, "stored" if source_low is None else "split stored", len(rows))
        block_d = select_stored_dim(self.gpu, len(rows), dim)
        product = {
            "matrix": describe(matrix, tiles, tiles.rows, tiles.columns),
            "source": describe(source, tiles, tiles.columns, block_d),
            "source_low": source_low,
            "PRODUCT": "stored",
            "COMPUTE_SUMS": False,
        }
        self._launch_product(tiles, rows, dim, block_d, product, finish)

    def _launch_product(
        self, tiles: Tiles, rows: range, dim: int, block_d: int, product: dict[str, Any], finish: dict[str, Any]
    ) -> None:
        parts, program_count = self.gpu.divide_sum(self.graph.keys), len(rows) // tiles.rows * (dim // block_d)
        split_count = count_splits(self.gpu, tiles, program_count, len(parts[-1]), _MERGE_COST)
        peel = product["PRODUCT"] == "streamed" and should_peel(tiles, len(parts[-1]), split_count)
        arguments = _UNUSED | product | {"padded_n": self.padded_n, "row_start": rows.start, "PEEL": peel}
        partials = partial_sums = None
        if split_count == 1 and len(parts) == 1:
            arguments |= finish
        else:
            partials = self.graph.metadata.new_empty((split_count, len(rows), dim))
            partial_sums = partials.new_empty(partials.shape[:2]) if product["COMPUTE_SUMS"] else None
            arguments |= {"partials_ptr": partials, "partial_sums_ptr": partial_sums}
        for columns in parts:
            arguments |= {"column_start": columns.start, "column_count": len(columns), "ACCUMULATE": columns.start > 0}
            launch(step_kernel, (program_count, split_count), tiles, **arguments, DIM=dim, BLOCK_D=block_d)
        if partials is not None:
            self._merge(rows, partials, partial_sums, finish)

    def _merge(self, rows: range, partials: Tensor, partial_sums: Tensor | None, finish: dict[str, Any]) -> None:
        dim = partials.shape[2]
        block_d = min(dim & -dim, 128)
        tiles = select_row_tiles(self.gpu, block_d)
        arguments = _UNUSED | finish | {
            "partials_ptr": partials, "partial_sums_ptr": partial_sums, "partial_count": len(partials),
            "COMPUTE_SUMS": partial_sums is not None, "column_count": tiles.columns,
        }  # fmt: skip
        launch(
            step_kernel, (len(rows) // tiles.rows * (dim // block_d),), tiles, **arguments,
            row_start=rows.start, PRODUCT="partials", DIM=dim, BLOCK_D=block_d,
        )  # fmt: skip
