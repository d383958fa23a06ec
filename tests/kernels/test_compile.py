"""Ahead-of-time compilation, in a process of its own, where Triton is not interpreting."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.skipif(not find_spec("triton"), reason="Triton is not installed")
def test_a_sample_of_the_table_compiles_within_its_limits():
    script = Path(__file__).parents[1] / "helpers" / "triton_compile.py"
    command = [sys.executable, script, "--target", "90", "86", "gfx942", "--call", "clip"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("gradient_kernel") == 3
