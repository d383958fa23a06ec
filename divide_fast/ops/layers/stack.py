"""The description of an MLP and of a training pass, which all back ends share."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MOMENTUM = 0.1
EPSILON = 1e-5


class LayerTensors(NamedTuple):
    """A linear map, then batch normalization if there is `running`, `scale` and `shift` where given, and ReLU and
    dropout if `activate`."""

    weight: Tensor
    scale: Tensor | None
    shift: Tensor | None
    running: Tensor | None  # (2, out_features): mean and variance
    activate: bool
    dropout: float


class LayerStack:
    """The layers of one MLP. The fused back ends accumulate directly into the parameters' `.grad`, which must exist."""

    def __init__(self, layers: Sequence[LayerTensors]) -> None:
        self.layers, weight = layers, layers[0].weight
        self.in_features, self.out_features = weight.shape[1], layers[-1].weight.shape[0]
        self.native: Any = None  # the C++ description, created on first use
        self._first_weight, self._first_grad = weight.detach(), weight.grad

    def is_current(self, first_weight: Tensor) -> bool:
        """Return whether the parameters are still where they were. All of an MLP's parameters move together."""
        return first_weight.grad is self._first_grad and first_weight.data_ptr() == self._first_weight.data_ptr()


class MlpCall(NamedTuple):
    """A training pass. Rows that `mask` excludes take no part in the statistics and come out as zeros."""

    stack: LayerStack
    x: Tensor
    mask: Tensor | None
    frozen: bool  # whether the parameters get no gradient


class Workspace:
    """Dropout's seed, and buffers that one fit reuses between steps.

    Dropout hashes the seed, the layer, the row and the column, so neither a checkpoint nor a CUDA graph holds a
    generator. Buffers are reused because the allocator unmaps large ones, whose pages then fault in at every step.
    """

    def __init__(self, device: torch.device) -> None:
        self.seed = torch.zeros((), dtype=torch.int64, device=device)
        self._layer_count = 0
        self._free_buffers: defaultdict[int, list[Tensor]] = defaultdict(list)

    def start_step(self, seed: Tensor) -> None:
        self.seed, self._layer_count = seed, 0

    def reserve_seed_offset(self, stack: LayerStack) -> int:
        """Return the number of layers that ran earlier in this step. Layer i's seed is `seed + offset + i`."""
        self._layer_count += len(stack.layers)
        return self._layer_count - len(stack.layers)

    def acquire_buffer(self, size: int) -> Tensor:
        free_buffers = self._free_buffers[size]
        return free_buffers.pop() if free_buffers else torch.empty(size, dtype=torch.float32, device=self.seed.device)

    def release_buffer(self, buffer: Tensor) -> None:
        self._free_buffers[buffer.numel()].append(buffer)
