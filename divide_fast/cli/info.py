"""`divide-fast info`."""

import platform
from argparse import Namespace

import torch

from divide_fast import __version__
from divide_fast.cli import console
from divide_fast.ops import backend_info


def run(args: Namespace) -> None:
    gpus = [f"cuda:{i} ({torch.cuda.get_device_name(i)})" for i in range(torch.cuda.device_count())]
    fields = {
        console.PROGRAM: __version__,
        "Python": platform.python_version(),
        "PyTorch": torch.__version__,
        "devices": ", ".join(["cpu", *gpus]),
        **backend_info(),
    }
    name_width = max(map(len, fields))
    console.print_info("\n".join(f"{name:<{name_width}}  {value}" for name, value in fields.items()))
