"""Embeddings as the loss sees them in training. Generated clusters make an unusually sparse heat kernel."""

from collections import deque
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import Tensor

from divide_fast import DIVIDE
from divide_fast.ops import cpu_backend

MAX_STEPS = {"auto": None, "paper": 120}


def capture_embeddings(data_directory: Path, preset: str) -> tuple[Tensor, Tensor]:
    """Fit DIVIDE on Scene-15, and return the queries and keys of one view in its last two steps."""
    calls, forward = deque(maxlen=3), cpu_backend.forward

    def record_forward(inputs, *args):
        calls.append((inputs.query[0].detach().float().clone(), inputs.key.detach().float().clone()))
        return forward(inputs, *args)

    with np.load(data_directory / "npz" / "scene15.npz") as file:
        views = [file["view0"], file["view1"]]
    with mock.patch.object(cpu_backend, "forward", record_forward):
        DIVIDE(15, preset=preset, max_steps=MAX_STEPS[preset], device="cpu", random_state=0).fit(views)
    # The calls alternate between the two views.
    query, key = (torch.cat(batches) for batches in zip(calls[2], calls[0], strict=True))
    return query, key
