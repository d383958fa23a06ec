"""The graphed step, on a GPU or with a stand-in for CUDA graphs."""

import gc
from contextlib import contextmanager, nullcontext
from unittest.mock import Mock

import pytest
import torch

from divide_fast.training.cuda_graph import GraphedStep

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEP_COUNT = 6


class SummingStep:
    """Adds each batch to `total`. Without a GPU, it also simulates its own capture and replay."""

    def __init__(self, fault=None):
        self.fault, self.total = fault, torch.zeros(3, device=DEVICE)
        self.eager_count, self.is_capturing, self.was_collecting = 0, False, None

    def __call__(self, tensors):
        (batch,) = tensors
        if not (self.is_capturing if DEVICE == "cpu" else torch.cuda.is_current_stream_capturing()):
            self.eager_count += 1
            return self.total.add_(batch).sum()
        self.was_collecting = gc.isenabled()
        output = self.total.sum()
        if self.fault == "capture":
            raise RuntimeError("not capturable")
        source = {"stale input": torch.ones_like(batch), "nan": torch.full_like(batch, torch.nan)}.get(
            self.fault, batch
        )
        self.replay = lambda: output.copy_(self.total.add_(source).sum())
        if DEVICE == "cuda":
            self.replay()
        return output

    @contextmanager
    def capture(self, graph, **options):
        self.is_capturing, graph.replay = True, lambda: self.replay()
        try:
            yield
        finally:
            self.is_capturing = False


def assert_same_as_eager(step, monkeypatch):
    if DEVICE == "cpu":
        for name in ("Stream", "current_stream", "CUDAGraph"):
            monkeypatch.setattr(torch.cuda, name, Mock())
        monkeypatch.setattr(torch.cuda, "stream", nullcontext)
        monkeypatch.setattr(torch.cuda, "graph", step.capture)
    graphed = GraphedStep(step, [step.total])
    batches = torch.arange(3.0 * STEP_COUNT, device=DEVICE).view(STEP_COUNT, 3)
    assert [float(graphed([batch])) for batch in batches] == batches.sum(1).cumsum(0).tolist()
    assert step.total.tolist() == batches.sum(0).tolist()
    assert step.was_collecting is False
    assert gc.isenabled()


@pytest.mark.filterwarnings("error:divide_fast")
def test_a_verified_graph_replaces_the_eager_step(monkeypatch):
    step = SummingStep()
    assert_same_as_eager(step, monkeypatch)
    assert step.eager_count == GraphedStep.WARMUP_STEPS + 1


@pytest.mark.parametrize(
    ("fault", "message"), [("capture", "not capturable"), ("stale input", "differed"), ("nan", "differed")]
)
def test_a_faulty_graph_warns_once_and_changes_no_result(fault, message, monkeypatch):
    step = SummingStep(fault)
    with pytest.warns(RuntimeWarning, match=message) as warnings:
        assert_same_as_eager(step, monkeypatch)
    assert len(warnings) == 1
    assert step.eager_count == STEP_COUNT
