"""Estimates of missing views and cells in their original units."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import Array, MultiViewData, make_row_chunks, sample_rows_per_view
from divide_fast.data.density import is_mostly_zero
from divide_fast.data.validation import select_observed_rows
from divide_fast.impute.local_gaussian import LocalGaussian
from divide_fast.impute.view_pca import ViewPCA
from divide_fast.impute.view_regression import ViewRegression
from divide_fast.linalg.conjugate_gradient import fill_gaussian

MAX_SAMPLE_COUNT = 4096
MAX_CODE_SIZE = 64
MAX_TOTAL_CODE_SIZE = 384


@dataclass
class Imputer:
    """`cell_model` fills the cells of observed rows, and `regression` then predicts missing views.

    The regression's codes are those of `pcas` times `code_scales`. Without a `cell_model`, as in models of format 1,
    a row's missing cells come from its projection on the view's components.
    """

    pcas: list[ViewPCA]
    code_scales: Array
    regression: ViewRegression
    cell_model: LocalGaussian | None

    @classmethod
    def fit(cls, data: MultiViewData, rows: Array, seed: int) -> Self:
        rng = np.random.default_rng(seed)
        rows = rows[sample_rows_per_view(data.mask[rows], seed, MAX_SAMPLE_COUNT)]
        views = [select_observed_rows(data, view_index, rows) for view_index in range(len(data.views))]
        max_code_size = min(MAX_CODE_SIZE, MAX_TOTAL_CODE_SIZE // len(views))
        pcas = [
            (ViewPCA.fit_sparse if is_mostly_zero(view) else ViewPCA.fit_dense)(view, max_code_size, seed)
            for view in views
        ]
        code_sizes, view_mask = [pca.code_size for pca in pcas], torch.from_numpy(data.mask[rows])
        chunks = make_row_chunks(len(rows), sum(len(pca.center) for pca in pcas if not pca.is_sparse))
        codes = torch.cat([_encode_blocks(pcas, _read_blocks(pcas, data, rows[chunk])) for chunk in chunks])
        sizes = torch.tensor(code_sizes)
        is_cell = torch.tensor([pca.components is None for pca in pcas]).repeat_interleave(sizes)
        cell_model = LocalGaussian.fit(codes.nan_to_num(), ~codes.isnan(), is_cell, rng)
        column_mask = view_mask.repeat_interleave(sizes, 1)
        if (codes.isnan() & column_mask).any():
            codes = torch.cat(_fill_cells(cell_model, [None] * len(pcas), codes.split(code_sizes, 1), codes), 1)
        codes = codes.where(column_mask, 0)
        variances = torch.stack([part.square().sum() for part in codes.split(code_sizes, 1)]) / view_mask.sum(0)
        code_scales = variances.clamp_min(1e-6).rsqrt().repeat_interleave(sizes)
        regression = ViewRegression.fit(codes * code_scales, view_mask, code_sizes, rng)
        return cls(pcas, code_scales.numpy(), regression, cell_model)

    def __call__(self, data: MultiViewData, rows: Array, view_indices: list[int]) -> list[Array]:
        """Return estimates of `rows` for the views `view_indices`; for a sparse view, of its PCA's columns."""
        blocks, view_mask = _read_blocks(self.pcas, data, rows), torch.from_numpy(data.mask[rows])
        wide_pcas = [pca if is_expanded else None for pca, (_, is_expanded) in zip(self.pcas, blocks, strict=True)]
        values = [block for block, _ in blocks]
        has_missing_cells = any(
            block[observed].isnan().any() for block, observed in zip(values, view_mask.T, strict=True)
        )
        if has_missing_cells and self.cell_model:
            values = _fill_cells(self.cell_model, wide_pcas, values, _encode_blocks(self.pcas, blocks))
        codes = torch.cat(
            [pca.project(x.nan_to_num()) if pca else x.nan_to_num() for pca, x in zip(wide_pcas, values, strict=True)],
            1,
        )
        code_scales = torch.from_numpy(self.code_scales)
        predicted = (self.regression.predict(codes * code_scales, view_mask) / code_scales).split(
            self.regression.code_sizes, 1
        )
        estimates = []
        for v in view_indices:
            estimate = self.pcas[v].expand(predicted[v])
            if wide_pcas[v] and self.cell_model:
                estimate = torch.where(view_mask[:, v, None], values[v], estimate)
            estimates.append(self.pcas[v].restore(estimate))
        return estimates


def _read_blocks(pcas: list[ViewPCA], data: MultiViewData, rows: Array) -> list[tuple[Tensor, bool]]:
    """Return each view's codes, NaN where missing, and False.

    For a wide view with missing cells, return its standardized columns and True instead.
    """
    blocks = []
    for view_index, pca in enumerate(pcas):
        view = select_observed_rows(data, view_index, rows)
        values = pca.encode_sparse(view) if pca.is_sparse else pca.standardize(view)
        is_expanded = pca.components is not None and bool(values.isnan().any())
        if not pca.is_sparse and not is_expanded:
            values = pca.project(values)
        block = values.new_full((len(rows), values.shape[1]), torch.nan)
        block[torch.from_numpy(data.mask[rows, view_index])] = values
        blocks.append((block, is_expanded))
    return blocks


def _encode_blocks(pcas: list[ViewPCA], blocks: list[tuple[Tensor, bool]]) -> Tensor:
    """Return all views' codes side by side. A wide view's are estimated from its observed cells."""
    return torch.cat(
        [
            pca.project(block.nan_to_num()) / (1 - block.isnan().float().mean(1, keepdim=True))
            if is_expanded
            else block
            for pca, (block, is_expanded) in zip(pcas, blocks, strict=True)
        ],
        1,
    )


def _fill_cells(
    model: LocalGaussian, pcas: list[ViewPCA | None], blocks: Sequence[Tensor], codes: Tensor
) -> list[Tensor]:
    """Return `blocks` with their NaN entries estimated. A block with a PCA holds columns, and the others codes."""
    block_sizes = [block.shape[1] for block in blocks]
    code_sizes = [pca.code_size if pca else size for pca, size in zip(pcas, block_sizes, strict=True)]
    precision = torch.from_numpy(model.precision)

    def apply_precision(x: Tensor) -> Tensor:
        """The model's precision within the components' span, and that of independent noise outside it."""
        if not any(pcas):
            return x @ precision
        parts = x.split(block_sizes, 1)
        projected = [pca.project(part) if pca else part for pca, part in zip(pcas, parts, strict=True)]
        products = (torch.cat(projected, 1) @ precision).split(code_sizes, 1)
        return torch.cat(
            [
                pca.expand(product - code / pca.noise_variance) + part / pca.noise_variance if pca else product
                for pca, part, code, product in zip(pcas, parts, projected, products, strict=True)
            ],
            1,
        )

    mean_codes = model.compute_mean(codes.nan_to_num(), ~codes.isnan()).split(code_sizes, 1)
    mean = torch.cat([pca.expand(code) if pca else code for pca, code in zip(pcas, mean_codes, strict=True)], 1)
    residuals = torch.cat(list(blocks), 1) - mean
    return list(
        (mean + fill_gaussian(residuals.nan_to_num(), residuals.isnan(), apply_precision)).split(block_sizes, 1)
    )
