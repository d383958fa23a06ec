"""Measure `batch=` through the estimator on difficult designs, and print the tables of docs/batches.md.

python benchmarks/omics/batch_scenarios.py DATA_DIRECTORY
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from omics_datasets import load_dataset
from sklearn.metrics import adjusted_rand_score

from divide_fast import DIVIDE
from divide_fast.metrics import clustering_scores

SEEDS = range(3)
MAX_ROWS = 700
DESIGNS = ("equal proportions", "different proportions", "absent classes", "confounded")
BATCH_COUNT = 3


def assign_batches(labels: np.ndarray, design: str, rng: np.random.Generator) -> np.ndarray:
    """Return a batch per sample. Class c is favored by, absent from, or confined to batch c % BATCH_COUNT."""
    own_weight, other_weight = dict(zip(DESIGNS, [(1, 1), (4, 1), (0, 1), (1, 0)], strict=True))[design]
    weights = np.where(labels[:, None] % BATCH_COUNT == np.arange(BATCH_COUNT), own_weight, other_weight)
    return rng.multinomial(1, weights / weights.sum(1, keepdims=True)).argmax(1)


def add_batch_effects(view: np.ndarray, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Standardize the columns, then give each a lognormal(0, 0.3) gain and a N(0, 1) offset per batch."""
    shape = BATCH_COUNT, view.shape[1]
    view = (view - view.mean(0)) / view.std(0).clip(1e-9)
    return view * rng.lognormal(0, 0.3, shape)[batch] + rng.normal(size=shape)[batch]


def load_views(data_directory: Path, name: str, view_indices: tuple[int, ...]) -> tuple[list[np.ndarray], np.ndarray]:
    with np.load(data_directory / "npz" / f"{name}.npz") as file:
        labels = file["y"].ravel().astype(int)
        rows = slice(None, None, 1 + len(labels) // MAX_ROWS)
        return [file[f"view{v}"][rows].astype(np.float32) for v in view_indices], labels[rows]


def measure_design(views: list[np.ndarray], labels: np.ndarray, design: str, seed: int) -> list[float]:
    """Return the ARI without effects, uncorrected, corrected, and with a batch held out; and whether the fit warns."""
    rng = np.random.default_rng(seed)
    batch = assign_batches(labels, design, rng)
    shifted = [add_batch_effects(view, batch, rng) for view in views]
    model = DIVIDE(len(np.unique(labels)), random_state=seed)
    results = [model.fit_predict(views), model.fit_predict(shifted), model.fit_predict(shifted, batch=batch)]
    has_warning = any("batch" in message for message in model.warnings_)
    model.fit([view[batch > 0] for view in shifted], batch=batch[batch > 0])
    results.append(model.predict(shifted, batch=batch))
    return [*(adjusted_rand_score(labels, result) for result in results), has_warning]


def measure_random_batch(views: list[np.ndarray], labels: np.ndarray, seed: int) -> list[float]:
    """Return the accuracy without `batch`, and with 2 and 10 random batches."""
    rng = np.random.default_rng(seed)
    model = DIVIDE(len(np.unique(labels)), random_state=seed)
    batches = [None, *(rng.integers(count, size=len(labels)) for count in (2, 10))]
    return [clustering_scores(labels, model.fit_predict(views, batch=batch))["acc"] for batch in batches]


def measure_held_out_batch(data_directory: Path, name: str, seed: int) -> list[float]:
    """Return the ARI on all samples when the fit has every real batch, and when it lacks one."""
    dataset = load_dataset(data_directory, name, seed)
    views, batch, is_labeled = dataset.views, dataset.batch, dataset.labels >= 0
    model = DIVIDE(dataset.class_count, random_state=seed)
    results = [model.fit_predict(views, batch=batch)]
    is_training = batch != np.unique(batch)[seed]
    model.fit([view[is_training] for view in views], batch=batch[is_training])
    results.append(model.predict(views, batch=batch))
    return [adjusted_rand_score(dataset.labels[is_labeled], result[is_labeled]) for result in results]


def print_means(title: str, rows: list[list[float]]) -> None:
    print(f"| {title} |", " | ".join(f"{mean:.2f}" for mean in np.mean(rows, 0)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    directory = parser.parse_args().data_directory
    warnings.simplefilter("ignore")
    view_indices = {"scgem": (0, 1), "tcga_breast": (0, 1), "handwritten": (0, 1)}
    sets = {name: load_views(directory, name, indices) for name, indices in view_indices.items()}
    print("| data | design | no effects | uncorrected | corrected | one batch new in `predict` | warns |")
    for name, (views, labels) in sets.items():
        for design in DESIGNS:
            print_means(f"{name} | {design}", [measure_design(views, labels, design, seed) for seed in SEEDS])
    print("| data | no batch | 2 random batches | 10 random batches |")
    for name, (views, labels) in sets.items():
        print_means(name, [measure_random_batch(views, labels, seed) for seed in SEEDS])
    print("| data | all batches in `fit` | one batch new in `predict` |")
    for name in ("stemcells", "asap_protein"):
        print_means(name, [measure_held_out_batch(directory, name, seed) for seed in SEEDS])


if __name__ == "__main__":
    main()
