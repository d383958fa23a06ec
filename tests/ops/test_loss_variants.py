"""Labels, both directions, SimCLR's and MoCo's negatives, and sigma="auto", against the reference in float64."""

import pytest
import torch
from torch.nn import functional as F

from divide_fast import random_walk_loss, transition_matrix
from divide_fast.ops.loss import walk
from divide_fast.ops.protocol import STRATEGIES
from divide_fast.ops.torch_backend import blocks, contrastive
from tests.helpers.loss_cases import CONTRASTIVE_CASES, VARIANTS, Case, assert_parity, evaluate, vary_case

WALKING_VARIANTS = [name for name in VARIANTS if name != "moco"]
both_backends = pytest.mark.parametrize("backend", ["auto", "torch"])


@both_backends
@pytest.mark.parametrize("name", CONTRASTIVE_CASES)
def test_without_a_walk_matches_float64(backend, name):
    assert_parity(CONTRASTIVE_CASES[name], backend)


@both_backends
@pytest.mark.parametrize("name", WALKING_VARIANTS)
def test_with_a_walk_matches_float64(backend, name):
    case = VARIANTS[name]
    for strategy in STRATEGIES:
        assert_parity(vary_case(case, {"reduction": "mean"}, noise=0.2), backend, strategy)
    sets = 2 if case.has_key else None
    everything = vary_case(case, sets=sets, graph_width=5, negatives=9, masked=0.3, degenerate=True, strided=True)
    for reduction in ("none", "sum", "mean"):
        assert_parity(vary_case(everything, {"reduction": reduction, "alpha": 0.2}), backend)
    assert_parity(vary_case(case, {"sigma": "auto"}, masked=0.2, degenerate=True), backend)
    assert_parity(vary_case(case, {"sigma": "auto"}, n=1), backend)


@both_backends
@pytest.mark.parametrize("name", VARIANTS)
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.bfloat16, 1e-2), (torch.float16, 1e-2), (torch.float64, 1e-12)]
)
def test_other_dtypes(backend, name, dtype, tolerance):
    for steps in (0,) if name == "moco" else (0, 3):
        case = vary_case(VARIANTS[name], {"steps": steps, "reduction": "mean"}, masked=0.2)
        assert_parity(case, backend, dtype=dtype, tolerance=tolerance)


@pytest.mark.parametrize("name", VARIANTS)
def test_pytorch_backend_in_several_recomputed_blocks(monkeypatch, name):
    monkeypatch.setattr(blocks, "_CPU_BLOCK_ENTRIES", 1)
    monkeypatch.setattr(contrastive, "MAX_CACHED_ENTRIES", 0)
    monkeypatch.setattr(walk, "_CLASSES_PER_CHUNK", 5)
    settings = {"steps": 0 if name == "moco" else 2, "sigma": "auto"}
    assert_parity(vary_case(VARIANTS[name], settings, n=53, negatives=9, masked=0.2), "torch")


@both_backends
@pytest.mark.parametrize("name", VARIANTS)
def test_a_bad_number_gives_nan(backend, name):
    case = vary_case(VARIANTS[name], {"steps": 0}, negatives=3)
    for tensor_name in case.tensors().keys() - {"labels"}:
        tensors = case.tensors()
        tensors[tensor_name][-1, 2] = torch.inf
        assert random_walk_loss(**tensors, **case.settings, backend=backend).isnan(), tensor_name


@pytest.mark.parametrize("n", [37, 700])  # below and above the size from which one score matrix serves both
def test_symmetric_is_the_mean_of_both_directions(n):
    query, key = Case(n, noise=0.2).tensors().values()
    expected = (random_walk_loss(query, key, sigma="auto") + random_walk_loss(key, query, sigma="auto")) / 2
    torch.testing.assert_close(random_walk_loss(query, key, sigma="auto", symmetric=True), expected)


def test_labels_that_differ_change_nothing_and_equal_ones_are_positives():
    query, key = (F.normalize(x) for x in Case().tensors().values())
    torch.testing.assert_close(random_walk_loss(query, key, labels=torch.arange(37)), random_walk_loss(query, key))
    labels = torch.arange(37) % 5
    target = F.normalize((labels[:, None] == labels).float(), p=1) @ (torch.eye(37) + transition_matrix(key)) / 2
    expected = F.cross_entropy(query @ key.T / 0.5, target)
    for same_labels in (labels, labels.to(torch.uint8), labels - 2**62, labels / 7, (labels - 1.0).double()):
        torch.testing.assert_close(random_walk_loss(query, key, labels=same_labels), expected)


@pytest.mark.parametrize("name", WALKING_VARIANTS)
def test_a_walk_that_goes_nowhere_changes_nothing(name):
    case = VARIANTS[name]
    without_walk = evaluate(case.tensors(), case.settings | {"steps": 0}, "auto")
    torch.testing.assert_close(evaluate(case.tensors(), case.settings | {"sigma": 1e-4}, "auto"), without_walk)
    with_walk = evaluate(case.tensors(), case.settings | {"sigma": 0.5}, "auto")
    assert not torch.allclose(with_walk["query"], without_walk["query"], rtol=1e-2)


@both_backends
def test_auto_sigma_is_a_quarter_of_the_median_nearest_distance(backend):
    query, key = Case().tensors().values()
    distances = torch.cdist(*[F.normalize(key.double())] * 2).square().fill_diagonal_(torch.inf)
    sigma = distances.amin(1).median().item() / 4
    expected = random_walk_loss(query, key, sigma=sigma, backend=backend)
    torch.testing.assert_close(random_walk_loss(query, key, sigma="auto", backend=backend), expected)
    torch.testing.assert_close(
        transition_matrix(key, sigma="auto", backend=backend), transition_matrix(key, sigma=sigma)
    )


@both_backends
def test_auto_sigma_with_duplicate_rows(backend):
    key = Case(n=10).tensors()["key"]
    copies = transition_matrix(key.repeat(2, 1), sigma="auto", backend=backend)
    torch.testing.assert_close(copies, torch.eye(10).repeat(2, 2) / 2)
    # A majority of duplicates leaves the other rows' walk as it was.
    mostly_duplicates = transition_matrix(torch.cat([key, -key[:1].expand(30, -1)]), sigma="auto", backend=backend)
    torch.testing.assert_close(mostly_duplicates[:10, :10], transition_matrix(key, sigma="auto"), atol=1e-4, rtol=0)
    collapsed = torch.ones(8, 3, requires_grad=True)
    loss = random_walk_loss(collapsed, collapsed, sigma="auto", backend=backend)
    torch.testing.assert_close(loss, torch.tensor(8.0).log())
    assert torch.autograd.grad(loss, collapsed)[0].isfinite().all()
