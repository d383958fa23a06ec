"""Small contrastive training tasks, each scored on held-out data."""

import csv
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from divide_fast import ClipLoss, NTXentLoss, RandomWalkLoss, SupConLoss

ENCODER_NAME = "sentence-transformers/all-MiniLM-L6-v2"


@dataclass
class Task:
    model: nn.Module
    loss_type: type[nn.Module]
    make_loss_inputs: Callable[[int], tuple[Tensor, Tensor]]  # encodes a random batch of the given size
    compute_scores: Callable[[], dict[str, float]]


def compute_map_at_r(queries: Tensor, candidates: Tensor, labels: Tensor) -> float:
    """Return the mean average precision at R, the size of a query's class, without the query's own row."""
    cosines = (F.normalize(queries) @ F.normalize(candidates).T).fill_diagonal_(-2)
    relevant_counts = labels.bincount()[labels, None] - 1
    ranks = torch.arange(1, int(relevant_counts.max()) + 1)
    is_hit = (labels[cosines.topk(len(ranks)).indices] == labels[:, None]) & (ranks <= relevant_counts)
    return (is_hit * is_hit.cumsum(1) / ranks / relevant_counts).sum(1).mean().item()


def compute_recall_at_10(queries: Tensor, candidates: Tensor) -> float:
    """Return the fraction of queries whose own pair is among their 10 nearest candidates."""
    nearest = (F.normalize(queries) @ F.normalize(candidates).T).topk(10).indices
    return (nearest == torch.arange(len(queries))[:, None]).any(1).float().mean().item()


@cache
def load_banking77(data_directory: Path, cache_directory: Path, split: str) -> tuple[Tensor, Tensor]:
    """Return the frozen encoder's embeddings of a split's sentences, and their intents."""
    with (data_directory / "raw" / "banking77" / f"{split}.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    path = cache_directory / f"banking77-{split}.npy"
    if not path.exists():
        from sentence_transformers import SentenceTransformer

        np.save(path, SentenceTransformer(ENCODER_NAME).encode([row["text"] for row in rows], batch_size=64))
    labels = np.unique([row["category"] for row in rows], return_inverse=True)[1]
    return torch.from_numpy(np.load(path)), torch.from_numpy(labels)


@cache
def load_split_views(data_directory: Path, name: str) -> tuple[list[Tensor], list[Tensor], Tensor]:
    """Return the first two views of 75% of the samples, those of the others, and the others' labels."""
    with np.load(data_directory / "npz" / f"{name}.npz") as file:
        views = [torch.from_numpy(file[key].astype(np.float32)) for key in ("view0", "view1")]
        labels = torch.from_numpy(np.unique(file["y"], return_inverse=True)[1].ravel())
    train, test = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)).split(len(labels) * 3 // 4)
    views = [(view - view[train].mean(0)) / view[train].std(0) for view in views]
    return [view[train] for view in views], [view[test] for view in views], labels[test]


def make_mlp(feature_count: int) -> nn.Module:
    return nn.Sequential(nn.Linear(feature_count, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 32))


def make_sentence_task(data_directory: Path, cache_directory: Path, use_labels: bool = False) -> Task:
    """A linear head on a frozen encoder. It sees pairs of sentences of one intent, or with `use_labels` the intents."""
    train, labels = load_banking77(data_directory, cache_directory, "train")
    test, test_labels = load_banking77(data_directory, cache_directory, "test")
    head = nn.Linear(train.shape[1], 64, bias=False)
    indices_by_label, class_sizes = labels.argsort(stable=True), labels.bincount()
    class_starts = class_sizes.cumsum(0) - class_sizes

    def make_loss_inputs(batch_size: int) -> tuple[Tensor, Tensor]:
        anchors = torch.randperm(len(train))[:batch_size]
        classes = labels[anchors]
        if use_labels:
            return head(train[anchors]), classes
        positives = indices_by_label[class_starts[classes] + (torch.rand(batch_size) * class_sizes[classes]).long()]
        return head(train[anchors]), head(train[positives])

    def compute_scores() -> dict[str, float]:
        return {"MAP@R": compute_map_at_r(head(test), head(test), test_labels)}

    return Task(head, SupConLoss if use_labels else RandomWalkLoss, make_loss_inputs, compute_scores)


def make_two_tower_task(data_directory: Path, cache_directory: Path) -> Task:
    """One network for each of two descriptors of Scene-15's photographs."""
    train, test, test_labels = load_split_views(data_directory, "scene15")
    towers = nn.ModuleList(make_mlp(view.shape[1]) for view in train)

    def make_loss_inputs(batch_size: int) -> tuple[Tensor, Tensor]:
        rows = torch.randperm(len(train[0]))[:batch_size]
        return towers[0](train[0][rows]), towers[1](train[1][rows])

    def compute_scores() -> dict[str, float]:
        embeddings = towers[0](test[0]), towers[1](test[1])
        return {"MAP@R": compute_map_at_r(*embeddings, test_labels), "recall@10": compute_recall_at_10(*embeddings)}

    return Task(towers, ClipLoss, make_loss_inputs, compute_scores)


def make_simclr_task(data_directory: Path, cache_directory: Path) -> Task:
    """One network on two noisy copies of the pixels of handwritten digits."""
    (train, _), (test, _), test_labels = load_split_views(data_directory, "handwritten")
    encoder = make_mlp(train.shape[1])

    def make_loss_inputs(batch_size: int) -> tuple[Tensor, Tensor]:
        batch = train[torch.randperm(len(train))[:batch_size]].repeat(2, 1)
        return encoder(batch * (torch.rand_like(batch) > 0.3) + 0.5 * torch.randn_like(batch)).chunk(2)

    def compute_scores() -> dict[str, float]:
        return {"MAP@R": compute_map_at_r(encoder(test), encoder(test), test_labels)}

    return Task(encoder, NTXentLoss, make_loss_inputs, compute_scores)


TASKS: dict[str, Callable[[Path, Path], Task]] = {
    "SimCLR": make_simclr_task,
    "two towers": make_two_tower_task,
    "sentence pairs": make_sentence_task,
    "SupCon": lambda *directories: make_sentence_task(*directories, use_labels=True),
}
