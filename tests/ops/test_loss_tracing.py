"""The loss under torch.compile, torch.export, make_fx and dispatch modes."""

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

from divide_fast import ClipLoss, NTXentLoss, RandomWalkLoss, SupConLoss, random_walk_loss, transition_matrix
from tests.helpers.loss_cases import Case

operators = torch.ops.divide_fast


class AllVariants(nn.Module):
    """One loss for each registered operator and each way to its gradients."""

    def __init__(self):
        super().__init__()
        self.paper, self.clip = RandomWalkLoss(sigma="auto"), ClipLoss(learn_temperature=True)
        self.simclr, self.supcon = NTXentLoss(), SupConLoss(steps=2, sigma=0.2)

    def forward(self, query, key, labels):
        rows = random_walk_loss(query, key, mask=labels > 0, steps=0, symmetric=True, reduction="none")
        paper = self.paper(query, key, negatives=key[:3] + 1) + transition_matrix(key).trace()
        return paper + self.clip(query, key) + self.simclr(query, key) + self.supcon(key, labels) + rows.square().sum()


def make_inputs(seed, n=12, requires_grad=True):
    query, key, labels = Case(n=n, d=5, classes=4, seed=seed).tensors().values()
    return query.requires_grad_(requires_grad), key.requires_grad_(requires_grad), labels


def compute_loss_and_grads(function, inputs):
    loss = function(*inputs)
    return loss, *torch.autograd.grad(loss, inputs[:2])


def assert_same_results(traced, module, inputs):
    torch.testing.assert_close(compute_loss_and_grads(traced, inputs), compute_loss_and_grads(module, inputs))


@pytest.fixture
def counter():
    torch.compiler.reset()
    return CompileCounterWithBackend("aot_eager")


def test_compiles_to_one_graph_for_all_batch_sizes(counter):
    module = AllVariants()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend=counter)
    assert_same_results(compiled, module, make_inputs(0))
    inputs, graph_count = make_inputs(1, n=17), counter.frame_count
    assert_same_results(compiled, module, inputs)
    grads = [torch.autograd.grad(function(*inputs), module.clip.log_scale) for function in (compiled, module)]
    torch.testing.assert_close(*grads)
    assert counter.frame_count == graph_count


@pytest.mark.parametrize(("as_setting", "graph_count"), [(float, 2), (torch.tensor, 1)])
def test_schedules_do_not_recompile(counter, as_setting, graph_count):
    """torch.compile treats a float as a constant until it has changed once."""

    def compute_loss(query, key, temperature, alpha, sigma):
        plain = random_walk_loss(query, key, temperature=temperature, alpha=alpha, sigma=sigma)
        return plain + module(query, key) + transition_matrix(key, sigma=sigma).trace()

    module = ClipLoss(steps=2)
    compiled = torch.compile(compute_loss, fullgraph=True, backend=counter)
    for step in range(12):
        settings = [as_setting(value) for value in (0.5 - step / 30, 0.45 + step / 20, 0.01 + step / 40)]
        module.temperature, module.alpha, module.sigma = (1 * value for value in settings)
        assert_same_results(compiled, compute_loss, (*make_inputs(step)[:2], *settings))
    assert counter.frame_count <= graph_count
    with pytest.raises(ValueError, match=r"^temperature must be positive"):
        compiled(*make_inputs(0)[:2], as_setting(-1.0), *settings[1:])


@pytest.mark.parametrize("steps", [0, 2])
def test_compiled_memory_bank(counter, steps):
    modules = [NTXentLoss(memory_bank_size=(20, 5), steps=steps) for _ in range(2)]
    modules[0].memory_bank.bank.copy_(modules[1].memory_bank.bank)
    compiled = torch.compile(modules[0], fullgraph=True, backend=counter)
    for seed in range(3):
        assert_same_results(compiled, modules[1], make_inputs(seed)[:2])
    assert counter.frame_count == 1


@pytest.mark.parametrize("pre_dispatch", [False, True])
def test_make_fx_records_the_loss(pre_dispatch):
    module = AllVariants()
    assert_same_results(make_fx(module, pre_dispatch=pre_dispatch)(*make_inputs(0)), module, make_inputs(1))


def test_make_fx_records_the_backward_pass_of_an_eager_call():
    inputs = make_inputs(0)
    loss = AllVariants()(*inputs)

    def compute_grads(grad_output):
        return torch.autograd.grad(loss, inputs[:2], grad_output, retain_graph=True)

    traced = make_fx(compute_grads)(torch.tensor(1.0))
    torch.testing.assert_close(traced(torch.tensor(-3.0)), compute_grads(torch.tensor(-3.0)))


def test_a_dispatch_mode_sees_the_operator():
    class RecordOperators(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            recorded.append(operator.overloadpacket)
            return operator(*args, **(kwargs or {}))

    recorded, inputs = [], make_inputs(0)[:2]
    with RecordOperators():
        loss = random_walk_loss(*inputs)
    assert operators.random_walk_loss in recorded and loss == random_walk_loss(*inputs)


def test_a_program_exported_without_gradients_has_them():
    module = AllVariants()
    program = torch.export.export(module, make_inputs(0, requires_grad=False))
    assert_same_results(program.module(), module, make_inputs(1))


def test_opcheck():
    query, key, _ = make_inputs(0)
    negatives, temperature = torch.randn(4, 5, requires_grad=True), torch.tensor(0.5, requires_grad=True)
    graph, mask, labels = key.detach(), torch.arange(12) > 1, torch.arange(12, dtype=torch.int32) // 2
    sets, walk = query.detach()[None].requires_grad_(), (graph, mask, None, 0.1, 5, "auto")
    contrast = query, key, negatives, temperature, 1.0, mask, None, None, True, True, "sum", None, "auto", [True] * 4
    calls = {
        operators.random_walk_loss: (sets, key, graph, mask, negatives, temperature, 1.0, 0.1, 5, 0.5, "auto", True),
        operators.contrastive_loss: contrast,
        operators.apply_walk: (query, False, graph, None, *walk[2:]),
        operators.compute_class_inflow: (labels, *walk),
        operators.estimate_sigma: (graph, mask, "auto"),
        operators.transition_matrix: (graph, 0.1, 5, "auto"),
    }
    for operator, arguments in calls.items():
        # The tests above compile every operator.
        torch.library.opcheck(
            operator, arguments, test_utils=("test_schema", "test_autograd_registration", "test_faketensor")
        )


def test_operators_check_their_arguments():
    query = torch.ones(4, 3)
    options = False, True, "sum", None, "auto", [False] * 4
    labels = torch.tensor([0, 1, 2, 4], dtype=torch.int32)
    with pytest.raises(ValueError, match=r"labels must lie in \[0, 4\)"):
        operators.contrastive_loss(query, query, None, None, 1.0, None, labels, torch.ones(4), *options)
    with pytest.raises(ValueError, match="combination"):
        operators.contrastive_loss(query[:3], None, None, None, 1.0, None, None, None, *options)
    with pytest.raises(ValueError, match="key must have shape"):
        operators.random_walk_loss(query[None], query[:3], None, None, None, None, 0.5, 0.1, 5, 0.5, "auto", False)
    with pytest.raises(ValueError, match="the 3 rows of graph"):
        operators.apply_walk(query, False, query[:3], None, None, 0.1, 5, "auto")
