"""The work of each call on an H100, counted from its launches. These bounds stand in for timings."""

import pytest
import torch

from tests.helpers.triton_compile import BF16, Call
from tests.helpers.triton_work import H100, count_work

SHAPES = pytest.mark.parametrize(
    ("n", "d"), [(1000, 128), (1000, 1152), (4096, 768), (10000, 200), (16384, 768), (32768, 128), (32768, 1152)]
)


def count_units(work, n, d):
    """Return the work in matmuls of n x n x d, and in passes over an n x n matrix of fp16, padding aside."""
    n, d = H100.pad(n), -(-d // 64) * 64
    return work.flop / (2 * n * n * d), work.matrix_bytes / (2 * n * n)


@SHAPES
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask and negatives"])
@pytest.mark.parametrize(
    ("loss", "fused_products", "blocked_products"),
    [("infonce", 4, 3), ("clip", 6, 3), ("ntxent", 3, 2), ("supcon", 3, 2)],
)
def test_half_precision_losses(n, d, extras, loss, fused_products, blocked_products):
    work = count_work(Call(loss, n, d, **BF16, extras=extras))
    products, passes = count_units(work, n, d)
    allowance = 1 + extras * 256 / n
    assert products <= (fused_products if d <= 128 else blocked_products) * allowance
    assert passes <= (0 if d <= 128 else 5 if loss == "infonce" and n + extras <= 32768 else 6) * allowance
    assert work.launches.total() <= (13 if loss in ("infonce", "clip") or d <= 128 else 4 + 8 * min(8, n // 1000))


@pytest.mark.parametrize("n", [16384, 65536])
def test_a_symmetric_matrix_is_computed_by_half(n):
    assert count_units(count_work(Call("ntxent", n, 1152, **BF16)), n, 1152)[0] < 1.6


def test_fp32_splits_only_the_scores():
    assert count_units(count_work(Call("clip", 16384, 768, learned=True)), 16384, 768)[0] == 5


@SHAPES
def test_each_further_step_is_one_product_on_a_stored_matrix(n, d):
    calls = (Call(n=n, d=d, steps=steps, strategy="cached" if n < 4096 else None) for steps in (2, 5))
    short, long = (count_units(count_work(call), n, d) for call in calls)
    assert (long[0] - short[0], long[1] - short[1]) == (3, 3)


@pytest.mark.parametrize(("n", "launch_count"), [(256, 10), (1024, 10), (4096, 14), (16384, 9)])
def test_the_default_loss(n, launch_count):
    work = count_work(Call(n=n))
    assert count_units(work, n, 128)[0] <= (8 if n >= 512 else 17)
    assert work.launches.total() <= launch_count


@pytest.mark.parametrize(("d", "gibibytes"), [(128, 2), (1152, 4)])
@pytest.mark.parametrize("loss", ["walk", "infonce", "clip", "ntxent"])
def test_a_huge_batch_has_bounded_memory_and_sums(loss, d, gibibytes):
    n = 262144
    work = count_work(Call(loss, 2 * n if loss == "ntxent" else n, d, **BF16))
    gradient_bytes = (1 if loss == "walk" else 2) * n * d * torch.bfloat16.itemsize
    assert work.peak_bytes - gradient_bytes < gibibytes * 2**30
    assert work.longest_sum <= 32768


@pytest.mark.parametrize(("n", "steps", "kernel"), [(1024, 64, "normalize_rows_kernel"), (262144, 64, "step_kernel")])
def test_a_long_walk_squares_unless_the_matrix_is_large(n, steps, kernel):
    assert count_work(Call(n=n, steps=steps)).launches.most_common(1)[0][0] == kernel
