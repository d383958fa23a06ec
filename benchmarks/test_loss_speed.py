"""Forward and backward time of the loss on the CPU. loss_tables.py turns a run into the docs' tables."""

import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import formulations
import pytest
import torch
from formulations import FORMULATIONS, SIGMA, STEPS, compute_transition, make_embeddings
from loss_embeddings import capture_embeddings

from divide_fast import ClipLoss, NTXentLoss, SupConLoss, random_walk_loss, transition_matrix

SECONDS = 0.3  # for each measurement


@dataclass(frozen=True)
class Workload:
    n: int = 1024
    d: int = 128
    source: str = "clusters"  # or "collapsed", or the preset of a DIVIDE fit
    steps: int = STEPS
    sets: int = 1
    negatives: int = 0
    masked: bool = False
    key_grads: bool = False
    dtype: torch.dtype = torch.float32
    thread_count: int | None = None

    def __str__(self):
        return f"{self.source}, {self.n} x {self.d}"


WALKS = [
    Workload(256),
    Workload(1024),
    Workload(1531, 200),
    Workload(2003, 48),
    Workload(256, 64, "auto"),
    Workload(256, source="paper"),
    Workload(1024, source="paper"),
    Workload(1531, source="paper"),
    Workload(256, source="collapsed"),
    Workload(1024, source="collapsed"),
]
MODULE_SHAPES = [(1000, 128), (1000, 768), (1531, 384), (2048, 768), (8192, 128), (8192, 768)]
VARIANTS = {
    "key gradients": Workload(key_grads=True),
    "a mask": Workload(masked=True),
    "4 query sets": Workload(sets=4),
    "16384 negatives": Workload(negatives=16384),
    "bf16": Workload(dtype=torch.bfloat16),
    "t = 0": Workload(steps=0),
    "t = 64": Workload(steps=64),
    "d = 16": Workload(d=16),
    "d = 2048": Workload(d=2048),
    "n = 32": Workload(32),
    "n = 100": Workload(100),
    "n = 4096": Workload(4096),
    "n = 8192": Workload(8192),
    "one thread": Workload(thread_count=1),
}


@pytest.fixture
def load_embeddings(request):
    """Return a function from a workload to its queries and keys. Captured ones are kept in pytest's cache."""

    def load(workload):
        if workload.source == "clusters":
            return make_embeddings(workload.n, workload.d)
        if workload.source == "collapsed":
            return make_embeddings(workload.n, workload.d, cluster_count=1)
        path = request.config.cache.mkdir("embeddings") / f"{workload.source}.pt"
        if not path.exists():
            if "DIVIDE_FAST_DATA" not in os.environ:
                pytest.skip("DIVIDE_FAST_DATA does not name a directory of public data sets")
            torch.save(capture_embeddings(Path(os.environ["DIVIDE_FAST_DATA"]), workload.source), path)
        query, key = (x[: workload.n].clone() for x in torch.load(path))
        assert key.shape == (workload.n, workload.d)
        return query, key

    return load


def run_benchmark(benchmark, function, table, row, column, is_slow=False):
    """Time `function` for about SECONDS, or once if it `is_slow`, and record its cell in the tables."""
    benchmark.group = f"{table}: {row}"
    benchmark.extra_info.update(table=table, row=str(row), column=column)
    if is_slow:
        return benchmark.pedantic(function)
    start, call_count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < SECONDS / 5:
        function()
        call_count += 1
    return benchmark.pedantic(function, rounds=max(3, int(SECONDS * call_count / elapsed)))


def make_training_step(workload, embeddings, compute_loss):
    query, key = (x.to(workload.dtype) for x in embeddings)
    query = query if workload.sets == 1 else query.repeat(workload.sets, 1, 1)
    leaves = [query.requires_grad_(), *([key.requires_grad_()] if workload.key_grads else [])]
    return lambda: torch.autograd.grad(compute_loss(query, key), leaves)[0]


def make_fused_step(workload, embeddings, backend):
    mask = torch.arange(workload.n) % 5 > 0 if workload.masked else None
    negatives = make_embeddings(workload.negatives, workload.d)[0] if workload.negatives else None
    settings = {"mask": mask, "negatives": negatives, "steps": workload.steps, "backend": backend}
    return make_training_step(workload, embeddings, lambda query, key: random_walk_loss(query, key, **settings))


def make_module_steps(name, n, d):
    """Return the training steps of a module and of its eager formulas, by column, on n rows of scores."""
    query, key = make_embeddings(n, d)
    if name == "CLIP":
        leaves = [query, key, torch.tensor(1 / 0.07)]
        losses = {
            "auto": ClipLoss(),
            "eager": formulations.compute_open_clip_loss,
            "transposed": formulations.compute_transposed_clip_loss,
        }
    elif name == "SimCLR":
        leaves = [query[: n // 2].clone(), key[: n // 2].clone()]
        losses = {"auto": NTXentLoss(0.5), "eager": lambda *views: formulations.compute_simclr_loss(*views, 0.5)}
    else:
        leaves, labels, module = [query], torch.arange(n) % 100, SupConLoss(0.1)
        losses = {
            "auto": lambda x: module(x, labels),
            "eager": lambda x: formulations.compute_supcon_loss(x, labels, 0.1),
        }
    leaves = [x.requires_grad_() for x in leaves]
    return {column: lambda loss=loss: torch.autograd.grad(loss(*leaves), leaves)[0] for column, loss in losses.items()}


def assert_close(actual, expected):
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("name", "n", "d", "column"),
    [
        (name, n, d, column)
        for name in ("CLIP", "SimCLR", "SupCon")
        for n, d in MODULE_SHAPES
        for column in make_module_steps(name, 2, 2)
    ],
)
def test_modules(benchmark, name, n, d, column):
    steps = make_module_steps(name, n, d)
    grad = run_benchmark(benchmark, steps[column], "modules", f"{name}, {n} x {d}", column, is_slow=n >= 8192)
    if column != "auto" and n < 4096:
        assert_close(steps["auto"](), grad)


@pytest.mark.parametrize("method", ["auto", *FORMULATIONS])
@pytest.mark.parametrize("workload", WALKS, ids=str)
def test_walk(benchmark, load_embeddings, workload, method):
    embeddings = load_embeddings(workload)
    fused_step = make_fused_step(workload, embeddings, "auto")
    step = make_training_step(workload, embeddings, FORMULATIONS[method]) if method in FORMULATIONS else fused_step
    step()  # compiles
    assert_close(fused_step(), run_benchmark(benchmark, step, "walk", workload, method))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", VARIANTS)
def test_variants(benchmark, request, load_embeddings, name, backend):
    workload, thread_count = VARIANTS[name], torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(thread_count))
    torch.set_num_threads(workload.thread_count or thread_count)
    step = make_fused_step(workload, load_embeddings(workload), backend)
    run_benchmark(benchmark, step, "variants", name, backend, is_slow=workload.n >= 8192)


@pytest.mark.parametrize("method", ["auto", "matrix_power"])
@pytest.mark.parametrize(("n", "steps"), [(32, 5), (256, 5), (1024, 5), (1024, 64)])
def test_transition_matrix(benchmark, n, steps, method):
    z = make_embeddings(n, 128)[1]

    def compute_power():
        if method == "auto":
            return transition_matrix(z, sigma=SIGMA, steps=steps)
        return torch.matrix_power(compute_transition(torch.nn.functional.normalize(z)), steps)

    run_benchmark(benchmark, compute_power, "transition", f"n = {n}, t = {steps}", method)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("n", [8192, 32768])
def test_memory(benchmark, n):
    command = [sys.executable, Path(__file__).with_name("loss_memory.py"), str(n)]
    process = benchmark.pedantic(lambda: subprocess.run(command, capture_output=True, check=True))
    benchmark.extra_info.update(table="memory", row=str(n), column="auto", megabytes=float(process.stdout))
    assert benchmark.extra_info["megabytes"] < 300
