"""The trainers' weighted sum of losses, against the reference back end."""

import pytest
import torch

from divide_fast import random_walk_loss
from divide_fast.ops.loss.weighted_sum import sum_weighted_losses


@pytest.mark.parametrize("steps", [0, 5])
@pytest.mark.parametrize("is_masked", [False, True])
def test_the_sum_and_its_gradients_match_the_reference(steps, is_masked):
    generator = torch.Generator().manual_seed(0)
    queries = torch.randn(3, 2, 20, 4, generator=generator, requires_grad=True)
    keys = list(torch.randn(3, 20, 4, generator=generator))
    masks = list(torch.rand(3, 20, generator=generator) < 0.7) if is_masked else [None] * 3
    weights = torch.rand(3, 2, 20 if is_masked else 1, generator=generator)
    settings = {"temperature": 0.3, "sigma": 0.2, "steps": steps, "alpha": 0.4}

    actual = sum_weighted_losses([list(sets) for sets in queries], keys, masks, weights, **settings)
    row_losses = [
        random_walk_loss(sets, key, mask=mask, reduction="none", backend="reference", **settings)
        for sets, key, mask in zip(queries, keys, masks, strict=True)
    ]
    expected = (torch.stack(row_losses) * weights).sum()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    actual_grad, expected_grad = (torch.autograd.grad(3 * loss, queries)[0] for loss in (actual, expected))
    torch.testing.assert_close(actual_grad, expected_grad, rtol=1e-3, atol=1e-3)
