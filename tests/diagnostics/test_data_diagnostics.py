import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits

from divide_fast.diagnostics import DataDiagnostics
from divide_fast.diagnostics.outliers import OutlierModel
from tests.diagnostics.cases import make_blobs, make_mask


def compute_outlier_rate(model, views, mask=None, batch_codes=None):
    scores = model.compute_scores(views, make_mask(views) if mask is None else mask, batch_codes)
    return np.mean(model.compute_p_values(scores) < 0.05)


def select_rows(views, rows):
    return [view[rows] for view in views]


@pytest.mark.parametrize(("training_count", "widths"), [(1500, (20, 15)), (200, (400, 100))])
@pytest.mark.parametrize("missing_fraction", [0, 1])
def test_held_out_samples_are_flagged_at_the_nominal_rate(training_count, widths, missing_fraction):
    views, _ = make_blobs([1000] * 3, widths)
    training, held_out = select_rows(views, np.s_[:training_count]), select_rows(views, np.s_[1500:])
    model = OutlierModel.fit(training, make_mask(training), 0)
    assert 0.02 < compute_outlier_rate(model, held_out, make_mask(held_out, missing_fraction)) < 0.09


def test_most_samples_of_an_unseen_digit_are_flagged():
    table, digits = load_digits(return_X_y=True)
    model = OutlierModel.fit([table[digits != 6]], make_mask([table[digits != 6]]), 0)
    assert compute_outlier_rate(model, [table[digits == 6]]) > 0.5


def test_an_unseen_sparse_topic_is_flagged_however_the_view_is_stored():
    rng = np.random.default_rng(0)
    topics = rng.integers(4, size=800)
    counts = rng.poisson(rng.gamma(0.2, 0.3, (4, 500))[topics]).astype(np.float32)
    training = [sp.csr_array(counts[topics > 0])]
    model = OutlierModel.fit(training, make_mask(training), 0)
    assert compute_outlier_rate(model, [sp.csr_array(counts[topics == 0])]) > 0.9
    assert compute_outlier_rate(model, [counts[topics == 0]]) > 0.9


@pytest.mark.parametrize("factor", [10, 1e30, 1e300])
def test_a_scaled_sample_gets_the_smallest_p_value(factor):
    views, _ = make_blobs([100] * 3)
    model = OutlierModel.fit(views, make_mask(views), 0)
    scores = model.compute_scores([factor * views[0], views[1]], make_mask(views))
    assert model.compute_p_values(scores).max() == 1 / 301


def test_a_new_batch_is_centered_before_it_is_scored():
    views, _ = make_blobs([300] * 3)
    batch_codes = np.arange(900) // 300
    views = [view + 5 * batch_codes[:, None] for view in views]
    training, new = select_rows(views, np.s_[:600]), select_rows(views, np.s_[600:])
    model = OutlierModel.fit(training, make_mask(training), 0, batch_codes[:600])
    assert compute_outlier_rate(model, new) > 0.9
    assert compute_outlier_rate(model, new, batch_codes=batch_codes[600:]) < 0.15


@pytest.mark.parametrize("cluster_size", [15, 200])
@pytest.mark.parametrize("missing_fraction", [0, 0.5])
def test_noise_views_have_no_agreement(cluster_size, missing_fraction):
    views, labels = make_blobs([cluster_size] * 4, separation=3)
    rng = np.random.default_rng(1)
    views += [rng.normal(size=(len(labels), 200)), rng.integers(2, size=(len(labels), 2)).astype(float)]
    agreement = DataDiagnostics.fit(views, make_mask(views, missing_fraction), 0).view_agreement
    assert agreement[:2].min() > 0.3
    assert np.abs(agreement[2:]).max() < 0.05


def test_agreement_is_nan_without_another_view():
    views, _ = make_blobs([30] * 2)
    assert np.isnan(DataDiagnostics.fit(views[:1], make_mask(views[:1]), 0).view_agreement).all()
    assert np.isnan(DataDiagnostics.fit(views, make_mask(views, 1), 0).view_agreement).all()


@pytest.mark.parametrize(("cluster_count", "widths"), [(3, (20, 15)), (7, (3, 2))])
def test_score_peaks_at_the_true_cluster_count(cluster_count, widths):
    views, _ = make_blobs([60] * cluster_count, widths, separation=4)
    mask = make_mask(views)
    diagnostics = DataDiagnostics.fit(views, mask, 0)
    scores = {
        count: diagnostics.score_labels(
            views, mask, KMeans(count, n_init=3, random_state=0).fit(np.hstack(views)).labels_
        )
        for count in range(1, 11)
    }
    assert scores[1] == 0
    assert max(scores, key=scores.get) == cluster_count


DEGENERATE_VIEWS = {
    "constant": lambda table: np.ones_like(table),
    "zero": lambda table: np.zeros((len(table), 40)),
    "empty sparse": lambda table: sp.csr_array((len(table), 5000)),
    "narrow sparse": lambda table: sp.csr_array(table.clip(0)),
    "one column": lambda table: table[:, :1],
    "two values": lambda table: np.repeat(table[:, :1] > 0, 3, axis=1).astype(np.float32),
    "integers": lambda table: (table > 0).astype(np.uint8),
    "huge": lambda table: table * 1e300,
    "tiny": lambda table: table * 1e-300,
    "tiny float32": lambda table: (table * 1e-40).astype(np.float32),
    "empty column": lambda table: np.column_stack([table, np.full(len(table), np.nan)]),
    "scattered NaN": lambda table: np.where(np.arange(table.size).reshape(table.shape) % 3 == 0, np.nan, table),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", DEGENERATE_VIEWS)
@pytest.mark.parametrize("row_count", [1, 2, 7, 50])
def test_degenerate_views_give_finite_results(kind, row_count):
    table = np.random.default_rng(0).normal(size=(row_count, 5))
    views = [DEGENERATE_VIEWS[kind](table), table]
    mask = make_mask(views)
    diagnostics = DataDiagnostics.fit(views, mask, 0)
    model = diagnostics.outlier_model
    p_values = model.compute_p_values(model.compute_scores(views, mask))
    assert 0 <= diagnostics.cluster_p_value <= 1
    assert ((p_values > 0) & (p_values <= 1)).all()
    assert np.isfinite(diagnostics.score_labels(views, mask, np.arange(row_count) % 2))
