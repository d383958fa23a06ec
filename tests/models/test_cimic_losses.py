"""CIMIC-GAN's losses against their formulas, evaluated row by row in float64."""

from itertools import combinations, permutations

import numpy as np
import pytest
import torch

from divide_fast.models.cimic_gan import CimicNetwork, compute_mutual_information_loss
from divide_fast.models.network import Batch
from divide_fast.ops.layers.stack import Workspace
from tests.helpers.layer_cases import use_backend

FEATURE_COUNTS, VIEW_WEIGHTS, ROW_COUNT = (5, 3, 4), np.array([1.0, 0.5, 2.0]), 24


@pytest.fixture(autouse=True)
def exact_products():
    with use_backend("torch"):
        yield


@pytest.fixture
def network():
    generator = torch.Generator().manual_seed(0)
    network = CimicNetwork(FEATURE_COUNTS, VIEW_WEIGHTS.tolist(), generator, [16], 6, dropout=0.0, softmax=True)
    for parameter in network.target.parameters():
        parameter.add_(0.3 * torch.randn(parameter.shape, generator=generator))
    for parameter in network.parameters():
        parameter.grad = torch.zeros_like(parameter)
    return network


@pytest.fixture
def batch():
    generator = torch.Generator().manual_seed(1)
    masks = [torch.arange(ROW_COUNT) % 4 != view for view in range(3)]
    views = [
        torch.randn(ROW_COUNT, feature_count, generator=generator) * mask[:, None]
        for feature_count, mask in zip(FEATURE_COUNTS, masks, strict=True)
    ]
    return Batch(views, views, views, torch.stack(masks), Workspace(torch.device("cpu")))


def apply_mlp(mlp, x, mask, softmax=False):
    """The training pass of a hidden layer and a linear output, with statistics over the rows in `mask`."""
    first, last = mlp.layers
    hidden = x @ first.weight.double().T
    hidden = (hidden - hidden[mask].mean(0)) / (hidden[mask].var(0, correction=0) + 1e-5).sqrt()
    output = (hidden * first.scale + first.shift).relu() @ last.weight.double().T
    return output.softmax(1) if softmax else output


def compute_expected_information_loss(left, right):
    joint = sum(torch.outer(a, b) + torch.outer(b, a) for a, b in zip(left, right, strict=True)) / (2 * len(left))
    rows, columns = joint.sum(1), joint.sum(0)
    information = (joint * (joint / torch.outer(rows, columns)).log()).sum()
    entropy = -(rows * rows.log()).sum() - (columns * columns.log()).sum()
    return -(information + 9 * entropy)


def assert_same_value_and_gradients(network, actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=1e-5)
    parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    expected_grads = torch.autograd.grad(expected, parameters, materialize_grads=True)
    actual.backward()
    torch.testing.assert_close([p.grad for p in parameters], list(expected_grads), rtol=1e-3, atol=1e-5)


def test_information_loss_without_pairs_is_zero():
    latents = torch.full((4, 3), 1 / 3)
    assert compute_mutual_information_loss(latents, latents, torch.zeros(4, dtype=torch.bool)) == 0


def test_loss_is_consistency_plus_reconstruction_plus_prediction(network, batch):
    views, masks = [view.double() for view in batch.views], batch.view_masks
    latents, keys = (
        [apply_mlp(encoders[v], views[v], masks[v], softmax=True) for v in range(3)]
        for encoders in (network.online, network.target)
    )
    expected = 0
    for v in range(3):
        expected += 0.1 * (apply_mlp(network.decoders[v], latents[v], masks[v]) - views[v])[masks[v]].square().mean()
    for v, u in permutations(range(3), 2):
        predicted = apply_mlp(network.predictors[f"{v}>{u}"], latents[v], masks[v], softmax=True)
        difference = predicted / predicted.norm(dim=1, keepdim=True) - keys[u] / keys[u].norm(dim=1, keepdim=True)
        expected += 0.1 / 2 * difference[masks[v] & masks[u]].square().sum(1).mean()
    for v, u in combinations(range(3), 2):
        paired = masks[v] & masks[u]
        expected += compute_expected_information_loss(latents[v][paired], latents[u][paired])
    assert_same_value_and_gradients(network, network.compute_loss(batch, steps=0), expected)


def test_adversarial_loss_is_least_squares_with_separate_gradients(network, batch):
    views, masks = [view.double() for view in batch.views], batch.view_masks
    all_rows = torch.ones(ROW_COUNT, dtype=torch.bool)
    latents = [apply_mlp(network.online[v], views[v], masks[v], softmax=True).detach() for v in range(3)]
    weights = [masks[v][:, None] * VIEW_WEIGHTS[v] for v in range(3)]
    mean_latent = sum(weight * latent for weight, latent in zip(weights, latents, strict=True)) / sum(weights)
    expected = 0
    for v, discriminator in enumerate(network.discriminators):
        generated = apply_mlp(network.decoders[v], latents[v].where(masks[v][:, None], mean_latent), all_rows)
        mask = torch.cat([masks[v], all_rows])
        real, fake = apply_mlp(discriminator, torch.cat([views[v], generated.detach()]), mask).view(2, -1)
        expected += (generated - views[v])[masks[v]].square().mean()
        expected += (real[masks[v]] - 1).square().mean() + (fake + 1).square().mean()
        discriminator.requires_grad_(False)
        expected += 0.01 * apply_mlp(discriminator, torch.cat([views[v], generated]), mask)[ROW_COUNT:].square().mean()
        discriminator.requires_grad_(True)
    assert_same_value_and_gradients(network, network.compute_adversarial_loss(batch), expected)
