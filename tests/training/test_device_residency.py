"""No stage leaves the device or synchronizes in a loop. Meta tensors have no values, so reading one raises."""

import numpy as np
import pytest
import torch

from divide_fast.linalg import eigensolver
from divide_fast.linalg.dense import fit_ridge
from divide_fast.linalg.kmeans import run_kmeans
from divide_fast.linalg.neighbors import find_multiview_neighbors, find_nearest
from divide_fast.linalg.pca import compute_principal_components
from divide_fast.linalg.sparse import SparseMatrix
from divide_fast.models.cimic_gan import CimicNetwork
from divide_fast.models.divide import DivideNetwork
from divide_fast.training.loop import Stage, Trainer
from divide_fast.training.optimizer import Optimizer
from divide_fast.training.samples import Samples

META = torch.device("meta")
FEATURE_COUNTS = (5, 3, 4)
MASK = np.arange(40)[:, None] % 4 != np.arange(3)


def make_network(name):
    arguments = FEATURE_COUNTS, [1.0, 0.5, 2.0], torch.Generator(), [8], 4
    if name == "divide":
        return DivideNetwork(*arguments, decoder=6, dropout=0.2, plain_decoders=False).to(META)
    return CimicNetwork(*arguments, dropout=0.2, softmax=name == "cimic-paper").to(META)


def make_graph():
    distances, indices = find_nearest(*[torch.empty(600, 8, device=META)] * 2, 5)
    return SparseMatrix.from_neighbors(indices, distances).symmetrize()


@pytest.mark.parametrize("name", ["divide", "cimic", "cimic-paper"])
def test_training_reads_from_the_device_only_after_each_stage(name, monkeypatch):
    network, checked_steps = make_network(name), []
    losses = [lambda batch: network.compute_loss(batch, steps=5)]
    if name != "divide":
        losses.append(network.compute_adversarial_loss)
    views = [torch.zeros(40, feature_count) for feature_count in FEATURE_COUNTS]
    samples = Samples(views, MASK, np.zeros((40, 2), int), META, torch.float32)
    optimizer = Optimizer(network, torch.float32, (0.9, 0.99), 1e-8, 0.98)
    monkeypatch.setattr(Trainer, "_check_finite", lambda trainer: checked_steps.append(trainer.global_step))
    Trainer(
        network, optimizer, samples, [Stage(loss, np.arange(40), 16, 2, lambda _: 1e-3) for loss in losses], 0
    ).run()
    assert checked_steps == [2, 4][: len(losses)]


@pytest.mark.parametrize("name", ["divide", "cimic"])
def test_inference_stays_on_the_device(name):
    views = [torch.empty(40, feature_count, device=META) for feature_count in FEATURE_COUNTS]
    embeddings = make_network(name).embed(views, torch.from_numpy(MASK).to(META))
    assert [(x.device, x.shape) for x in embeddings] == [(META, (40, 4))] * 3


@pytest.mark.parametrize(
    "compute",
    [
        lambda x: run_kmeans(x, 20, 0, run_count=2, max_iterations=2),
        lambda x: compute_principal_components(x[:, :9], 4, 0),
        lambda x: compute_principal_components(x, 4, 0),
        lambda x: compute_principal_components(make_graph(), 4, 0),
        lambda x: [fit_ridge(x, x), find_multiview_neighbors([x, x], 3)],
    ],
    ids=["k-means", "exact PCA", "randomized PCA", "sparse PCA", "ridge and neighbors"],
)
def test_primitives_stay_on_the_device(compute):
    assert all(result.is_meta for result in compute(torch.empty(600, 700, device=META)))


def test_the_eigensolver_reads_one_scalar_per_subspace_iteration(monkeypatch):
    reads = []
    monkeypatch.setattr(eigensolver, "float", lambda scalar: reads.append(scalar) or 0.5, raising=False)
    assert all(result.is_meta for result in eigensolver.compute_top_eigenpairs(make_graph(), 4, 0, iteration_count=3))
    assert len(reads) == 3
