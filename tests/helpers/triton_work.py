"""Count the FLOP, memory traffic, launches and peak memory of a call on an H100, without running anything.

The real launchers run on tensors without storage. Run as a script, this prints the estimates of docs/gpu.md.
"""

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field
from unittest.mock import patch

import torch

from divide_fast.kernels import cost_model, launch, step, tiles
from divide_fast.ops import triton_backend
from tests.helpers.triton_compile import BF16, Call

H100 = tiles.Hardware(90, sm_count=132, memory=80 * 10**9)


@dataclass
class Work:
    flop: int = 0
    matrix_bytes: int = 0  # reads and writes of n x n matrices
    peak_bytes: int = 0  # results included
    launches: Counter = field(default_factory=Counter)
    longest_sum: int = 0  # the most terms in one tensor-core accumulator
    live_bytes: int = 0
    seconds: float = 0.0  # an estimate, at the cost model's rates

    def add(self, name, flop, matrix_bytes, row_bytes=0):
        self.launches[name] += 1
        self.flop += flop
        self.matrix_bytes += matrix_bytes
        rate = cost_model.MATMUL_RATE if name == "matmul" else cost_model.FUSED_RATE
        self.seconds += cost_model.LAUNCH_SECONDS + max(
            flop / rate, (matrix_bytes + row_bytes) / cost_model.MEMORY_RATE
        )

    def add_launch(self, kernel, grid, arguments):
        name, get = kernel.__name__, arguments.get
        entries = math.prod(grid) * arguments["BLOCK_M"] * arguments["BLOCK_N"]
        matrices = map(get, ("scores_ptr", "grads_ptr", "grads_low_ptr", "matrix_ptr"))
        flop, matrix_bytes, row_bytes = 0, sum(x.nbytes for x in matrices if x is not None), 0
        if name in ("softmax_kernel", "gradient_kernel") or get("PRODUCT") in ("streamed", "stored"):
            entries = grid[0] * arguments["BLOCK_M"] * arguments["column_count"]
            self.longest_sum = max(self.longest_sum, arguments["column_count"] // grid[1])
        if name in ("softmax_kernel", "gradient_kernel"):
            has_product = name == "gradient_kernel" or get("mean_ptr") is not None
            dot_count = 1 + 2 * arguments["SPLIT_SCORES"] + has_product * (1 + 2 * arguments["SPLIT_GRADS"])
            flop = 2 * entries * arguments["DIM"] * dot_count
        elif name == "step_kernel" and arguments["PRODUCT"] != "partials":
            part_count = 1 if get("source_low") is None else 2
            flop = 2 * entries * (part_count * arguments["BLOCK_D"] + arguments["GRAPH_DIM"])
            matrix_bytes = 0 if get("matrix") is None else 2 * entries * arguments["BLOCK_D"] // arguments["DIM"]
        elif name == "row_softmax_kernel":
            matrix_bytes *= 2
        elif name in ("split_scores_kernel", "affinity_kernel"):
            flop = 2 * entries * arguments["DIM"] * (1 if get("low_ptr") is None else 3)
        elif "DIM" in arguments:  # a kernel on whole rows moves about 6 bytes per entry, and reads its partial sums
            row_entries = entries // arguments["BLOCK_N"] * get("BLOCK_D", arguments["DIM"])
            row_bytes = row_entries * (6 + 4 * get("partial_count", 0))
        self.add(name, flop, matrix_bytes, row_bytes)

    def add_call(self, function, args):
        a, b, output, _ = args
        self.add("matmul", 2 * a.numel() * b.shape[1], output.nbytes if output.dtype is torch.float16 else a.nbytes)
        self.longest_sum = max(self.longest_sum, len(b))

    def track(self, x):
        self.live_bytes += x.nbytes
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)
        weakref.finalize(x.untyped_storage(), self.release, x.nbytes)
        return x

    def release(self, byte_count):
        self.live_bytes -= byte_count


def count_work(call):
    work, new_empty = Work(), torch.Tensor.new_empty
    token = launch.active_recorder.set(work)
    try:
        with (
            patch.object(type(step.step_kernel), "run", lambda kernel, *args, **options: kernel),
            patch.object(launch, "_run_matmul", lambda *args: None),
            patch.object(triton_backend, "replay", lambda function, **arguments: function(**arguments)),
            patch.object(tiles, "get_hardware", lambda device: H100),
            patch.object(torch.Tensor, "new_empty", lambda *args, **options: work.track(new_empty(*args, **options))),
        ):
            call.run()
    finally:
        launch.active_recorder.reset(token)
    return work


def print_estimates():
    shapes = [
        (1024, 128),
        (4096, 128),
        (16384, 128),
        (4096, 768),
        (16384, 768),
        (32768, 768),
        (262144, 128),
        (262144, 1152),
    ]
    calls = [
        Call(loss, n * (1 + (loss == "ntxent")), d, **BF16) for loss in ("infonce", "clip", "ntxent") for n, d in shapes
    ]
    calls += [Call(n=n) for n in (256, 1024, 4096, 16384, 32768, 65536, 262144)]
    calls += [Call(n=n, d=d) for n, d in ((4096, 512), (16384, 512), (262144, 1152))]
    print("| call | rows x d | launches | products | matrix passes | peak GiB | estimated ms |")
    for call in calls:
        work, entries = count_work(call), call.n**2
        print(
            f"| {call.loss} | {call.n} x {call.d} | {work.launches.total()} | {work.flop / (2 * entries * call.d):.2g} "
            f"| {work.matrix_bytes / (2 * entries):.2g} | {work.peak_bytes / 2**30:.2f} | {1e3 * work.seconds:.3g} |"
        )


if __name__ == "__main__":
    print_estimates()
