"""Print the peak memory, in MB beyond the inputs, of one forward and backward pass: loss_memory.py N."""

import re
import sys
from pathlib import Path

from formulations import make_embeddings

from divide_fast import random_walk_loss


def read_megabytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


query, key = make_embeddings(int(sys.argv[1]), 128)
Path("/proc/self/clear_refs").write_text("5")  # resets the peak
before = read_megabytes("VmRSS")
random_walk_loss(query.requires_grad_(), key).backward()
print(read_megabytes("VmHWM") - before)
