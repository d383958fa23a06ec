"""The training step as a CUDA graph."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

type Step = Callable[[list[Tensor]], Tensor]

_MAX_UPDATE_ERROR = 0.05  # relative to the norm of the eager step's update
_capture_lock = threading.Lock()  # PyTorch supports one capture at a time in a process


class GraphedStep:
    """Runs a step eagerly, so that its kernels are compiled, and then replays it as a CUDA graph.

    `state` lists the tensors that `step` updates in place. The first replay is compared with an eager step from the
    same state. If they differ, or the capture fails, this warns and all later steps are eager.
    """

    WARMUP_STEPS = 2
    inputs: list[Tensor]  # the graph's static tensors
    output: Tensor

    def __init__(self, step: Step, state: Sequence[Tensor]) -> None:
        self.step, self.state, self.call_count = step, state, 0
        self.stream = torch.cuda.Stream(state[0].device)
        self.graph = torch.cuda.CUDAGraph()
        self.is_verified = False

    def __call__(self, tensors: list[Tensor]) -> Tensor:
        self.call_count += 1
        if self.is_verified:
            return self._replay(tensors)
        if self.call_count == self.WARMUP_STEPS + 1:
            return self._capture_and_verify(tensors)
        if self.call_count == self.WARMUP_STEPS:
            # The capture gets another batch than the first replay, which then shows any value that the graph froze.
            self.inputs = [tensor.clone() for tensor in tensors]
        return self._run_eagerly(tensors)

    def _run_eagerly(self, tensors: list[Tensor]) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            loss = self.step(tensors)
        torch.cuda.current_stream().wait_stream(self.stream)
        return loss

    def _replay(self, tensors: list[Tensor]) -> Tensor:
        _copy_tensors(tensors, self.inputs)
        self.graph.replay()
        return self.output

    def _capture(self) -> None:
        # `torch.cuda.graph` does not restore the current stream if the capture fails.
        with (
            _capture_lock,
            _disable_garbage_collection(),
            torch.cuda.stream(self.stream),
            torch.cuda.graph(self.graph, stream=self.stream, capture_error_mode="thread_local"),
        ):
            self.output = self.step(self.inputs)

    def _capture_and_verify(self, tensors: list[Tensor]) -> Tensor:
        """Take one step. The resulting state and loss are those of the eager step in every case."""
        initial = [tensor.clone() for tensor in self.state]
        loss = self._run_eagerly(tensors)
        expected = [tensor.clone() for tensor in self.state]
        try:
            self._capture()
            _copy_tensors(initial, self.state)
            replayed_loss = self._replay(tensors)
        except RuntimeError as error:
            reason = f"its capture or replay failed ({error})"
        else:
            reason = "its replay differed from an eager step"
            self.is_verified = _have_equal_updates(
                [torch.zeros_like(loss), *initial], [replayed_loss, *self.state], [loss, *expected]
            )
        _copy_tensors(expected, self.state)
        if not self.is_verified:
            warnings.warn(f"divide_fast is training without a CUDA graph: {reason}", RuntimeWarning, stacklevel=2)
        return loss


def _copy_tensors(sources: Sequence[Tensor], destinations: Sequence[Tensor]) -> None:
    for source, destination in zip(sources, destinations, strict=True):
        destination.copy_(source)


def _have_equal_updates(initial: Sequence[Tensor], actual: Sequence[Tensor], expected: Sequence[Tensor]) -> bool:
    """Return whether each `actual` tensor moved from its `initial` value as the `expected` one did."""
    matches = [
        (result - target).float().norm() <= _MAX_UPDATE_ERROR * (target - start).float().norm()
        for start, result, target in zip(initial, actual, expected, strict=True)
    ]
    return bool(torch.stack(matches).all())


@contextmanager
def _disable_garbage_collection() -> Iterator[None]:
    """Collecting an earlier graph, such as one that a traceback kept, would invalidate a capture in progress."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
