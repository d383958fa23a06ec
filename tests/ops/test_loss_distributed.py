"""`group=` on two Gloo ranks over loopback, against one process on the whole batch."""

import copy
import os
import pickle
import sys
from datetime import timedelta

import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.nn import functional as F

from divide_fast import ClipLoss, NTXentLoss, RandomWalkLoss, SupConLoss, random_walk_loss
from divide_fast.ops.protocol import force_strategy
from tests.helpers.loss_cases import CASES, VARIANTS, Case, relative_error, vary_case


class Towers(nn.Module):
    """Every input of the loss depends on a parameter."""

    def __init__(self, tensors):
        super().__init__()
        d, names = tensors["query"].shape[-1], [name for name in ("query", "key", "negatives") if name in tensors]
        self.layers = nn.ModuleDict({name: nn.Linear(d, d, bias=False) for name in names})
        self.temperature = nn.Parameter(torch.tensor(0.3))

    def forward(self, tensors):
        mapped = {name: layer(tensors[name].nan_to_num()) for name, layer in self.layers.items()}
        mapped = {name: x.where(~tensors[name].isnan(), torch.nan) for name, x in mapped.items()}
        return tensors | mapped | {"temperature": 1 * self.temperature}


def get_local_rows(first_rank_count):
    return slice(0, first_rank_count) if dist.get_rank() == 0 else slice(first_rank_count, None)


def select_rows(tensors, rows, negative_rows=slice(None)):
    return {
        name: x[negative_rows] if name == "negatives" else x[rows] if x.ndim == 1 else x[..., rows, :]
        for name, x in tensors.items()
    }


def compare_under_ddp(case, first_rank_count, backend, first_rank_negatives=None, **settings):
    tensors, settings, rows = case.tensors(), case.settings | settings, get_local_rows(first_rank_count)
    torch.manual_seed(0)
    model = Towers(tensors)
    exact_model = copy.deepcopy(model).double()
    exact = {name: x.double() if x.is_floating_point() else x for name, x in tensors.items()}
    expected = random_walk_loss(**exact_model(exact), **settings, backend="reference")
    settings["gather_negatives"] = first_rank_negatives is not None
    negative_rows = slice(None) if first_rank_negatives is None else get_local_rows(first_rank_negatives)
    parallel_model = nn.parallel.DistributedDataParallel(model)
    local = parallel_model(select_rows(tensors, rows, negative_rows))
    loss = random_walk_loss(**local, **settings, backend=backend, group=dist.group.WORLD)
    if loss.ndim:
        weights = torch.linspace(-1, 2, case.n)
        assert not loss.numel() or relative_error(loss, expected[..., rows]) < 1e-4, settings
        loss, expected = 2 * (loss * weights[rows]).sum(), (expected * weights).sum()
    else:
        assert relative_error(loss, expected) < 1e-4, settings
    loss.backward()
    expected.backward()
    for (name, actual), exact in zip(model.named_parameters(), exact_model.parameters(), strict=True):
        assert relative_error(actual.grad, exact.grad) < 1e-4, (name, settings)


def check_plain_loss():
    for backend, strategy in (("auto", "cached"), ("auto", "streaming"), ("torch", "cached"), ("torch", "streaming")):
        with force_strategy(strategy):
            compare_under_ddp(CASES["everything"], 27, backend, sigma=0.5, steps=2)
            compare_under_ddp(Case(n=331, d=20), 250, backend, reduction="none", steps=2)
    compare_under_ddp(Case(), 36, "auto", reduction="sum", steps=0)


def check_variants():
    for name, case in VARIANTS.items():
        steps = 0 if name == "moco" else 2
        compare_under_ddp(case, 20, "auto", steps=0)
        everything = vary_case(case, negatives=9, masked=0.3, sets=2 if name == "clip" else None)
        compare_under_ddp(everything, 9, "auto", first_rank_negatives=3, steps=steps, sigma="auto", reduction="none")
        compare_under_ddp(everything, 0, "auto", first_rank_negatives=9, steps=steps, sigma="auto")


def check_modules():
    query, key, labels = Case(classes=9).tensors().values()
    rows = get_local_rows(11)
    for module_type, second in ((ClipLoss, key), (NTXentLoss, key), (SupConLoss, labels)):
        loss = module_type(gather_distributed=True)(query[rows], second[rows])
        torch.testing.assert_close(loss, module_type()(query, second))
    torch.testing.assert_close(ClipLoss(world_size=2)(query[rows], key[rows]), ClipLoss()(query, key))
    compiled = torch.compile(ClipLoss(gather_distributed=True, steps=2), backend="eager")
    torch.testing.assert_close(compiled(query[rows], key[rows]), ClipLoss(steps=2)(query, key))
    moco = NTXentLoss(memory_bank_size=50, gather_distributed=True)
    moco(query[rows].requires_grad_(), key[rows])
    torch.testing.assert_close(moco.memory_bank.bank[:37], F.normalize(key))


def check_copies(directory):
    query, key = Case().tensors().values()
    rows = get_local_rows(11)
    for name, group in (("default", dist.group.WORLD), ("other", dist.new_group([0, 1]))):
        module = RandomWalkLoss(steps=0, group=group)
        for clone in (copy.copy(module), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
            assert clone.group is group and module.group is group
            torch.testing.assert_close(clone(query[rows], key[rows]), random_walk_loss(query, key, steps=0))
        if dist.get_rank() == 0:
            torch.save(module, directory / f"{name}.pt")


def check_disagreement():
    rank = dist.get_rank()
    x = torch.randn(4, 3 + rank)
    with pytest.raises(ValueError, match="agree on the width of key"):
        random_walk_loss(x, x, group=dist.group.WORLD)
    x = torch.randn(4, 3, requires_grad=rank == 0)
    with pytest.raises(ValueError, match="require a gradient"):
        random_walk_loss(x, x, group=dist.group.WORLD)


def check_other_dtypes():
    for dtype, tolerance in ((torch.bfloat16, 1e-3), (torch.float64, 1e-12)):
        tensors = Case().tensors(dtype)
        with torch.autocast("cpu"):
            loss = random_walk_loss(**select_rows(tensors, get_local_rows(9)), group=dist.group.WORLD)
        assert relative_error(loss, random_walk_loss(**tensors, backend="reference")) < tolerance


def run_rank(rank, directory):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", (directory / "store").as_uri(), timedelta(seconds=120), world_size=2, rank=rank)
    check_plain_loss()
    check_variants()
    check_modules()
    check_copies(directory)
    check_disagreement()
    check_other_dtypes()
    dist.destroy_process_group()


def test_two_ranks_match_one_process(tmp_path):
    torch.multiprocessing.spawn(run_rank, (tmp_path,), nprocs=2)

    # The modules that the ranks saved, in a process without groups.
    inputs = Case().tensors().values()
    default, other = (torch.load(tmp_path / f"{name}.pt", weights_only=False) for name in ("default", "other"))
    assert default(*inputs) == random_walk_loss(*inputs, steps=0)
    with pytest.raises(RuntimeError, match="group of 2 ranks that this process has not created"):
        other(*inputs)


def test_group_must_be_a_process_group():
    with pytest.raises(TypeError, match="group must be a process group"):
        random_walk_loss(torch.ones(2, 2), torch.ones(2, 2), group=True)
