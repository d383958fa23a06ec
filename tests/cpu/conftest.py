import pytest
import torch

from divide_fast.native import extension


@pytest.fixture(autouse=True)
def require_extension():
    if extension is None:
        pytest.skip("the C++ kernels are not built")


@pytest.fixture
def set_thread_count():
    """`torch.set_num_threads`, restored after the test."""
    previous_count = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(previous_count)
