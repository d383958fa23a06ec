import os
from pathlib import Path

# OpenMP reads this when torch loads. Spinning threads would take the cores from the other test processes.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import pytest
import torch

from divide_fast.native import extension

# Triton reads this at its first import, which torch.compile may cause before any Triton test is collected.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session")
def shared_data():
    """The directory of public data sets that DIVIDE_FAST_DATA names."""
    directory = os.environ.get("DIVIDE_FAST_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("DIVIDE_FAST_DATA does not name a directory of public data sets")
    return Path(directory)


@pytest.fixture(params=extension.supported_isas() if extension else [])
def isa(request):
    """Each instruction set of the C++ kernels in turn."""
    previous_isa = extension.current_isa()
    extension.select_isa(request.param)
    yield
    extension.select_isa(previous_isa)
