"""Figures 3 to 6 of the DIVIDE paper, drawn from the cached results."""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.manifold import TSNE

from divide_fast import transition_matrix
from study.divide_paper import SEEDS
from study.jobs import Job, Study


def draw(study: Study, output_directory: Path) -> None:
    plt.rcParams |= {"figure.constrained_layout.use": True, "savefig.dpi": 90}
    _plot_curves(study).savefig(output_directory / "divide-curves.png")
    if (path := study.directory / "figures.npz").exists():
        with np.load(path) as cached:
            _plot_matrices_and_embeddings(dict(cached)).savefig(output_directory / "divide-embedding.png")


def _plot_curves(study: Study) -> plt.Figure:
    figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.4))
    rates = {rate: Job("divide-paper", "scene15", "full", rate / 100) for rate in range(0, 100, 10)}
    walks = {0: "none", 1: "walk 1", 3: "walk 3", 5: "full", 10: "walk 10"}
    steps = {count: Job("divide-paper", "scene15", variant) for count, variant in walks.items()}
    panels = [
        (left, rates, "Figure 3: incomplete samples (%)", ("acc", "nmi", "ari"), {0: 49.1, 50: 46.8}),
        (right, steps, "Figure 4: steps of the walk", ("acc",), {0: 48.0, 5: 49.1}),
    ]
    for axes, jobs, label, metrics, paper in panels:
        runs = {x: results for x, job in jobs.items() if (results := study.runs([job], metrics, SEEDS))}
        mean, low, high = (np.array([reduce(run, 0) for run in runs.values()]) for reduce in (np.mean, np.min, np.max))
        for column, name in enumerate(metrics if runs else ()):
            axes.plot(list(runs), mean[:, column], marker=".", label=name.upper())
            axes.fill_between(list(runs), low[:, column], high[:, column], alpha=0.2)
        axes.plot(list(paper), list(paper.values()), "k*", label="the paper's ACC")
        axes.set_xlabel(label)
    left.legend(loc="center left")
    return figure


def _plot_matrices_and_embeddings(cached: dict[str, np.ndarray]) -> plt.Figure:
    figure, (top, bottom) = plt.subplots(2, 4, figsize=(10, 5.4), subplot_kw={"xticks": [], "yticks": []})
    labels_true, latent = cached.pop("labels_true"), cached.pop("latent")
    order = np.argsort(labels_true, kind="stable")
    matrices = {f"M^{t}": transition_matrix(torch.from_numpy(latent[order]), steps=t).numpy() for t in (1, 3, 5)}
    for axes, (title, matrix) in zip(top, matrices.items(), strict=False):
        axes.imshow(np.log10(matrix.clip(1e-7)), vmin=-7, vmax=-2, cmap="Blues")
        axes.set_title(f"${title}$")
    top[3].imshow(labels_true[order, None] == labels_true[order], cmap="Blues")
    top[3].set_title("same class")
    for axes, (title, embedding) in zip(bottom, cached.items(), strict=True):
        axes.scatter(*TSNE(random_state=0).fit_transform(embedding).T, c=labels_true, s=4, cmap="tab20")
        axes.set_title(title)
    return figure
