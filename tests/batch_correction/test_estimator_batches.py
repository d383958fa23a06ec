"""The `batch` argument of the estimators."""

import numpy as np
import pytest

from divide_fast import DIVIDE
from divide_fast.diagnostics import ClusteringWarning
from tests.batch_correction.test_corrector import make_batches
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, parametrize_methods


@pytest.fixture(scope="module")
def batches():
    """Three batches with different class proportions. The second lacks a view, and the third is held out."""
    views, _, batch, labels = make_batches([[6, 1, 1], [1, 1, 6], [1, 6, 1]], 120, shift=1.5, view_count=2)
    views[1][batch == 1] = np.nan
    return views, np.array(["a.b", "a", "new"])[batch], labels


@pytest.mark.filterwarnings("error", "ignore:The clusters follow which views")
@parametrize_methods
def test_fit_and_predict_remove_batch_effects(batches, method, tmp_path):
    views, batch, labels = batches
    model = make_estimator(method).fit([view[:240] for view in views], batch=batch[:240])
    predicted = model.predict(views, batch=batch)
    assert compute_accuracy(labels, predicted) > 0.98
    np.testing.assert_array_equal(predicted[:240], model.labels_)
    model.save(tmp_path / "model.safetensors")
    loaded = method.load(tmp_path / "model.safetensors")
    np.testing.assert_array_equal(loaded.predict_proba(views, batch=batch), model.predict_proba(views, batch=batch))
    assert not hasattr(loaded, "batch_")


@pytest.mark.filterwarnings("ignore::divide_fast.diagnostics.ClusteringWarning")
@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_without_batch_the_clusters_follow_the_batches(preset):
    views, _, batch, labels = make_batches([[1, 1, 1]] * 3, 40, shift=2, view_count=2)
    model = make_estimator(DIVIDE, preset=preset, max_steps=0)
    assert compute_accuracy(batch, model.fit_predict(views)) > 0.9
    assert compute_accuracy(labels, model.fit_predict(views, batch=batch)) > 0.9


def test_shuffled_rows_in_several_chunks_keep_their_embedding(batches):
    views, batch, _ = batches
    model = make_estimator(DIVIDE, max_steps=0).fit([views[0]], batch=batch)
    rows = np.random.default_rng(0).integers(len(batch), size=5000)
    np.testing.assert_allclose(model.transform([views[0][rows]], batch=batch[rows]), model.embedding_[rows], atol=1e-3)


def test_a_random_batch_gives_the_same_embedding():
    views, _, batch, _ = make_batches([[1, 1, 1]] * 2, 60, shift=0, view_count=2)
    model = make_estimator(DIVIDE, max_steps=0)
    np.testing.assert_array_equal(model.fit_transform(views, batch=batch), model.fit_transform(views))


@pytest.mark.parametrize("n_clusters", [2, "auto"])
def test_batches_that_coincide_with_the_classes_raise_a_warning(n_clusters):
    views, _, batch, _ = make_batches([[1, 0], [0, 1]], 100)
    with pytest.warns(ClusteringWarning) as records:
        make_estimator(DIVIDE, n_clusters, max_steps=0).fit(views, batch=batch)
    assert any("confounded" in str(record.message) for record in records)


@pytest.mark.parametrize("method_name", ["predict", "score_samples"])
def test_batch_is_required_exactly_if_the_fit_had_it(method_name):
    views, _, batch, _ = make_batches([[1, 1, 1]] * 2, 30)
    model = make_estimator(DIVIDE, max_steps=0)
    with pytest.raises(ValueError, match="fitted with batch"):
        getattr(model.fit(views, batch=batch), method_name)(views)
    with pytest.raises(ValueError, match="fitted without batch"):
        getattr(model.fit(views), method_name)(views, batch=batch)
