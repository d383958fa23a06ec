"""The C++ loss without a walk against a dense float64 formula, in every instruction set."""

import itertools

import pytest
import torch
from torch.nn.functional import normalize

from divide_fast.ops import cpu_backend
from divide_fast.ops.protocol import ContrastiveInputs, NeedsGrad, force_strategy
from tests.helpers.loss_cases import relative_error

VARIANTS = {
    "infonce": {},
    "clip": {"symmetric": True},
    "labels": {"labeled": True},
    "clip with labels": {"symmetric": True, "labeled": True},
    "simclr": {"has_key": False},
    "supcon": {"has_key": False, "labeled": True},
    "moco": {"batch_negatives": False},
}
BF16_UNIT_ROUNDOFF = 2**-8
ALL_GRADS = NeedsGrad(query=True, key=True, negatives=True, logit_scale=True)


def make_inputs(variant, n, d, negative_count=0, logit_scale=10.0, masked=False, noise=1.0, dtype=torch.float32):
    options = VARIANTS[variant]
    generator = torch.Generator().manual_seed(n)
    key = torch.randn(n, d, generator=generator)
    if not options.get("has_key", True):
        key[n // 2 :] = key[: n // 2]
    query = key + noise * torch.randn(n, d, generator=generator)
    mask = (torch.rand(n // 2, generator=generator) > 0.2).repeat(2) if masked else torch.ones(n, dtype=torch.bool)
    query[~mask] = key[~mask] = torch.nan
    labels = positive_counts = None
    if options.get("labeled"):
        labels = torch.randint(n // 3 + 1, (n,), generator=generator).where(mask, n - 1).int()
        positive_counts = labels.bincount()[labels].float() - int(not options.get("has_key", True))
    negative_count = negative_count or (0 if options.get("batch_negatives", True) else 3)
    return ContrastiveInputs(
        query=query.to(dtype),
        key=key.to(dtype) if options.get("has_key", True) else None,
        negatives=torch.randn(negative_count, d, generator=generator).to(dtype) if negative_count else None,
        mask=mask if masked else None,
        labels=labels,
        positive_counts=positive_counts,
        logit_scale=logit_scale,
        symmetric=options.get("symmetric", False),
        batch_negatives=options.get("batch_negatives", True),
    )


def make_row_weights(inputs):
    weights = torch.arange(len(inputs.query)) % 7 / 4 - 0.375
    return weights if inputs.mask is None else weights * inputs.mask


def compute_expected(inputs, row_weights):
    """Return the row losses, a dict of their weighted sum and its gradients, and the sum of the magnitudes of
    the terms of `logit_scale_grad`. Each term is a logit's gradient times its cosine."""
    leaves = {name: getattr(inputs, name) for name in NeedsGrad._fields}
    leaves = {name: torch.as_tensor(x).double().requires_grad_() for name, x in leaves.items() if x is not None}
    rows = slice(None) if inputs.mask is None else inputs.mask
    query = normalize(leaves["query"][rows]) * leaves["logit_scale"]
    scores = query @ normalize(leaves.get("key", leaves["query"])[rows]).T
    diagonal = torch.eye(len(query), dtype=torch.bool)
    excluded = diagonal if inputs.key is None else ~diagonal & (not inputs.batch_negatives)
    positives = diagonal.roll(len(query) // 2, 0) if inputs.key is None else diagonal
    if inputs.labels is not None:
        positives = (inputs.labels[rows] == inputs.labels[rows, None]) & ~excluded

    def compute_losses(scores, *other_scores):
        lse = torch.cat([scores.masked_fill(excluded, -torch.inf), *other_scores], 1).logsumexp(1)
        return lse - (scores * positives).sum(1) / positives.sum(1).clamp_min(1)

    logits = [scores, *([query @ normalize(leaves["negatives"]).T] if "negatives" in leaves else [])]
    losses = compute_losses(*logits)
    row_losses = torch.zeros(len(inputs.query), dtype=torch.float64)
    row_losses[rows] = (losses + compute_losses(scores.T)) / 2 if inputs.symmetric else losses
    loss = (row_losses * row_weights).sum()
    logit_grads = torch.autograd.grad(loss, logits, retain_graph=True)
    magnitude = sum((grad * x).abs().sum().item() for grad, x in zip(logit_grads, logits, strict=True))
    grads = {f"{n}_grad": g for n, g in zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True)}
    return row_losses.detach(), {"loss": loss.detach()} | grads, magnitude / inputs.logit_scale


def assert_matches_float64(inputs, needs_grads=(ALL_GRADS,), tolerance=2e-5):
    row_weights = make_row_weights(inputs)
    expected_row_losses, expected, term_magnitude = compute_expected(inputs, row_weights)
    row_losses = cpu_backend.compute_loss_and_grads(inputs, None, NeedsGrad()).loss
    assert relative_error(row_losses, expected_row_losses) < tolerance
    # "streaming" recomputes half of the score tiles.
    for needs_grad, strategy in itertools.product(needs_grads, (None, "streaming")):
        with force_strategy(strategy):
            output = cpu_backend.compute_loss_and_grads(inputs, row_weights, needs_grad)
        for name, value in expected.items():
            if name == "logit_scale_grad" and needs_grad.logit_scale and inputs.query.dtype is torch.bfloat16:
                # Its terms are rounded to bf16 and cancel, within rows and between them.
                assert abs(output.logit_scale_grad - value) < BF16_UNIT_ROUNDOFF * term_magnitude, strategy
            elif name == "loss" or getattr(needs_grad, name.removesuffix("_grad")):
                assert relative_error(getattr(output, name), value) < tolerance, (name, needs_grad, strategy)
            else:
                assert getattr(output, name) is None


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("logit_scale", [10.0, 100.0])
def test_several_tiles(isa, variant, logit_scale):
    inputs = make_inputs(variant, 530, 21, negative_count=203, logit_scale=logit_scale, masked=True)
    assert_matches_float64(inputs, [ALL_GRADS, NeedsGrad(query=True, logit_scale=True)])


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("negative_count", [0, 5])
def test_every_combination_of_grads(variant, negative_count):
    needs_grads = [NeedsGrad(*flags) for flags in itertools.product([False, True], repeat=4)]
    for logit_scale in (3.0, 500.0):
        assert_matches_float64(make_inputs(variant, 38, 5, negative_count, logit_scale), needs_grads, 1e-4)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("logit_scale", [10.0, 50.0])
def test_bfloat16(isa, variant, logit_scale):
    inputs = make_inputs(variant, 214, 19, negative_count=9, logit_scale=logit_scale, dtype=torch.bfloat16)
    assert_matches_float64(inputs, [ALL_GRADS, NeedsGrad(query=True)], tolerance=1e-2)


@pytest.mark.parametrize("variant", ["infonce", "clip", "simclr", "moco"])
def test_converged_rows_keep_their_small_grads(variant):
    inputs = make_inputs(variant, 40, 64, logit_scale=30.0, noise=0.2)
    assert compute_expected(inputs, 1.0)[1]["loss"] < 1e-4
    assert_matches_float64(inputs, [ALL_GRADS, NeedsGrad(query=True)], tolerance=1e-4)


@pytest.mark.parametrize("variant", ["clip", "supcon", "moco"])
@pytest.mark.parametrize("thread_count", [2, 3])
def test_threads_are_correct_and_deterministic(set_thread_count, variant, thread_count):
    inputs = make_inputs(variant, 610, 24, negative_count=230, logit_scale=50.0)
    set_thread_count(thread_count)
    assert_matches_float64(inputs, [ALL_GRADS, NeedsGrad(query=True)])
    first, second = (cpu_backend.compute_loss_and_grads(inputs, 1.0, ALL_GRADS) for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("logit_scale", [10.0, 100.0])
def test_non_finite_input_gives_nan(isa, variant, logit_scale):
    for name, value in itertools.product(["query", "key", "negatives"], [torch.nan, torch.inf]):
        inputs = make_inputs(variant, 18, 5, negative_count=3, logit_scale=logit_scale)
        if getattr(inputs, name) is not None:
            getattr(inputs, name)[-1, 2] = value
            assert cpu_backend.compute_loss_and_grads(inputs, 1.0, ALL_GRADS).loss.isnan()


@pytest.mark.parametrize("unmasked_count", [0, 1])
def test_empty_softmax_gives_zeros(unmasked_count):
    inputs = make_inputs("supcon", 4, 3)._replace(
        mask=torch.arange(4) < unmasked_count, labels=torch.arange(4).int(), positive_counts=torch.zeros(4)
    )
    output = cpu_backend.compute_loss_and_grads(inputs, 1.0, ALL_GRADS)
    assert output.loss == 0 and output.logit_scale_grad == 0 and not output.query_grad.any()
