"""Fits whose results are kept, one file each, and the tables that are made from them."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from filelock import FileLock, Timeout

from divide_fast.atomic import write_atomically
from divide_fast.metrics import clustering_scores
from study.datasets import load_dataset, make_observed_mask


@dataclass(frozen=True)
class Job:
    kind: str
    data: str
    variant: str
    missing: float = 0.0
    seed: int = 0


@dataclass
class Table:
    """A cell is text, a `Job`, or a list of jobs to average. It shows the mean and spread over `seeds` seeds."""

    name: str
    header: list[str]
    rows: list[list]
    metrics: tuple[str, ...]
    seeds: int
    digits: int = 1

    def jobs(self) -> Iterator[Job]:
        for seed in range(self.seeds):
            for row in self.rows:
                yield from (replace(job, seed=seed) for cell in row for job in _jobs_of(cell))


def _jobs_of(cell: str | Job | list[Job]) -> list[Job]:
    return [] if isinstance(cell, str) else [cell] if isinstance(cell, Job) else cell


@dataclass
class Study:
    data_directory: Path
    directory: Path
    device: str = "cpu"

    def data(self, job: Job, all_views: bool = False) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
        views, labels_true = load_dataset(self.data_directory, job.data, all_views)
        return views, labels_true, make_observed_mask(len(labels_true), len(views), job.missing, job.seed)

    @staticmethod
    def score(labels_true: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        is_labelled = labels_true >= 0
        scores = clustering_scores(labels_true[is_labelled], labels[is_labelled])
        return {name: 100 * value for name, value in scores.items()}

    def path(self, job: Job) -> Path:
        return self.directory / f"{job.kind}-{job.data}-{job.variant}-{job.missing}-{job.seed}.json"

    def run(self, job: Job, runner: Callable[[Job, "Study"], dict[str, float]]) -> None:
        """Runs the job unless it is done, or another process has it."""
        path = self.path(job)
        try:
            with FileLock(path.with_suffix(".lock"), blocking=False):
                if not path.exists():
                    start = time.perf_counter()
                    result = runner(job, self)
                    write_atomically(path, json.dumps(result).encode())
                    shown = {name: round(value, 3) for name, value in result.items()}
                    print(f"{path.stem}: {shown} in {time.perf_counter() - start:.0f} s", flush=True)
        except Timeout:
            pass

    def markdown(self, table: Table) -> str:
        rows = [table.header, ["---"] * len(table.header)]
        rows += [[cell if isinstance(cell, str) else self._cell(table, cell) for cell in row] for row in table.rows]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows)

    def runs(self, jobs: list[Job], metrics: tuple[str, ...], seeds: int) -> list[np.ndarray]:
        """For each seed at which all these jobs are done, their mean in each metric."""
        runs = []
        for seed in range(seeds):
            paths = [self.path(replace(job, seed=seed)) for job in jobs]
            if all(path.exists() for path in paths):
                results = [json.loads(path.read_text()) for path in paths]
                runs.append(np.mean([[result[name] for name in metrics] for result in results], 0))
        return runs

    def _cell(self, table: Table, cell: Job | list[Job]) -> str:
        runs = self.runs(_jobs_of(cell), table.metrics, table.seeds)
        if not runs:
            return "not run"
        figures = [f"{mean:.{table.digits}f}" for mean in np.mean(runs, 0)]
        if len(runs) > 1:
            figures[0] += f" ± {np.std(runs, 0, ddof=1)[0]:.{table.digits}f}"
        return " / ".join(figures) + (f" ({len(runs)} of {table.seeds} seeds)" if len(runs) < table.seeds else "")
