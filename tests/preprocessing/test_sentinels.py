"""Detection of codes for missing values."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.datasets import load_wine

from divide_fast import DIVIDE
from divide_fast.diagnostics import ClusteringWarning
from divide_fast.preprocessing.sentinels import Sentinels
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs

COLUMNS = {
    "gaussian": lambda rng: rng.normal(size=(400, 6)),
    "ratings": lambda rng: rng.integers(1, 6, (400, 6)).astype(float),
    "indicators": lambda rng: rng.integers(2, size=(400, 6)).astype(float),
    "incomes": lambda rng: rng.lognormal(10, 1, (400, 6)).round(),
}


@pytest.mark.parametrize(
    ("kind", "codes"),
    [
        ("gaussian", [-999]),
        ("gaussian", [1e30]),
        ("gaussian", [-9999, -99, 999]),
        ("ratings", [99]),
        ("indicators", [-9]),
        ("incomes", [-999]),
    ],
)
def test_exactly_the_coded_cells_are_masked(kind, codes):
    rng = np.random.default_rng(0)
    view = COLUMNS[kind](rng)
    is_coded = rng.random(view.shape) < 0.05
    view[is_coded] = rng.choice(codes, is_coded.sum())
    sentinels = Sentinels.fit(view, is_sparse=False)
    assert sorted(sentinels.values) == codes
    np.testing.assert_array_equal(np.isnan(sentinels.mask_cells(view)), is_coded)


@pytest.mark.parametrize(
    "make_view",
    [
        *COLUMNS.values(),
        lambda rng: rng.choice([0, 1, 2, 500], (400, 1)),
        lambda rng: rng.negative_binomial(0.3, 0.01, (400, 300)),
        lambda rng: np.vstack([rng.normal(size=(395, 6)), rng.normal(500, 1, (5, 6))]),
    ],
)
def test_real_values_are_kept(make_view):
    assert len(Sentinels.fit(make_view(np.random.default_rng(0)), is_sparse=False).values) == 0


def test_a_sparse_view_keeps_its_structure():
    view = sp.random_array((200, 500), density=0.02, format="csr", rng=0)
    view.data[::50] = -999
    masked = Sentinels.fit(view, is_sparse=True).mask_cells(view)
    np.testing.assert_array_equal(np.isnan(masked.data), view.data == -999)


def test_a_fit_treats_sentinels_as_nan_and_reports_them():
    views, _ = make_multiview_blobs(distance=2)
    views[0][np.random.default_rng(0).random(views[0].shape) < 0.03] = np.nan
    views[0][:5] = np.nan
    coded = [np.nan_to_num(views[0], nan=-999), views[1]]
    with pytest.warns(ClusteringWarning, match="-999"):
        model = make_estimator(DIVIDE).fit(coded)
    assert model.sentinels_ == [[-999], []]
    np.testing.assert_array_equal(model.embedding_, make_estimator(DIVIDE).fit(views).embedding_)
    np.testing.assert_array_equal(model.transform(coded), model.transform(views))


@pytest.mark.parametrize("convert", [np.asarray, sp.csr_array])
def test_zeros_filled_in_for_missing_cells_do_not_decide_the_clusters(convert):
    view, labels_true = load_wine(return_X_y=True)
    filled = convert(np.where(np.random.default_rng(0).random(view.shape) < 0.1, 0, view))
    with pytest.warns(ClusteringWarning, match="repeats 0 far outside"):
        model = make_estimator(DIVIDE).fit([filled])
    assert model.sentinels_ == [[0]]
    assert compute_accuracy(labels_true, model.labels_) > 0.9
    np.testing.assert_array_equal(model.predict([filled]), model.labels_)
    assert compute_accuracy(labels_true, make_estimator(DIVIDE, without=["sentinels"]).fit_predict([filled])) < 0.8


def test_zeros_of_counts_beside_filled_columns_stay_values():
    rng = np.random.default_rng(0)
    view = np.hstack([rng.normal(20, 2, (400, 6)) * (rng.random((400, 6)) > 0.1), rng.geometric(0.2, (400, 1)) - 1])
    expected = (view == 0) & (np.arange(7) < 6)
    np.testing.assert_array_equal(np.isnan(Sentinels.fit(view, is_sparse=False).mask_cells(view)), expected)


@pytest.mark.parametrize("kind", ["by group", "small values", "one column"])
def test_informative_zeros_are_values(kind):
    rng = np.random.default_rng(0)
    view = rng.lognormal(size=(300, 9)) if kind == "small values" else rng.normal(10, 1, (300, 9))
    is_zero = np.arange(300)[:, None] % 3 == np.arange(9) % 3 if kind == "by group" else rng.random((300, 9)) < 0.3
    view[is_zero & (np.arange(9) < (1 if kind == "one column" else 9))] = 0
    assert not len(Sentinels.fit(view, is_sparse=False).values)
