import numpy as np
import pytest
import torch

from divide_fast.preprocessing.column_statistics import (
    UNBOUNDED,
    compute_binary_steps,
    compute_clip_bounds,
    compute_moments,
)


@pytest.fixture(params=[(8, 5), (130, 7), (1200, 500)], ids=["untrimmed", "one block", "several blocks"])
def values(request):
    rng = np.random.default_rng(0)
    x = rng.standard_cauchy(request.param)
    x[2:][rng.random(x[2:].shape) < np.linspace(0, 0.9, x.shape[1])] = np.nan
    return x


def test_moments_ignore_nan(values):
    mean, std = compute_moments(torch.from_numpy(values))
    np.testing.assert_allclose(mean, np.nanmean(values, 0))
    np.testing.assert_allclose(std, np.nanstd(values, 0))


def test_clip_bounds_follow_winsorized_moments(values):
    expected = []
    for column in values.T:
        ordered = np.sort(column[~np.isnan(column)])
        trim_count = 1 + len(ordered) // 20 if len(ordered) >= 10 else 0
        clipped = ordered.clip(ordered[trim_count], ordered[-1 - trim_count])
        expected.append(clipped.mean() + np.array([-20, 20]) * clipped.std())
    np.testing.assert_allclose(torch.stack(compute_clip_bounds(torch.from_numpy(values)), 1), expected)


def test_only_columns_with_two_values_have_a_step(values):
    values[:, -1] = np.where(np.arange(len(values)) % 2, 2.5, -1)
    values[0, -1] = np.nan
    steps = compute_binary_steps(torch.from_numpy(values))
    assert steps[0] == 0
    assert steps[-1] == 3.5


def test_empty_and_constant_columns_are_unbounded():
    x = torch.tensor([[torch.nan, 0.1]] * 20, dtype=torch.float64)
    low, high = compute_clip_bounds(x)
    assert (-low).tolist() == high.tolist() == [UNBOUNDED] * 2
    assert compute_moments(x).tolist() == [[0, 0.1], [0, 0]]
    assert compute_binary_steps(x).tolist() == [0, 0]


def test_a_few_rows_in_other_units_do_not_widen_the_clip_bounds():
    x = torch.from_numpy(np.random.default_rng(0).normal(5, 1, (500, 3)))
    x[:15] *= 1000
    low, high = compute_clip_bounds(x)
    assert (low < -5).all()
    assert ((high > 15) & (high < 30)).all()
