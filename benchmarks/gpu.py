"""Time the loss on a GPU beside PyTorch and other packages, and print the tables of docs/gpu.md.

Worker processes compile side by side, and then take turns to time. Without a GPU, set TRITON_INTERPRET=1 to take the
same path at tiny sizes.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import gpu_cases
import torch
import triton
from gpu_cases import Methods, Step

HAS_GPU = torch.cuda.is_available()
MAX_GRAPHED_ROWS = 4096
SECONDS_PER_TIMING = 0.1
LARGE_SCORE_COUNT = 2**29  # beyond this, two workers' PyTorch formulas may not fit in memory together


class Case(NamedTuple):
    call: str
    n: int
    d: int


SHAPES = [(1000, 128), (4096, 128), (16384, 128), (32768, 128), (10000, 256), (3000, 512)]
SHAPES += [(4096, 768), (16384, 768), (1000, 1152), (7000, 1152), (32768, 1152)]
CASES = [
    *(Case(call, n, d) for call in ("clip", "ntxent", "infonce") for n, d in SHAPES),
    *(Case(call, n, d) for call in ("supcon", "clip-fp32") for n, d in ((4096, 128), (8192, 768))),
    *(Case("default", n, 128) for n in (256, 1024, 3000, 4096, 8192, 16384, 20000, 32768, 65536)),
    *(Case("step", n, d) for n, d in ((1000, 512), (4096, 512), (16384, 512), (10000, 768), (3000, 1152))),
    *(Case(f"memory-{call}", 262144, d) for call in ("clip", "ntxent", "walk") for d in (128, 1152)),
]


def measure_ms(step: Step, use_graph: bool) -> float:
    """Return the median time of `step`, called in bursts as a training loop would."""
    if not HAS_GPU:
        start = time.perf_counter()
        step()
        return 1e3 * (time.perf_counter() - start)
    run: Any = step
    if use_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            step()
        run = graph.replay

    def time_burst(call_count: int) -> float:
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(call_count):
            run()
        stop.record()
        stop.synchronize()
        return start.elapsed_time(stop) / call_count

    first_ms = time_burst(1)
    if first_ms > 3e3 * SECONDS_PER_TIMING:
        return first_ms
    call_count = max(1, int(1e3 * SECONDS_PER_TIMING / 5 / time_burst(1)))
    return statistics.median(time_burst(call_count) for _ in range(5))


def make_methods(case: Case) -> Methods:
    call, n, d = case.call.removeprefix("memory-"), case.n, case.d
    if call == "default":
        methods = gpu_cases.make_default_methods(n, d)
    elif call in ("step", "walk"):
        peers = {"two steps": gpu_cases.make_walk_step(n, d, 2)} if call == "step" else {}
        peers |= {"matmul": gpu_cases.make_matmul_step(n, n, d)} if call == "step" else {}
        methods = Methods(gpu_cases.make_walk_step(n, d, 5), peers, {}, 2 * n * n * d)
    else:
        dtype = torch.float32 if call.endswith("-fp32") else torch.bfloat16
        methods = gpu_cases.make_contrastive_methods(call.removesuffix("-fp32"), n, d, dtype)
    return methods._replace(peers={}, packages={}) if case.call.startswith("memory") else methods


def warm_up(case: Case) -> Methods:
    """Compile the methods of `case`, and drop the peers that cannot run it."""
    methods = make_methods(case)
    methods.ours()
    for group in (methods.peers, methods.packages):
        for name, step in list(group.items()):
            try:
                step()
            except (RuntimeError, triton.TritonError) as error:
                print(f"{name} failed on {case}: {str(error)[:200]}", flush=True)
                del group[name]
            torch.cuda.empty_cache()
    return methods


def measure_case(case: Case, methods: Methods) -> dict[str, Any]:
    result: dict[str, Any] = case._asdict() | {"flop": methods.flop}
    if case.call.startswith("memory") and HAS_GPU:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        result["ours"] = measure_ms(methods.ours, False)
        gradient_bytes = (1 if case.call == "memory-walk" else 2) * 2 * case.n * case.d
        return result | {"GiB": (torch.cuda.max_memory_allocated() - before - gradient_bytes) / 2**30}
    use_graph = case.n <= MAX_GRAPHED_ROWS
    result["ours"], result["ours eager"] = measure_ms(methods.ours, use_graph), measure_ms(methods.ours, False)
    result["peers"] = {name: measure_ms(step, use_graph) for name, step in methods.peers.items()}
    result["peers eager"] = {name: measure_ms(step, False) for name, step in methods.peers.items() if use_graph}
    result["packages"] = {name: measure_ms(step, use_graph) for name, step in methods.packages.items()}
    if methods.exact is not None and methods.peers:
        exact, peer = methods.exact(), next(iter(methods.peers.values()))
        result["error"], result["peer error"] = (
            float((x() - exact).norm() / exact.norm()) for x in (methods.ours, peer)
        )
    return result


def run_worker(cases: list[Case], barrier: Any, lock: Any, results: Any) -> None:
    torch._dynamo.config.recompile_limit = len(CASES)
    try:
        methods = []
        for case in cases:
            score_count = (2 * case.n if case.call == "ntxent" else case.n) ** 2
            with lock if score_count > LARGE_SCORE_COUNT and case.call != "default" else nullcontext():
                methods.append(warm_up(case))
                torch.cuda.empty_cache()
    finally:
        barrier.wait()
    with lock:
        for case in cases:
            result = measure_case(case, methods.pop(0))
            print(json.dumps(result), flush=True)
            results.append(result)
            torch.cuda.empty_cache()


def format_table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def format_tables(results: list[dict[str, Any]], peak_rate: float) -> str:
    losses, steps, memory = [], [], []
    for result in results:
        ours, shape = result["ours"], f"{result['n']} x {result['d']}"
        if result["call"].startswith("memory"):
            memory.append([result["call"].removeprefix("memory-"), shape, f"{ours:.0f}", f"{result.get('GiB', 0):.2f}"])
            continue
        if result["call"] == "step":
            ours = (ours - result["peers"].pop("two steps")) / 3
        peer, share = min(result["peers"].values()), f"{1e3 * result['flop'] / ours / peak_rate:.0%}"
        if result["call"] == "step":
            steps.append([shape, f"{ours:.3g}", f"{peer:.3g}", f"{ours / peer:.2f}", share])
            continue
        eager = result["peers eager"] and f"{result['ours eager']:.2g} / {min(result['peers eager'].values()):.2g}"
        packages = " / ".join(f"{ms:.3g}" for ms in result["packages"].values())
        errors = f"{result['error']:.0e} / {result['peer error']:.0e}" if "error" in result else ""
        losses.append(
            [
                result["call"],
                shape,
                f"{ours:.3g}",
                f"{peer:.3g}",
                f"{peer / ours:.2f}x",
                share,
                packages,
                eager or "",
                errors,
            ]
        )
    header = ["call", "n x d", "ours", "peer", "speedup", "share of peak", "memeff / inf-cl"]
    return "\n\n".join([
        format_table([*header, "eager: ours / peer", "error: ours / peer"], losses),
        format_table(["n x d", "one step", "fp16 matmul", "ratio", "share of peak"], steps),
        format_table(["call", "n x d", "ms", "GiB"], memory),
    ])  # fmt: skip


def main() -> None:
    calls = list(dict.fromkeys(case.call for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--call", nargs="+", choices=calls, default=calls)
    parser.add_argument("--shape", nargs=2, type=int, metavar=("N", "D"), help="time this shape alone")
    parser.add_argument("--workers", type=int, default=min(16, os.cpu_count() or 1))
    parser.add_argument("--output", type=Path, help="a JSON file for the raw timings")
    args = parser.parse_args()
    cases = [case for case in CASES if case.call in args.call]
    if args.shape or not HAS_GPU:
        cases = [Case(call, *(args.shape or (20, 16))) for call in args.call]

    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    context, worker_count = multiprocessing.get_context("spawn"), min(args.workers, len(cases))
    with context.Manager() as manager:
        shared = context.Barrier(worker_count), context.Lock(), manager.list()
        workers = [
            context.Process(target=run_worker, args=(cases[i::worker_count], *shared)) for i in range(worker_count)
        ]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        results = sorted(shared[2], key=lambda result: cases.index(Case(result["call"], result["n"], result["d"])))
    if args.output:
        args.output.write_text(json.dumps(results))

    size = 8192 if HAS_GPU else 64
    matmul = gpu_cases.make_matmul_step(size, size, size)
    matmul()
    peak_rate = 2e3 * size**3 / measure_ms(matmul, False)
    device = torch.cuda.get_device_name() if HAS_GPU else "Triton's interpreter"
    print(f"\n{device}, torch {torch.__version__}, Triton {triton.__version__}, matmul {peak_rate / 1e12:.0f} TFLOPS.")
    print(format_tables(results, peak_rate))
    if len(results) < len(cases):
        raise SystemExit(f"{len(cases) - len(results)} of {len(cases)} cases failed")


if __name__ == "__main__":
    main()
