"""`write_results` on data in another order than the fit's: the results follow the IDs, or it raises."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from divide_fast import DIVIDE
from divide_fast.data import MultiViewData
from divide_fast.report import write_results
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs


@pytest.fixture(scope="module")
def data():
    views, labels = make_multiview_blobs(60, 3, (5, 5), missing=0.2)
    mask = np.column_stack([~np.isnan(view[:, 0]) for view in views])
    feature_names = [[f"{prefix}{j}" for j in range(5)] for prefix in ("gene", "protein")]
    ids, batch = np.array([f"s{row}" for row in range(60)], object), np.arange(60) // 40
    return MultiViewData(views, mask, ["rna", "protein"], feature_names, ids, labels.astype(object), batch=batch)


@pytest.fixture(scope="module")
def model(data):
    return make_estimator(DIVIDE, max_steps=0, view_weights=[2, 1]).fit(data)


def permute_data(data, rows, view_order=(0, 1), columns=range(5)):
    return MultiViewData(
        views=[data.views[v][rows][:, columns] for v in view_order],
        mask=data.mask[rows][:, view_order],
        view_names=[data.view_names[v] for v in view_order],
        feature_names=[[data.feature_names[v][j] for j in columns] for v in view_order],
        ids=data.ids[rows],
        labels=data.labels[rows],
        batch=data.batch[rows],
    )


@pytest.mark.parametrize("seed", range(4))
def test_permuted_data_permutes_the_results(model, data, tmp_path, seed):
    rng = np.random.default_rng(seed)
    rows = rng.permutation(60)
    expected, actual = tmp_path / "expected", tmp_path / "actual"
    write_results(model, data, expected)
    write_results(model, permute_data(data, rows, (seed % 2, 1 - seed % 2), rng.permutation(5)), actual)

    expected_labels = pd.read_csv(expected / "labels.csv").iloc[rows].reset_index(drop=True)
    pd.testing.assert_frame_equal(pd.read_csv(actual / "labels.csv"), expected_labels)
    pd.testing.assert_frame_equal(pd.read_csv(actual / "markers.csv"), pd.read_csv(expected / "markers.csv"))
    np.testing.assert_array_equal(np.load(actual / "embedding.npy"), model.embedding_[rows])
    assert json.loads((actual / "summary.json").read_text()) == json.loads((expected / "summary.json").read_text())


@pytest.mark.parametrize("seed", range(4))
def test_without_ids_two_swapped_rows_raise(model, data, tmp_path, seed):
    rows = np.arange(60)
    pair = np.random.default_rng(seed).choice(60, 2, replace=False)
    rows[pair] = pair[::-1]
    with pytest.raises(ValueError, match=f"row {pair.min()} of data is not the sample"):
        write_results(model, replace(permute_data(data, rows), ids=None), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_without_ids_the_fitted_order_is_accepted(model, data, tmp_path):
    assert write_results(model, replace(data, ids=None, batch=None), tmp_path)["acc"] == 1


def test_other_samples_or_views_raise(model, data, tmp_path):
    with pytest.raises(ValueError, match="such as 's0x'"):
        write_results(model, replace(data, ids=data.ids + "x"), tmp_path)
    with pytest.raises(ValueError, match="59 samples"):
        write_results(model, permute_data(data, np.arange(59)), tmp_path)
    with pytest.raises(ValueError, match=r"views of \[5\] features"):
        write_results(model, permute_data(data, np.arange(60), [0]), tmp_path)
