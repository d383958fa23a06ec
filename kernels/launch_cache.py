"""Repeat a call's launches on new tensors, without the Python that chose them.

On small batches the host takes several times as long to plan and launch the kernels as the GPU takes to run them.
A recording holds no device memory, so unlike a CUDA graph it serves any stream and thread, and can itself be captured.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import RuntimeFloat, active_recorder

Results = Sequence[Tensor | None]
_ALIGNMENT = 256


class _View(NamedTuple):
    """A recorded tensor argument."""

    buffer: int  # an index among the inputs, and then among the other allocations in order of first use
    offset: int  # in entries
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    block_shape: list[int] | None  # that of a tensor descriptor


class _Step(NamedTuple):
    """A recorded launch or library call. Each list pairs a position in `args` with what replaces it."""

    target: Any  # a compiled kernel, or a function if `grid` is None
    grid: tuple[int, ...] | None
    args: list[Any]
    addresses: list[tuple[int, int, int]]  # position, buffer and byte offset
    views: list[tuple[int, _View]]
    floats: list[tuple[int, int]]


def _get_storage_key(x: Tensor) -> tuple[int, int]:
    """Two allocations with one key do not overlap in time, so a replay may give them one buffer too."""
    storage = x.untyped_storage()
    return storage.data_ptr(), storage.nbytes()


class Recording:
    """The steps of one call. In a replay, all allocations but the results are parts of one workspace."""

    def __init__(self, inputs: Sequence[Tensor], floats: Sequence[float]) -> None:
        self.steps: list[_Step] = []
        self._input_indices = {id(x): index for index, x in enumerate(inputs)}
        self._float_indices = {id(x): index for index, x in enumerate(floats)}
        self._input_offsets = [int(x.storage_offset()) for x in inputs]
        self._buffer_indices = {_get_storage_key(x): index for index, x in enumerate(inputs)}
        self._buffer_sizes = [0] * len(inputs)

    def add_launch(self, compiled: Any, grid: tuple[int, ...], arguments: dict[str, Any]) -> None:
        self._add_step(compiled, (*grid, 1, 1)[:3], list(arguments.values()))

    def add_call(self, function: Callable[..., None], args: tuple[Any, ...]) -> None:
        self._add_step(function, None, list(args))

    def _add_step(self, target: Any, grid: tuple[int, ...] | None, args: list[Any]) -> None:
        step = _Step(target, grid, args, [], [], [])
        for position, x in enumerate(args):
            if isinstance(x, RuntimeFloat):
                step.floats.append((position, self._float_indices[id(x)]))
            elif isinstance(x, TensorDescriptor):
                step.views.append((position, self._make_view(x.base, x.block_shape)))
            elif not isinstance(x, Tensor):
                continue
            elif grid is None:
                step.views.append((position, self._make_view(x)))
            else:
                view = self._make_view(x)
                step.addresses.append((position, view.buffer, view.offset * x.itemsize))
            args[position] = None
        self.steps.append(step)

    def _make_view(self, x: Tensor, block_shape: list[int] | None = None) -> _View:
        buffer, offset = self._input_indices.get(id(x)), int(x.storage_offset())
        if buffer is None:
            key = _get_storage_key(x)
            buffer = self._buffer_indices.setdefault(key, len(self._buffer_sizes))
            if buffer == len(self._buffer_sizes):
                self._buffer_sizes.append(key[1])
        if buffer < len(self._input_offsets):
            offset -= self._input_offsets[buffer]
        return _View(buffer, offset, x.shape, x.stride(), x.dtype, block_shape)

    def finish(self, results: Results) -> None:
        """Lay out the workspace. Each result must be contiguous, and the whole of its allocation."""
        self._results = [None if x is None else self._make_view(x) for x in results]
        for view in filter(None, self._results):
            self._buffer_sizes[view.buffer] = 0
        self._workspace_offsets, self._workspace_size = [], 0
        for size in self._buffer_sizes:
            self._workspace_offsets.append(self._workspace_size)
            self._workspace_size += -(-size // _ALIGNMENT) * _ALIGNMENT

    def play(self, inputs: Sequence[Tensor], floats: Sequence[float]) -> Results:
        like = inputs[0]
        results = [view and like.new_empty(view.shape, dtype=view.dtype) for view in self._results]
        workspace = like.new_empty(self._workspace_size, dtype=torch.uint8)
        owners = dict(enumerate(inputs))
        owners.update((view.buffer, x) for view, x in zip(self._results, results, strict=True) if view)  # type: ignore[misc]
        start = workspace.data_ptr()
        addresses = [start + offset for offset in self._workspace_offsets]
        for buffer, x in owners.items():
            addresses[buffer] = x.data_ptr()

        def make_argument(view: _View) -> Tensor | TensorDescriptor:
            if view.buffer in owners:
                owner = owners[view.buffer]
                offset = owner.storage_offset() * owner.itemsize
            else:
                owner, offset = workspace, self._workspace_offsets[view.buffer]
            x = owner.view(view.dtype).as_strided(view.shape, view.strides, offset // view.dtype.itemsize + view.offset)
            return TensorDescriptor.from_tensor(x, view.block_shape) if view.block_shape else x

        stream = triton.runtime.driver.active.get_current_stream(like.get_device())
        for target, grid, constants, address_slots, view_slots, float_slots in self.steps:
            args = constants.copy()
            for position, buffer, offset in address_slots:
                args[position] = addresses[buffer] + offset
            for position, view in view_slots:
                args[position] = make_argument(view)
            for position, index in float_slots:
                args[position] = floats[index]
            if grid is None:
                target(*args)
            else:
                target.run(*grid, stream, target.function, target.packed_metadata, None, None, None, *args)
        return results


@lru_cache(maxsize=256)
def get_recordings(*signature: Any) -> list[Recording]:
    """Return the list that holds the recording for `signature`, once there is one."""
    return []


def replay(function: Callable[..., Results], **arguments: Any) -> Results:
    """Return `function(**arguments)`, running it only once for each signature.

    The signature consists of the layout of each tensor, and the value of each argument that is neither a tensor nor a
    float. `function` may only allocate tensors, take views of them, and pass them to `launch` and `matmul`. It must
    pass floats on unchanged, and takes no views of tensor arguments that may share their storage.
    """
    inputs, floats, signature = [], [], []
    for x in arguments.values():
        if isinstance(x, Tensor):
            inputs.append(x)
            x = x.shape, x.stride(), x.dtype, x.data_ptr() % 16  # Triton specializes on alignment
        elif isinstance(x, float):
            floats.append(x)
            x = float
        signature.append(x)
    recordings = get_recordings(function, inputs[0].device, *signature)
    if recordings:
        return recordings[0].play(inputs, floats)

    # An object that is passed twice in this call need not be in the next, so each gets an identity of its own.
    arguments = {
        name: x.detach() if isinstance(x, Tensor) else RuntimeFloat(x) if isinstance(x, float) else x
        for name, x in arguments.items()
    }
    recording = Recording(*([x for x in arguments.values() if isinstance(x, kind)] for kind in (Tensor, float)))  # type: ignore[arg-type]
    token = active_recorder.set(recording)
    try:
        results = function(**arguments)
    finally:
        active_recorder.reset(token)
    if all(step.target for step in recording.steps):  # Triton's interpreter compiles nothing
        recording.finish(results)
        recordings.append(recording)
    return results
