"""What only a GPU shows: real rounding, large sizes, races, streams and CUDA graphs."""

import pytest
import torch

from divide_fast import ClipLoss, NTXentLoss, SupConLoss, random_walk_loss, transition_matrix
from divide_fast.ops import resolve_backend
from divide_fast.ops.protocol import STRATEGIES, force_strategy
from tests.helpers.loss_cases import VARIANTS, Case, assert_parity, relative_error, vary_case
from tests.helpers.triton_cases import (
    CONTRASTS,
    DEVICE,
    GPU,
    ContrastCase,
    assert_errors_below,
    compute_results,
    make_hard_embeddings,
    needs_gpu,
    only_on_gpu,
)

pytestmark = needs_gpu
SMALL, LARGE, HUGE = (1021, 16384, 262144) if GPU else (21, 40, 60)


def make_masked_batch(seed=0):
    return Case(SMALL, 128, sets=2, negatives=30, masked=0.2, seed=seed).tensors(device=DEVICE)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


@only_on_gpu
def test_auto_picks_triton():
    assert resolve_backend("cuda") == "triton"


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("n", [SMALL, LARGE])
def test_default_settings_match_float64(n, strategy):
    with force_strategy(strategy):
        for tensors in make_hard_embeddings(n, 128).values():
            assert_errors_below(1e-3, tensors, {})


@pytest.mark.parametrize(
    ("d", "dtype", "settings"),
    [
        (128, torch.bfloat16, {}),
        (64, torch.float16, {"temperature": 0.1, "sigma": 0.02}),
        (128, torch.float32, {"temperature": 0.02, "sigma": 0.002}),
        (1024, torch.float32, {"steps": 2}),
    ],
)
def test_other_settings_match_float64(d, dtype, settings):
    # fp16 cannot hold the gradient of a mean over many long rows, so these rows are short.
    tensors = Case(LARGE, d, scale=1e-3).tensors(dtype, DEVICE)
    assert_errors_below(1e-2, tensors, settings)


@pytest.mark.parametrize("d", [128, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-3), (torch.bfloat16, 1e-2)])
@pytest.mark.parametrize("name", ["one direction", "symmetric", "pairs", "classes", "memory bank"])
def test_losses_without_a_walk_match_float64(name, dtype, tolerance, d):
    settings = CONTRASTS[name] | {"weights": "mean", "logit_scale": 1 / 0.07}
    case = ContrastCase(n=LARGE // 3 * 2, d=d, dtype=dtype, **settings)
    case.assert_parity(tolerance)
    assert_identical(case.compute(), case.compute())


@pytest.mark.parametrize("d", [128, 192])
def test_a_huge_symmetric_batch_is_accurate(d):
    ContrastCase(n=HUGE // 2, d=d, symmetric=True, weights="mean").assert_parity(1e-3)


@pytest.mark.parametrize("d", [128, 768])
def test_an_automatic_sigma(d):
    assert_errors_below(1e-2, Case(SMALL * 3, d).tensors(device=DEVICE), {"sigma": "auto", "symmetric": True})


@pytest.mark.parametrize("name", [name for name in VARIANTS if "moco" not in name.lower()])
def test_each_variant_with_a_walk(name):
    case = vary_case(VARIANTS[name], {"steps": 3, "sigma": "auto"}, masked=0.2)
    assert_parity(case, "triton", device=DEVICE, tolerance=1e-3)


@only_on_gpu
@pytest.mark.parametrize("backend", ["triton", "torch"])
@pytest.mark.parametrize(
    ("module_type", "settings"),
    [
        (ClipLoss, {"steps": 5}),
        (NTXentLoss, {"steps": 5}),
        (NTXentLoss, {"memory_bank_size": (512, 128)}),
        (SupConLoss, {}),
    ],
)
def test_no_module_waits_for_the_device(request, module_type, settings, backend):
    first, second = (x.requires_grad_() for x in Case(SMALL, 128).tensors(device=DEVICE).values())
    labels, logit_scale = torch.arange(SMALL, device=DEVICE) % 10, torch.tensor(14.0, device=DEVICE)
    inputs = {ClipLoss: (first, second, logit_scale), NTXentLoss: (first, second), SupConLoss: (first, labels)}
    module = module_type(**settings, backend=backend).to(DEVICE)
    module(*inputs[module_type]).backward()
    request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
    torch.cuda.set_sync_debug_mode("error")
    module(*inputs[module_type]).backward()


def test_transition_matrix():
    z = Case(SMALL, 128).tensors(device=DEVICE)["key"]
    assert relative_error(transition_matrix(z, backend="triton"), transition_matrix(z.double())) < 1e-3


def test_a_huge_batch_is_accurate_within_2_gib():
    query, key = Case(HUGE, 128).tensors(device=DEVICE).values()

    def gradient(query, key, backend):
        loss = random_walk_loss(query.requires_grad_(), key, backend=backend)
        return torch.autograd.grad(loss, query)[0]

    if GPU:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    actual = gradient(query, key, "triton")
    assert torch.cuda.max_memory_allocated() - before < 2 * 2**30
    assert relative_error(actual, gradient(query.detach().double(), key.double(), "torch")) < 1e-3


@only_on_gpu
def test_offsets_beyond_32_bits():
    if torch.cuda.mem_get_info()[0] < 12 * 2**30:
        pytest.skip("needs 12 GiB of GPU memory")
    tensors = Case(1024, 128).tensors(torch.bfloat16, DEVICE)
    strided_key = torch.empty(1024, 2**22, dtype=torch.bfloat16, device=DEVICE)[:, :128].copy_(tensors["key"])
    assert_identical(
        compute_results(tensors | {"key": strided_key}, {}, "triton"), compute_results(tensors, {}, "triton")
    )


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_results_repeat_exactly(strategy):
    """Every sum has a fixed order, so any difference is a race."""
    tensors = make_masked_batch()
    with force_strategy(strategy):
        first = compute_results(tensors, {}, "triton")
        for _ in range(50 if GPU else 1):
            assert_identical(compute_results(tensors, {}, "triton"), first)


@only_on_gpu
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_cuda_graph_replays_on_new_inputs(strategy):
    """Capture fails on any wait for the device, so this also shows that there is none."""
    static, new_inputs = make_masked_batch(), make_masked_batch(seed=1)
    settings = {"temperature": torch.tensor(0.3, device=DEVICE)}
    graph = torch.cuda.CUDAGraph()
    with force_strategy(strategy):
        expected = compute_results(new_inputs, settings, "auto")
        with torch.cuda.graph(graph):
            captured = compute_results(static, settings, "auto")
    for name, tensor in static.items():
        tensor.copy_(new_inputs[name])
    graph.replay()
    assert_identical(captured, expected)


def test_autocast_and_compile_change_nothing():
    query, key = (x.requires_grad_() for x in Case(SMALL, 128).tensors(device=DEVICE).values())
    compiled = torch.compile(random_walk_loss, fullgraph=True, backend="aot_eager")
    expected = torch.autograd.grad(random_walk_loss(query, key, backend="triton"), (query, key))
    with torch.autocast(DEVICE, torch.bfloat16):
        loss = compiled(query, key, backend="triton")
    for actual, value in zip(torch.autograd.grad(loss, (query, key)), expected, strict=True):
        assert relative_error(actual, value) < 1e-5


def test_a_group_of_one_rank_changes_nothing(one_rank):
    tensors = make_masked_batch()
    grouped = compute_results(tensors, {"group": one_rank}, "triton")
    for name, value in compute_results(tensors, {}, "triton").items():
        assert relative_error(grouped[name], value) < 1e-3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_kernels_run_on_the_tensors_device():
    tensors = make_masked_batch()
    elsewhere = compute_results({name: x.to("cuda:1") for name, x in tensors.items()}, {}, "triton")
    for name, value in compute_results(tensors, {}, "triton").items():
        assert elsewhere[name].device.index == 1
        assert relative_error(elsewhere[name], value) < 1e-3
