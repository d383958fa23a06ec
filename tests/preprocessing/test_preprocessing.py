"""What the default recipe makes of each kind of view."""

import tracemalloc

import numpy as np
import pytest
import scipy.sparse as sp

from divide_fast import DIVIDE
from divide_fast.preprocessing.noise_spectrum import compute_null_spectrum
from divide_fast.preprocessing.scalers import DenseScaler, TfidfScaler
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs, parametrize_methods


def make_documents(labels_true, width, words, topical, rng):
    """Return word counts. A fraction `topical` of each document's words come from its topic's own 100 columns."""
    columns = rng.integers(width, size=(len(labels_true), words))
    columns = np.where(rng.random(columns.shape) < topical, 100 * labels_true[:, None] + columns % 100, columns)
    rows = np.repeat(np.arange(len(labels_true)), words)
    return sp.csr_array((np.ones(rows.size), (rows, columns.ravel())), shape=(len(labels_true), width))


def test_text_is_clustered_however_it_is_stored():
    rng, labels_true = np.random.default_rng(0), np.arange(200) % 4
    views = [make_documents(labels_true, 1500, 40, 0.3, rng) for _ in range(2)]
    model = make_estimator(DIVIDE, 4).fit(views)
    assert model.preparation_[0].startswith("sparse counts")
    assert compute_accuracy(labels_true, model.labels_) > 0.97
    np.testing.assert_array_equal(
        make_estimator(DIVIDE, 4).fit_predict([view.toarray() for view in views]), model.labels_
    )


def test_a_wide_sparse_view_stays_sparse():
    labels_true = np.arange(3000) % 3
    view = make_documents(labels_true, 30_000, 30, 0.5, np.random.default_rng(0))
    tracemalloc.start()
    labels = make_estimator(DIVIDE, max_steps=4).fit([view]).predict([view])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert compute_accuracy(labels_true, labels) > 0.99
    assert peak < 3000 * 30_000 * 4 / 2


def test_the_paper_preset_refuses_what_would_not_fit():
    with pytest.raises(ValueError, match=r"would take 11\.2 GiB"):
        DIVIDE(2, preset="paper").fit([sp.eye_array(100_000, 30_000, format="csr")])


def test_links_carry_the_other_views_but_a_square_by_chance_does_not():
    rng, labels_true = np.random.default_rng(0), np.arange(600) % 3
    linked = rng.random((600, 600)) < np.where(labels_true[:, None] == labels_true, 0.008, 0.001)
    text = make_documents(labels_true, 1000, 20, 0.2, rng)
    model = make_estimator(DIVIDE).fit([linked | linked.T, text])
    assert model.preparation_[0].startswith("links")
    plain = make_estimator(DIVIDE, without=["links"]).fit_predict([linked | linked.T, text])
    assert compute_accuracy(labels_true, model.labels_) > compute_accuracy(labels_true, plain) + 0.02
    noisy = make_estimator(DIVIDE, max_steps=0).fit([linked | linked.T, text, rng.normal(size=(600, 50))])
    np.testing.assert_allclose(
        noisy._encoder.preprocessor.projections[0].components, model._encoder.preprocessor.projections[0].components
    )
    unrelated = make_documents(rng.permutation(labels_true), 600, 20, 0.5, rng)
    assert make_estimator(DIVIDE).fit([unrelated, text]).preparation_[0].startswith("sparse counts")


@pytest.mark.parametrize("store", [np.array, sp.csr_array])
def test_samples_without_links_do_not_form_a_cluster(store):
    rng, labels_true = np.random.default_rng(0), np.arange(600) % 3
    linked = rng.random((600, 600)) < np.where(labels_true[:, None] == labels_true, 0.03, 0.001)
    linked[:300] = linked[:, :300] = False
    graph, text = store(linked | linked.T), make_documents(labels_true, 1000, 20, 0.3, rng)
    model = make_estimator(DIVIDE).fit([graph, text])
    np.testing.assert_array_equal(model.labels_[:300], model.predict([None, text[:300]]))
    assert compute_accuracy(labels_true[:300], model.labels_[:300]) > 0.85
    assert len(model.predict([graph, None])) == 600


def test_sequencing_depth_is_not_a_cluster():
    rng, labels_true = np.random.default_rng(0), np.arange(150) % 3
    counts = rng.poisson(rng.uniform(20, 40, (3, 40))[labels_true] * rng.choice([1, 10], (150, 1)))
    assert compute_accuracy(labels_true, make_estimator(DIVIDE).fit_predict([counts])) > 0.98


def test_a_dominant_nuisance_does_not_decide_the_clusters():
    rng, labels_true = np.random.default_rng(0), np.arange(400) % 8
    lighting = 4 * rng.normal(size=(400, 3))
    views = [
        0.7 * rng.normal(size=(8, 10))[labels_true]
        + lighting @ rng.normal(size=(3, 10))
        + 0.2 * rng.normal(size=(400, 10))
        for _ in range(2)
    ]
    whitened, plain = (
        compute_accuracy(labels_true, make_estimator(DIVIDE, 8, max_steps=0, without=without).fit_predict(views))
        for without in ([], ["whitening"])
    )
    assert whitened > plain + 0.3


@pytest.mark.parametrize(("sample_count", "column_count"), [(2000, 100), (100, 2000)])
def test_null_spectrum_matches_gaussian_noise(sample_count, column_count):
    x = np.random.default_rng(0).normal(size=(sample_count, column_count))
    expected = np.linalg.svd(x, compute_uv=False) ** 2 / sample_count
    np.testing.assert_allclose(compute_null_spectrum(sample_count, column_count, 100), expected, rtol=0.04)


def test_a_wide_view_is_standardized_unless_its_columns_share_a_unit():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(100, 80))
    for scales, expected_min_std in ((np.logspace(-4, 4, 80), 1.0), (np.linspace(0.1, 3, 80), 0.07)):
        scaled = DenseScaler.fit(x * scales, adaptive=True)(x * scales)
        assert scaled.std(0).min() == pytest.approx(expected_min_std, abs=0.06)


def test_only_skewed_columns_get_a_square_root():
    rng = np.random.default_rng(0)
    assert DenseScaler.fit(rng.lognormal(size=(300, 8)), adaptive=True).apply_sqrt
    symmetric = DenseScaler.fit(rng.uniform(size=(300, 8)), adaptive=True)
    assert not symmetric.apply_sqrt
    assert (np.diff(symmetric(np.array([[-0.2] * 8, [0] * 8])), axis=0) > 0).all()


def test_rare_columns_weigh_more_in_text_than_in_denser_views():
    def compute_weight_ratio(density):
        probabilities = density * np.repeat([0.2, 1.8], 100)
        weights = TfidfScaler.fit(np.random.default_rng(0).random((4000, 200)) < probabilities).weights
        return weights[:100].mean() / weights[100:].mean()

    assert compute_weight_ratio(0.02) > 1.6 > 1.5 > compute_weight_ratio(0.2)


def test_a_nuisance_that_divides_the_samples_in_two_is_still_whitened():
    rng, labels_true = np.random.default_rng(0), np.arange(600) % 6
    mixing = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    latent = 0.15 * np.eye(6, 8, 2)[labels_true] + 0.03 * rng.normal(size=(600, 8))
    latent[:, 0] = rng.normal(size=600) + 7 * (labels_true % 2)
    labels = make_estimator(DIVIDE, 6, max_steps=0).fit_predict([latent @ mixing])
    assert compute_accuracy(labels_true, labels) > 0.95


@parametrize_methods
def test_encoders_read_only_the_leading_components(method, tmp_path):
    views, _ = make_multiview_blobs(400, widths=(90, 10), distance=0.5, missing=0.3)
    model = make_estimator(method).fit(views)
    assert model._encoder.preprocessor.feature_counts[0] > 48
    model.save(tmp_path / "model.safetensors")
    loaded = method.load(tmp_path / "model.safetensors")
    assert loaded._encoder.network.feature_counts == [48, 10]
    np.testing.assert_array_equal(loaded.transform(views), model.embedding_)
