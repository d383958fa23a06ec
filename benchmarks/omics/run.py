"""Compare ARI and CPU time on the omics data sets, and print a Markdown table.

    OMP_NUM_THREADS=1 python benchmarks/omics/run.py DATA_DIRECTORY CACHE_DIRECTORY [--methods NAME ...]

The peers need `pip install scanpy igraph harmonypy mofapy2 snfpy`. Each run is cached as a JSON file, so the methods
can be run from separate environments; the table has every method in the cache.
"""

import argparse
import json
import time
import warnings
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from omics_datasets import DATASET_NAMES, Dataset, load_dataset
from sklearn.metrics import adjusted_rand_score

METHODS = ("divide", "divide_without_batch", "scanpy", "harmony", "mofa", "snf")


def run_method(method: str, dataset: Dataset, seed: int) -> np.ndarray | None:
    if not method.startswith("divide"):
        import peers

        return getattr(peers, f"run_{method}")(dataset, seed)
    if method == "divide_without_batch" and dataset.batch is None:
        return None
    from divide_fast import DIVIDE

    model = DIVIDE(dataset.class_count, random_state=seed, device="cpu")
    batch = dataset.batch if method == "divide" else None
    return model.fit_predict(dataset.views, mask=dataset.observed_mask, batch=batch)


def measure_run(method: str, dataset: Dataset, seed: int) -> dict[str, float]:
    start_time = time.process_time()
    labels = run_method(method, dataset, seed)
    seconds = time.process_time() - start_time
    if labels is None:
        return {}
    labeled_mask = dataset.labels >= 0
    return {"ari": adjusted_rand_score(dataset.labels[labeled_mask], labels[labeled_mask]), "seconds": seconds}


def format_table(cache_directory: Path) -> str:
    """Return the mean ARI and the median CPU time over seeds. The median excludes imports and JIT compilation."""
    runs = pd.DataFrame(json.loads(path.read_text()) for path in cache_directory.glob("*.json")).dropna()
    cells = {
        key: f"{group['ari'].mean():.2f} ({group['seconds'].median():.2f} s)"
        for key, group in runs.groupby(["dataset", "method"])
    }
    rows = [["data", *METHODS], ["---"] * (1 + len(METHODS))]
    rows += [[name, *(cells.get((name, method), "") for method in METHODS)] for name in DATASET_NAMES]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("cache_directory", type=Path)
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=METHODS)
    parser.add_argument("--datasets", nargs="+", choices=DATASET_NAMES, default=DATASET_NAMES)
    parser.add_argument("--seed-count", type=int, default=3)
    args = parser.parse_args()
    args.cache_directory.mkdir(parents=True, exist_ok=True)
    warnings.simplefilter("ignore")
    for name, seed, method in product(args.datasets, range(args.seed_count), args.methods):
        path = args.cache_directory / f"{name}-{method}-{seed}.json"
        if not path.exists():
            result = measure_run(method, load_dataset(args.data_directory, name, seed), seed)
            path.write_text(json.dumps({"dataset": name, "method": method, "seed": seed, **result}))
    print(format_table(args.cache_directory))


if __name__ == "__main__":
    main()
