"""Time and memory of default fits as the samples, features, views and clusters grow (Linux only).

    python benchmarks/scale.py [CASE...] [--device cuda] [--method CIMICGAN] [--busy]

Each case runs in its own process, after a small fit that loads the libraries. The data are Gaussian clusters, of which
the first holds 0.5% of the samples where the case chooses the cluster count.
"""

import argparse
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import divide_fast
from divide_fast.metrics import clustering_scores


@dataclass(frozen=True)
class Case:
    sample_count: int
    view_count: int = 2
    feature_count: int = 100
    cluster_count: int = 20
    missing_fraction: float = 0.3
    chooses_k: bool = False
    center_std: float = 1.0  # the noise has 1


CASES = {
    "10k-samples": Case(10**4, chooses_k=True),
    "100k-samples": Case(10**5, chooses_k=True),
    "1m-samples": Case(10**6, chooses_k=True),
    "1m-overlapping": Case(10**6, center_std=0.4),
    "4-views": Case(600, view_count=4, cluster_count=5),
    "8-views": Case(600, view_count=8, cluster_count=5),
    "16-views": Case(600, view_count=16, cluster_count=5),
    "100-clusters": Case(20_000, cluster_count=100, missing_fraction=0),
    "1000-clusters": Case(20_000, cluster_count=1000, missing_fraction=0),
    "1k-features": Case(3000, feature_count=1000),
    "10k-features": Case(3000, feature_count=10_000),
}


def generate_views(case: Case) -> tuple[list[np.ndarray], np.ndarray]:
    rng, n, k = np.random.default_rng(0), case.sample_count, case.cluster_count
    labels_true = rng.choice(k, n, p=[0.005] + [0.995 / (k - 1)] * (k - 1)) if case.chooses_k else np.arange(n) % k
    # Each view misses its own arc of a circle, so every sample keeps a view.
    positions, views = rng.random(n), []
    for view_index in range(case.view_count):
        view = rng.standard_normal((n, case.feature_count), np.float32)
        centers = case.center_std * rng.standard_normal((k, case.feature_count), np.float32)
        for start in range(0, n, 8192):
            view[start : start + 8192] += centers[labels_true[start : start + 8192]]
        view[(positions + view_index / case.view_count) % 1 < case.missing_fraction] = np.nan
        views.append(view)
    return views, labels_true


def read_memory_gigabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e9


@contextmanager
def occupy_cores(is_enabled: bool) -> Iterator[None]:
    """Keep one spinning process per core running."""
    count = len(os.sched_getaffinity(0)) if is_enabled else 0
    processes = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def measure_fit(name: str, arguments: argparse.Namespace) -> str:
    case, estimator = CASES[name], getattr(divide_fast, arguments.method)
    estimator(3, device=arguments.device, max_steps=12).fit(generate_views(Case(400, cluster_count=3))[0])
    model = estimator("auto" if case.chooses_k else case.cluster_count, device=arguments.device, random_state=0)
    views, labels_true = generate_views(case)
    with occupy_cores(arguments.busy):
        memory_before, start = read_memory_gigabytes("VmRSS"), time.perf_counter()
        model.fit(views)
        seconds, memory = time.perf_counter() - start, read_memory_gigabytes("VmHWM") - memory_before
    accuracy = clustering_scores(labels_true, model.labels_)["acc"]
    return f"| {name} | {seconds:.1f} | {memory:.2f} | {model.n_clusters_} | {100 * accuracy:.2f} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", choices=CASES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--method", default="DIVIDE", choices=["DIVIDE", "CIMICGAN"])
    parser.add_argument("--busy", action="store_true", help="run one spinning process per core meanwhile")
    arguments = parser.parse_args()
    print("| case | seconds | GB beyond the input | clusters | ACC |\n" + "| --- " * 5 + "|")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in arguments.cases or CASES:
            print(pool.submit(measure_fit, name, arguments).result(), flush=True)


if __name__ == "__main__":
    main()
