"""Train small models with and without the walk, and print their held-out scores as a Markdown table."""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import mean, stdev

import torch
from tasks import TASKS, Task

TEMPERATURES = (0.05, 0.2, 0.5)
BATCH_SIZES = (32, 256)
SEEDS = (0, 1, 2)
WALKS = {
    "no walk": {"steps": 0},
    '`sigma="auto"`': {"steps": 5, "sigma": "auto"},
    "`sigma=0.1`": {"steps": 5, "sigma": 0.1},
}
UPDATE_COUNT = 250


def train_and_score(task: Task, batch_size: int, **settings: object) -> dict[str, float]:
    criterion = task.loss_type(**settings)
    optimizer = torch.optim.Adam(task.model.parameters(), 3e-3, fused=True)
    for _ in range(UPDATE_COUNT):
        optimizer.zero_grad()
        criterion(*task.make_loss_inputs(batch_size)).backward()
        optimizer.step()
    task.model.eval()
    with torch.no_grad():
        return task.compute_scores()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds npz/{scene15,handwritten}.npz and raw/banking77/")
    parser.add_argument("cache_directory", type=Path, help="keeps the sentence embeddings and each finished run")
    arguments = parser.parse_args()
    arguments.cache_directory.mkdir(parents=True, exist_ok=True)

    def get_scores(name: str, temperature: float, batch_size: int, walk: dict, seed: int) -> dict[str, float]:
        run_name = "-".join(map(str, (name, temperature, batch_size, *walk.values(), seed)))
        path = arguments.cache_directory / f"{run_name}.json"
        if not path.exists():
            TASKS[name](arguments.data_directory, arguments.cache_directory)  # loading may draw random numbers
            torch.manual_seed(seed)
            task = TASKS[name](arguments.data_directory, arguments.cache_directory)
            path.write_text(json.dumps(train_and_score(task, batch_size, temperature=temperature, **walk)))
        return json.loads(path.read_text())

    print("| task | score | temperature | batch size |", " | ".join(WALKS), "|")
    print("| --- " * (4 + len(WALKS)) + "|")
    for name in TASKS:
        runs = {
            setting: [[get_scores(name, *setting, walk, seed) for seed in SEEDS] for walk in WALKS.values()]
            for setting in product(TEMPERATURES, BATCH_SIZES)
        }
        for score, (setting, walk_runs) in product(next(iter(runs.values()))[0][0], runs.items()):
            percentages = [[100 * run[score] for run in seed_runs] for seed_runs in walk_runs]
            cells = [name, score, *setting, *(f"{mean(values):.1f} ± {stdev(values):.1f}" for values in percentages)]
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
