import warnings
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

collect_ignore_glob = [] if find_spec("triton") else ["test_*.py"]


@pytest.fixture
def tiny_gpu(monkeypatch):
    """Make 200 rows take the paths of a large batch: split columns, a peeled diagonal, two-level sums and strips."""
    tiles, blocked_softmax = (import_module(f"divide_fast.kernels.{name}") for name in ("tiles", "blocked_softmax"))
    gpu = tiles.get_hardware(torch.device("cuda" if torch.cuda.is_available() else "cpu"))._replace(memory=2**20)

    def configure(**fields):
        monkeypatch.setattr(tiles, "get_hardware", lambda device: gpu._replace(**fields))

    monkeypatch.setattr(tiles, "MIN_PEELED_TILES", 2)
    monkeypatch.setattr(blocked_softmax, "_MIN_SELF_STRIP_ROWS", gpu.padding)
    clear_recordings = import_module("divide_fast.kernels.launch_cache").get_recordings.cache_clear
    clear_recordings()
    yield configure
    clear_recordings()


@pytest.fixture
def single_products(monkeypatch):
    """Give a small batch the precision of a large one."""
    monkeypatch.setattr("divide_fast.kernels.cost_model._MIN_SINGLE_ROWS", 0)


@pytest.fixture(autouse=True)
def poison_buffers(monkeypatch):
    """New buffers hold NaN, so that reading one before it is written shows."""

    def new_empty(x, *shape, **options):
        buffer = x.new_zeros(*shape, **options)
        return buffer.fill_(torch.nan if buffer.is_floating_point() else 255)  # such bytes are NaN too

    monkeypatch.setattr(torch.Tensor, "new_empty", new_empty)


@pytest.fixture(autouse=True)
def ignore_interpreter_warnings():
    """The interpreter computes with NumPy, which warns of every infinity."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton")
        yield
