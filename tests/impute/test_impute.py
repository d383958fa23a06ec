"""Filling in missing views."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn import datasets
from sklearn.impute import KNNImputer

from divide_fast import DIVIDE
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs, parametrize_methods


@parametrize_methods
def test_imputation_beats_nearest_neighbours_and_keeps_what_was_observed(method):
    rng = np.random.default_rng(0)
    hidden = rng.normal(size=(700, 4))
    views = [1000 + scale * np.tanh(hidden @ rng.normal(size=(4, 9)) / 2) for scale in (1, 50)]
    views = [view + 0.1 * view.std() * rng.normal(size=view.shape) for view in views]
    mask = np.arange(700)[:, None] % 4 != np.arange(2)
    incomplete = [
        np.where(observed_mask[:, None], view, np.nan) for view, observed_mask in zip(views, mask.T, strict=True)
    ]
    filled = make_estimator(method).fit([view[:500] for view in incomplete]).impute(incomplete)
    baseline = np.hsplit(KNNImputer().fit(np.hstack(incomplete)[:500]).transform(np.hstack(incomplete)), 2)
    for imputed_view, baseline_view, view, observed_mask in zip(filled, baseline, views, mask.T, strict=True):
        np.testing.assert_array_equal(imputed_view[observed_mask], view[observed_mask])
        for rows in (np.s_[:500], np.s_[500:]):
            assert np.square(imputed_view - view)[rows].sum() < np.square(baseline_view - view)[rows].sum()


def test_data_frames_keep_their_index_and_columns():
    views, _ = make_multiview_blobs()
    ids = pd.Index([f"s{i}" for i in range(120)], name="sample")
    a, b = (pd.DataFrame(view, ids).add_prefix(prefix) for view, prefix in zip(views, "ab", strict=True))
    model = make_estimator(DIVIDE).fit([a, b])
    incomplete = b.iloc[10:, ::-1].copy()
    incomplete.iloc[0, 0] = np.nan
    for filled in (model.impute([a, incomplete]), model.impute([a, None]), model.impute([a])):
        pd.testing.assert_frame_equal(filled[0], a)
        # The noise has a standard deviation of 1, and column means would leave an error above 4.
        assert np.sqrt(np.square((filled[1] - b).to_numpy()).mean()) < 1.2
        assert list(filled[1].index) == list(ids)
    pd.testing.assert_frame_equal(model.impute([a, incomplete])[1].iloc[11:], incomplete.iloc[1:], check_exact=True)


def test_each_view_comes_back_as_the_kind_it_was():
    views, labels_true = make_multiview_blobs()
    words = sp.csr_array((np.full(120, 2.0), (np.arange(120), labels_true)), shape=(120, 50))
    mask = np.arange(120)[:, None] % 10 != np.arange(3)
    Xs = [torch.tensor(views[0]).float(), views[1].astype(int), words]
    tensor, integers, sparse = make_estimator(DIVIDE).fit(Xs, mask=mask).impute(Xs, mask=mask)
    assert (tensor.dtype, integers.dtype, sparse.format) == (torch.float32, np.float64, "csr")
    np.testing.assert_array_equal(integers[mask[:, 1]], Xs[1][mask[:, 1]])
    np.testing.assert_allclose(sparse.toarray(), words.toarray(), atol=0.3)


def make_curve():
    rng = np.random.default_rng(0)
    return [
        np.sin(rng.uniform(0, 6, (600, 1)) * np.linspace(0.5, 2, 8) + np.arange(8)) + 0.05 * rng.normal(size=(600, 8))
    ]


CELL_CASES = {
    "breast cancer": lambda: np.hsplit(datasets.load_breast_cancer().data, 3),
    "wine": lambda: [datasets.load_wine().data],
    "a wide view of clusters": lambda: make_multiview_blobs(400, 6, (10, 200), distance=3)[0],
    "curve": make_curve,
}


@pytest.mark.parametrize("case", CELL_CASES)
def test_single_cells_beat_nearest_neighbors_on_standardized_columns(case):
    views = CELL_CASES[case]()
    complete = np.hstack(views)
    hidden_mask = np.random.default_rng(1).random(complete.shape) < 0.25
    incomplete = np.where(hidden_mask, np.nan, complete)
    std = np.nanstd(incomplete, 0)
    model = make_estimator(DIVIDE, max_steps=0, view_sizes=[view.shape[1] for view in views]).fit(incomplete)
    imputed, baseline = np.hstack(model.impute(incomplete)), KNNImputer().fit_transform(incomplete / std) * std
    np.testing.assert_array_equal(imputed[~hidden_mask], complete[~hidden_mask])
    assert np.square((imputed - complete) / std).sum() < np.square((baseline - complete) / std).sum()


@pytest.mark.parametrize("convert", [np.array, sp.csr_array])
def test_sentinels_are_imputed_like_nan(convert):
    views, _ = make_multiview_blobs()
    hidden_mask = np.random.default_rng(0).random(views[0].shape) < 0.05
    with_sentinels, with_nan = ([convert(np.where(hidden_mask, value, views[0])), views[1]] for value in (-999, np.nan))
    with pytest.warns(UserWarning, match="-999"):
        model = make_estimator(DIVIDE, max_steps=0).fit(with_sentinels)
    actual, expected = (sp.csr_array(model.impute(Xs)[0]).toarray() for Xs in (with_sentinels, with_nan))
    np.testing.assert_array_equal(actual, expected)
    assert np.sqrt(np.square(actual - views[0])[hidden_mask].mean()) < 1.3
