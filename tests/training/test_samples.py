"""The batches that training draws."""

import numpy as np
import pytest
import torch

from divide_fast.training.samples import Samples

ROW_COUNT, WIDTHS = 300, (40, 4)


def draw_batches(input_noise, neighbor_indices=None):
    """Return the sample indices and the batches of views in which each value is its row's index."""
    views = [torch.arange(float(ROW_COUNT))[:, None].expand(-1, width) for width in WIDTHS]
    mask = np.column_stack([np.ones(ROW_COUNT, bool), np.arange(ROW_COUNT) % 3 > 0])
    samples = Samples(views, mask, neighbor_indices, torch.device("cpu"), torch.float32, input_noise)
    rows = np.random.default_rng(0).integers(ROW_COUNT, size=(2, 200))
    return rows, [samples.unpack_batch(tensors) for tensors in samples.draw_batches(rows, np.random.default_rng(1))]


@pytest.mark.parametrize("input_noise", [0.0, 0.4])
def test_only_the_queries_get_noise_and_a_narrow_view_gets_less(input_noise):
    rows, batches = draw_batches(input_noise)
    for indices, batch in zip(rows, batches, strict=True):
        assert batch.views[0][:, 0].tolist() == batch.keys[1][:, 0].tolist() == indices.tolist()
        stds = [float((query - view).std()) for query, view in zip(batch.queries, batch.views, strict=True)]
        np.testing.assert_allclose(stds, [input_noise, input_noise / 4], rtol=0.1)
    assert batches[0].seed != batches[1].seed


def test_a_key_comes_from_a_neighbor_only_if_that_has_the_view():
    rows, batches = draw_batches(0.0, (np.arange(ROW_COUNT)[:, None] + 1) % ROW_COUNT)
    for indices, batch in zip(rows, batches, strict=True):
        first_keys, second_keys = (keys[:, 0].long().numpy() for keys in batch.keys)
        assert 0.35 < (first_keys != indices).mean() < 0.65
        np.testing.assert_array_equal(second_keys, np.where(first_keys % 3 > 0, first_keys, indices))
        np.testing.assert_array_equal(batch.mask[1], indices % 3 > 0)
