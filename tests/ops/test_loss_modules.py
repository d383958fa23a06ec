"""ClipLoss, NTXentLoss and SupConLoss against their peers' formulas, and the state that the modules hold."""

import copy
import math
import pickle

import pytest
import torch
from torch.nn import functional as F

from divide_fast import ClipLoss, NTXentLoss, RandomWalkLoss, SupConLoss, random_walk_loss
from tests.helpers.loss_cases import Case, relative_error
from tests.helpers.loss_formulas import compute_clip_loss, compute_moco_loss, compute_simclr_loss, compute_supcon_loss

LABELS = torch.arange(37) ** 2 % 60  # some rows are alone in their class
all_backends = pytest.mark.parametrize("backend", ["auto", "torch", "reference"])


def assert_same_loss_and_grads(compute_actual, compute_expected, *inputs):
    results = []
    for function, dtype in ((compute_actual, torch.float32), (compute_expected, torch.float64)):
        leaves = [torch.as_tensor(x, dtype=dtype).clone().requires_grad_() for x in inputs]
        loss = function(*leaves)
        results.append((loss, *torch.autograd.grad(3 * loss, leaves)))
    for actual, expected in zip(*results, strict=True):
        assert actual.shape == expected.shape and relative_error(actual, expected) < 1e-4


def make_inputs(module_type):
    query, key = Case(noise=0.3).tensors().values()
    return (key, LABELS) if module_type is SupConLoss else (query, key)


@all_backends
@pytest.mark.parametrize("logit_scale", [1 / 0.07, 100.0])
def test_clip(backend, logit_scale):
    inputs = Case().tensors().values()
    assert_same_loss_and_grads(ClipLoss(backend=backend), compute_clip_loss, *inputs, logit_scale)
    torch.testing.assert_close(ClipLoss(backend=backend)(*inputs, logit_scale), compute_clip_loss(*inputs, logit_scale))


@all_backends
def test_simclr(backend):
    def compute_loss(out0, out1, temperature):
        return NTXentLoss(temperature, backend=backend)(out0, out1)

    assert_same_loss_and_grads(compute_loss, compute_simclr_loss, *Case().tensors().values(), 0.2)


@all_backends
def test_supcon(backend):
    assert_same_loss_and_grads(
        lambda embeddings, temperature: SupConLoss(temperature, backend=backend)(embeddings, LABELS),
        lambda embeddings, temperature: compute_supcon_loss(embeddings, LABELS, temperature),
        Case().tensors()["query"],
        0.1,
    )


@all_backends
def test_moco_over_several_batches(backend):
    module = NTXentLoss(0.2, memory_bank_size=(50, 19), backend=backend)
    bank = module.memory_bank.bank.double()
    for seed, start in enumerate((0, 20, 40, 0)):  # the third batch is cut at the end of the bank
        out0, out1 = Case(n=20, seed=seed).tensors().values()
        assert_same_loss_and_grads(module, lambda a, b: compute_moco_loss(a, b, 0.2, bank), out0, out1)
        bank[start : start + 20] = F.normalize(out1)[: 50 - start]
        torch.testing.assert_close(module.memory_bank.bank, bank.float())


def test_memory_bank_ignores_evaluation_and_overflow():
    module = NTXentLoss(memory_bank_size=30)
    out0, out1 = Case().tensors().values()
    with torch.inference_mode():
        module(out0, out1)
    initial = module.memory_bank.bank.clone()
    module(out0, out1)
    assert torch.equal(module.memory_bank.bank, initial) and not module.state_dict()
    out1[3, 0] = torch.inf
    assert module(out0.requires_grad_(), out1).isnan()
    expected = F.normalize(out1[:30]).index_copy(0, torch.tensor([3]), initial[3:4])
    torch.testing.assert_close(module.memory_bank.bank, expected)
    with pytest.raises(ValueError, match="holds 19 features per row, got 5"):
        module(out0[:, :5], out1[:, :5])
    with pytest.raises(ValueError, match=r"^memory_bank_size must"):
        NTXentLoss(memory_bank_size=-1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_moco_with_a_walk_uses_the_bank_from_before_its_update(dtype):
    module = NTXentLoss(memory_bank_size=(50, 19), steps=3).to(dtype)
    settings = {"negatives": module.memory_bank.bank.double().clone(), "steps": 3, "sigma": "auto"}
    assert_same_loss_and_grads(
        module, lambda a, b: random_walk_loss(a, b, **settings, backend="reference"), *make_inputs(NTXentLoss)
    )


@pytest.mark.parametrize("module_type", [ClipLoss, NTXentLoss, SupConLoss])
def test_steps_alone_turn_the_walk_on(module_type):
    inputs = make_inputs(module_type)
    loss = module_type(steps=5)(*inputs)
    torch.testing.assert_close(loss, module_type(steps=5, sigma="auto", alpha=0.5, backend="reference")(*inputs))
    assert abs(loss - module_type()(*inputs)) > 1e-3
    assert module_type(steps=5, alpha=1)(*inputs) == module_type()(*inputs)


def test_open_clips_other_arguments():
    images, texts = Case().tensors().values()
    module = ClipLoss(local_loss=True, gather_with_grad=True, cache_labels=True, rank=0, world_size=1)
    bias = torch.tensor([-10.0], requires_grad=True)
    losses = module(image_features=images, text_features=texts, logit_scale=5.0, logit_bias=bias, output_dict=True)
    torch.testing.assert_close(losses, {"contrastive_loss": compute_clip_loss(images, texts, 5.0)})
    assert torch.autograd.grad(losses["contrastive_loss"], bias)[0] == 0
    assert ClipLoss(gather_distributed=True)(images, texts, 5.0) == losses["contrastive_loss"]  # a single process
    with pytest.raises(ValueError, match=r"^logit_scale must be positive"):
        module(images, texts, torch.tensor(-1.0))


@pytest.mark.parametrize("module_type", [RandomWalkLoss, ClipLoss, NTXentLoss, SupConLoss])
def test_learned_temperature(module_type):
    inputs, module = make_inputs(module_type), module_type(temperature=0.2, learn_temperature=True)
    assert list(module.state_dict()) == ["log_scale"] and module.temperature.item() == pytest.approx(0.2)
    assert_same_loss_and_grads(
        lambda log_scale: torch.func.functional_call(module, {"log_scale": log_scale}, inputs),
        lambda log_scale: module_type(temperature=(-log_scale).exp(), backend="reference")(*inputs),
        math.log(5),
    )
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert clone(*inputs) == module(*inputs)


@pytest.mark.parametrize(("log_scale", "temperature"), [(1000.0, 0.01), (-1000.0, 100.0)])
def test_learned_temperature_is_clamped_and_can_return(log_scale, temperature):
    inputs, module = Case().tensors().values(), ClipLoss(learn_temperature=True)
    torch.nn.init.constant_(module.log_scale, log_scale)
    torch.testing.assert_close(module(*inputs), ClipLoss(temperature=temperature)(*inputs))
    grads = [torch.autograd.grad(sign * module(*inputs), module.log_scale)[0] for sign in (1, -1)]
    assert sorted((grad * log_scale).sign().item() for grad in grads) == [0, 1]


def test_a_learned_temperature_has_one_source():
    module = ClipLoss(learn_temperature=True)
    with pytest.raises(ValueError, match=r"^logit_scale must be None"):
        module(*Case().tensors().values(), 10.0)
    with pytest.raises(AttributeError, match="cannot be assigned"):
        module.temperature = 0.3


def test_settings_can_be_assigned():
    inputs, module = make_inputs(NTXentLoss), NTXentLoss(torch.tensor(0.1))
    module.temperature, module.steps, module.alpha, module.sigma = 0.3, 2, torch.tensor(0.25), 0.2
    assert module(*inputs) == NTXentLoss(0.3, steps=2, alpha=0.25, sigma=0.2)(*inputs)


def test_a_module_pickled_without_the_newer_attributes():
    module = RandomWalkLoss(0.2, steps=2)
    for name in ("symmetric", "batch_negatives", "gather_negatives", "learn_temperature"):
        del module.__dict__[name]
    inputs = Case().tensors().values()
    assert pickle.loads(pickle.dumps(module))(*inputs) == random_walk_loss(*inputs, temperature=0.2, steps=2)
