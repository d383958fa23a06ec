"""The preprocessed samples, and the batches drawn from them."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from divide_fast.data import Array
from divide_fast.linalg.dense import draw_normal
from divide_fast.training.devices import fits_on_device

MAX_NOISE_ROWS = 1024
MAX_NOISE_VALUES = 1 << 22
FULL_NOISE_FEATURE_COUNT = 16
"""A view with fewer features gets less noise, since its samples lie closer together."""


class BatchTensors(NamedTuple):
    views: list[Tensor]
    queries: list[Tensor]
    keys: list[Tensor]
    mask: Tensor
    seed: Tensor


class Samples:
    """Preprocessed views in the compute dtype, on the device if they fit. Missing rows are zero.

    `neighbor_indices` lists each sample's neighbors. With it, half the target network's inputs come from one of them.
    The online network's inputs get Gaussian noise of standard deviation `input_noise`. It comes from random rows of a
    fixed table, which is faster than a generator and leaves no state for a checkpoint or a CUDA graph.
    """

    def __init__(
        self,
        views: Sequence[Tensor],
        mask: Array,
        neighbor_indices: Array | None,
        device: torch.device,
        dtype: torch.dtype,
        input_noise: float = 0.0,
    ) -> None:
        self.device, self.neighbor_indices, self.mask = device, neighbor_indices, mask
        byte_count = sum(view.numel() for view in views) * dtype.itemsize
        storage_device = device if fits_on_device(device, byte_count) else torch.device("cpu")
        self.views = [view.to(storage_device, dtype) for view in views]
        feature_counts = [view.shape[1] for view in views]
        self.noise_row_count = min(MAX_NOISE_ROWS, 1 + MAX_NOISE_VALUES // max(feature_counts))
        noise_stds = [input_noise * min(1, size / FULL_NOISE_FEATURE_COUNT) for size in feature_counts]
        self.noise_tables = [
            draw_normal((self.noise_row_count, feature_counts[v]), v, device).mul_(std).to(dtype)
            for v, std in enumerate(noise_stds)
            if std
        ]

    def draw_batches(self, rows: Array, rng: np.random.Generator) -> Iterator[list[Tensor]]:
        """Yield the inputs on the device, for `unpack_batch`, of one step for each row of `rows`.

        All steps share one transfer if the views are on the device. The rows of a step's first tensor hold the dropout
        seed, the noise indices, the sample indices, each view's key indices, and each view's mask.
        """
        view_count = len(self.views)
        packed = np.empty((len(rows), 3 + 2 * view_count, rows.shape[1]), np.int64)
        packed[:, 0], packed[:, 2 : 3 + view_count] = rng.integers(2**32, size=(len(rows), 1)), rows[:, None]
        packed[:, -view_count:] = self.mask[rows].swapaxes(1, 2)
        if self.neighbor_indices is not None:
            neighbor_count = self.neighbor_indices.shape[1]
            draws = rng.integers(2 * neighbor_count, size=rows.shape)
            key_rows = np.where(draws < neighbor_count, self.neighbor_indices[rows, draws % neighbor_count], rows)
            np.copyto(packed[:, 3:-view_count], key_rows[:, None], where=self.mask[key_rows].swapaxes(1, 2))
        packed[:, 1] = rng.integers(self.noise_row_count, size=rows.shape)
        is_resident = self.views[0].device == self.device
        for indices in _copy_to_device(torch.from_numpy(packed), self.views[0].device):
            if is_resident:
                yield [indices]
            else:
                yield [_copy_to_device(tensor, self.device) for tensor in (indices, *self._gather_rows(indices))]

    def unpack_batch(self, tensors: list[Tensor]) -> BatchTensors:
        packed, *gathered = tensors
        gathered, view_count = gathered or self._gather_rows(packed), len(self.views)
        views = queries = gathered[:view_count]
        if self.noise_tables:
            queries = [
                noise.index_select(0, packed[1]).add_(x) for noise, x in zip(self.noise_tables, views, strict=True)
            ]
        return BatchTensors(views, queries, gathered[-view_count:], packed[-view_count:].bool(), packed[0, 0])

    def _gather_rows(self, packed: Tensor) -> list[Tensor]:
        rows, *key_rows = packed[2 : 3 + len(self.views)]
        gathered = [view.index_select(0, rows) for view in self.views]
        if self.neighbor_indices is not None:
            gathered += [view.index_select(0, indices) for view, indices in zip(self.views, key_rows, strict=True)]
        return gathered


def _copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def iterate_batches(rows: Array, size: int, seed: Sequence[int], start: int) -> Iterator[Array]:
    """Full batches of `rows` from batch index `start` on, reshuffled after each epoch."""
    batches_per_epoch = len(rows) // size
    first_epoch, skip = divmod(start, batches_per_epoch)
    for epoch in count(first_epoch):
        order = np.random.default_rng([*seed, epoch]).permutation(rows)
        yield from order[: batches_per_epoch * size].reshape(batches_per_epoch, size)[skip:]
        skip = 0
