"""Rows that were filled in for a missing view."""

import numpy as np
import pytest
import scipy.sparse as sp

from divide_fast import DIVIDE
from divide_fast.data.validation import validate_training_input
from divide_fast.diagnostics import ClusteringWarning
from divide_fast.preprocessing.placeholder_rows import find_placeholders
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs


def make_incomplete_views():
    views, labels_true = make_multiview_blobs(300, widths=(12, 9), distance=1.5, missing=0.5)
    return [view + 10 for view in views], labels_true


@pytest.mark.parametrize("use_means", [False, True])
def test_filled_rows_give_the_clusters_of_missing_rows(use_means):
    views, labels_true = make_incomplete_views()
    filled = [np.where(np.isnan(view), use_means * np.nanmean(view, 0), view) for view in views]
    with pytest.warns(ClusteringWarning, match="one row" if use_means else "a row of zeros"):
        model = make_estimator(DIVIDE).fit(filled)
    expected = make_estimator(DIVIDE).fit(views)
    np.testing.assert_array_equal(model.labels_, expected.labels_)
    assert compute_accuracy(labels_true, model.labels_) > 0.95
    np.testing.assert_allclose(model.transform([x.astype(np.float32) for x in filled]), expected.embedding_, atol=1e-3)
    np.testing.assert_allclose(model.impute(filled)[0], expected.impute(views)[0], atol=1e-3)


def test_the_detection_can_be_switched_off():
    filled = [np.nan_to_num(view) for view in make_incomplete_views()[0]]
    model = make_estimator(DIVIDE, without=["sentinels"]).fit(filled)
    np.testing.assert_array_equal(model.impute(filled)[0], filled[0])


def test_empty_documents_are_placeholders():
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.1, (200, 300)) * (np.arange(200) % 5 > 0)[:, None]
    data = validate_training_input([sp.csr_array(counts), rng.normal(size=(200, 5))], None, None, None)[0]
    assert find_placeholders(data, 0)[0].tolist() == [0]


@pytest.mark.parametrize("kind", ["symptoms", "ratings", "sites", "duplicates", "rare", "narrow"])
def test_rows_that_repeat_for_other_reasons_are_values(kind):
    rng, is_repeat = np.random.default_rng(0), np.arange(400)[:, None] % 8 == 0
    other, measurements = rng.normal(size=(2, 400, 10))
    views = {
        "symptoms": [(rng.random((400, 20)) < 0.3) * ~is_repeat * 1.0, other],
        "ratings": [np.where(is_repeat, 3.0, rng.integers(1, 6, (400, 6))), other],
        "sites": [measurements[rng.integers(6, size=400)], other],
        "duplicates": [np.where(is_repeat, x[0], x) for x in (measurements, other)],
        "rare": [measurements * (np.arange(400) > 3)[:, None], other],
        "narrow": [measurements[:, :2] * ~is_repeat, other],
    }[kind]
    assert find_placeholders(validate_training_input(views, None, None, None)[0], 0) == [None, None]
