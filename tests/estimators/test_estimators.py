"""The estimators' interface."""

import pickle
import random

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

from divide_fast import DIVIDE
from divide_fast.estimators.config import PARTS
from divide_fast.ops.layers import dispatch
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs, parametrize_methods


@parametrize_methods
@pytest.mark.parametrize("preset", ["auto", "paper"])
def test_groups_are_found_with_missing_views(method, preset):
    views, labels_true = make_multiview_blobs(widths=(8, 6, 5), missing=0.3)
    model = make_estimator(method, preset=preset, max_steps=40).fit(views)
    assert compute_accuracy(labels_true, model.labels_) > 0.95
    np.testing.assert_array_equal(model.predict(views), model.labels_)
    np.testing.assert_array_equal(model.transform(views), model.embedding_)
    probabilities = model.predict_proba(views)
    np.testing.assert_allclose(probabilities.sum(1), 1)
    np.testing.assert_array_equal(probabilities.max(1), model.confidence_)


@parametrize_methods
def test_the_portable_path_trains_too(method, monkeypatch):
    monkeypatch.setattr(dispatch, "extension", None)
    views, labels_true = make_multiview_blobs(missing=0.3)
    assert compute_accuracy(labels_true, make_estimator(method, without=["prepared_views"]).fit_predict(views)) > 0.95


def test_training_lowers_the_loss():
    curve = make_estimator(DIVIDE, max_steps=60, without=["walk"]).fit(make_multiview_blobs()[0]).loss_curve_
    assert curve[-1, 0] == 60
    assert curve[-1, 1] < curve[0, 1] - 1


@parametrize_methods
@pytest.mark.parametrize("seed", [0, None])
def test_global_random_state_and_inputs_are_untouched(method, seed):
    views, _ = make_multiview_blobs(missing=0.2)

    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return pickle.dumps((random.getstate(), legacy, torch.get_rng_state().numpy(), views))

    before, threads = states(), torch.get_num_threads()
    make_estimator(method, random_state=seed).fit(views).impute(views)
    assert (states(), torch.get_num_threads()) == (before, threads)


@parametrize_methods
def test_a_seed_fixes_the_fit_whatever_torch_is_set_to(method):
    views, _ = make_multiview_blobs(distance=0.5, missing=0.2)
    first = make_estimator(method).fit(views)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.inference_mode(), torch.autocast("cpu"):
            second = make_estimator(method).fit(views)
    finally:
        torch.set_default_dtype(torch.float32)
    np.testing.assert_array_equal(first.embedding_, second.embedding_)
    np.testing.assert_array_equal(first.labels_, second.labels_)
    assert not np.array_equal(first.embedding_, make_estimator(method, random_state=1).fit(views).embedding_)


def test_every_kind_of_input_gives_the_same_fit():
    views, _ = make_multiview_blobs(missing=0.2)
    mask = ~np.column_stack([np.isnan(view[:, 0]) for view in views])
    filled = [np.nan_to_num(view, nan=7.0) for view in views]
    expected = make_estimator(DIVIDE, max_steps=4).fit(views).embedding_
    for Xs, given, sizes in [
        (filled, mask, None),
        ([torch.tensor(view, requires_grad=True) for view in views], None, None),
        ([sp.coo_matrix(view) for view in filled], torch.tensor(mask), None),
        ([view.tolist() for view in views], None, None),
        ({"a": views[0], "b": pd.DataFrame(views[1])}, None, None),
        (np.hstack(views), None, (8, 6)),
    ]:
        model = make_estimator(DIVIDE, max_steps=4, view_sizes=sizes).fit(Xs, mask=given)
        np.testing.assert_array_equal(model.embedding_, expected)
        np.testing.assert_array_equal(model.transform(Xs, mask=given), expected)


def test_data_frames_are_matched_by_index_and_column():
    views, labels_true = make_multiview_blobs()
    ids = [f"{i:04}" for i in range(120)]
    a, b = (pd.DataFrame(view, ids).add_prefix(prefix) for view, prefix in zip(views, "ab", strict=True))
    model = make_estimator(DIVIDE).fit([a.iloc[:100], b.iloc[:9:-1]])
    assert model.ids_.tolist() == ids[:100] + ids[:99:-1]
    assert compute_accuracy(labels_true[model.ids_.astype(int)], model.labels_) == 1
    expected = model.predict([a, b])
    for Xs in ([b.iloc[:, ::-1], a], [a, None], [b], b, pd.concat([b, a], axis=1), [None, views[1]]):
        np.testing.assert_array_equal(model.predict(Xs), expected)
    with pytest.raises(ValueError, match="lacks 5 of its 8 fitted columns"):
        model.predict([a.iloc[:, :3], b])
    with pytest.raises(ValueError, match="'0000' more than once"):
        model.fit([pd.concat([a, a]), b])
    with pytest.raises(ValueError, match="no ID in the index of view 0"):
        model.fit([a, b.add_prefix("x", axis=0)])
    np.testing.assert_array_equal(model.predict([a, b]), expected)  # the failed fits lost nothing


def test_held_out_samples_score_as_well_and_confidence_ranks_them():
    views, labels_true = make_multiview_blobs(3600, 4, distance=0.55, missing=0.2)
    model = make_estimator(DIVIDE, 4, max_steps=60).fit([view[:600] for view in views])
    probabilities = model.predict_proba([view[600:] for view in views])
    assert (
        compute_accuracy(labels_true[600:], probabilities.argmax(1))
        > compute_accuracy(labels_true[:600], model.labels_) - 0.05
    )
    for known, labels, confidence in (
        (labels_true[:600], model.labels_, model.confidence_),
        (labels_true[600:], probabilities.argmax(1), probabilities.max(1)),
    ):
        unsure, sure = np.split(np.argsort(confidence), 2)
        assert compute_accuracy(known[sure], labels[sure]) > compute_accuracy(known[unsure], labels[unsure]) + 0.1


@parametrize_methods
@pytest.mark.parametrize(
    ("n", "k", "widths"), [(200, 2, (20, 10)), (60, 3, (8, 6)), (420, 7, (3, 3)), (600, 20, (30, 20))]
)
def test_the_number_of_separate_groups_is_exact(method, n, k, widths):
    views, labels_true = make_multiview_blobs(n, k, widths, distance=8)
    model = make_estimator(method, "auto", max_steps=None).fit(views)
    assert model.n_clusters_ == k == max(model.k_scores_, key=model.k_scores_.get)
    assert compute_accuracy(labels_true, model.labels_) == 1


@pytest.mark.parametrize(
    ("sizes", "width", "distance"), [([100, 100], 50, 1.5), ([17, 290, 290], 30, 2), ([10] + [100] * 9, 100, 1)]
)
def test_few_or_small_groups_survive_whitening(sizes, width, distance):
    rng = np.random.default_rng(0)
    labels_true = np.repeat(range(len(sizes)), sizes)
    centers = distance * rng.normal(size=(2, len(sizes), width))
    model = make_estimator(DIVIDE, "auto").fit(
        list(centers[:, labels_true] + rng.normal(size=(2, len(labels_true), width)))
    )
    assert compute_accuracy(labels_true, model.labels_) == 1


def test_missing_views_do_not_split_separate_groups():
    views, labels_true = make_multiview_blobs(1500, 40, (20, 20), distance=3, missing=0.5)
    assert compute_accuracy(labels_true, make_estimator(DIVIDE, "auto").fit_predict(views)) == 1


def test_recluster_keeps_the_embedding():
    views, labels_true = make_multiview_blobs(k=4)
    model = make_estimator(DIVIDE, 2).fit(views)
    embedding = model.embedding_.copy()
    assert compute_accuracy(labels_true, model.recluster(4).labels_) == 1
    assert model.predict_proba(views).shape == (120, 4)
    np.testing.assert_array_equal(model.embedding_, embedding)
    with pytest.raises(ValueError, match="n_clusters=121"):
        model.recluster(121)
    assert model.n_clusters_ == 4


CONDITIONAL_PARTS = ("links", "sentinels", "view_weights", "column_selection", "mixture_metric")
"""These parts act only on some data, so their own tests switch them off."""


@pytest.mark.parametrize("part", [part for part in PARTS if part not in CONDITIONAL_PARTS])
def test_each_part_switches_off(part):
    views, labels_true = make_multiview_blobs(distance=1.2, missing=0.2)
    whole, less = (make_estimator(DIVIDE, without=without).fit(views) for without in ((), [part]))
    assert compute_accuracy(labels_true, less.labels_) > 0.85
    assert not np.array_equal(whole._assigner.anchors, less._assigner.anchors)


@pytest.mark.parametrize(
    "setting",
    [
        {"n_clusters": 0},
        {"n_clusters": 2.5},
        {"preset": "best"},
        {"view_sizes": [0, 14]},
        {"max_steps": -1},
        {"without": "walk"},
        {"without": ["run"]},
        {"device": "abacus"},
        {"device": "cuda:99"},
        {"random_state": -1},
        {"distributed": True},
    ],
    ids=str,
)
def test_a_wrong_setting_is_named(setting):
    with pytest.raises(ValueError, match=f"^{next(iter(setting))} "):
        DIVIDE(**setting).fit(make_multiview_blobs()[0])


@parametrize_methods
def test_scikit_learn_accepts_the_estimator(method):
    check_estimator(method(3, max_steps=4, device="cpu"), on_skip=None)


@parametrize_methods
def test_pipeline_and_search(method):
    views, labels_true = make_multiview_blobs(missing=0.2)
    model = make_estimator(method, view_sizes=(8, 6), max_steps=10)
    with pytest.raises(NotFittedError):
        clone(model).predict(views)
    name = f"{method.__name__.lower()}__n_clusters"
    search = GridSearchCV(make_pipeline(StandardScaler(), model), {name: [2, 3]}, scoring="adjusted_rand_score", cv=2)
    assert search.fit(np.hstack(views), labels_true).best_params_ == {name: 3}


def test_feature_names_and_pandas_output():
    views, _ = make_multiview_blobs()
    ids = [f"s{index}" for index in range(120)]
    a, b = (pd.DataFrame(view, ids).add_prefix(prefix) for view, prefix in zip(views, "ab", strict=True))
    model = make_estimator(DIVIDE, max_steps=0).set_output(transform="pandas")
    for output in (model.fit_transform([a, b[::-1]]), model.transform([a, b]), model.transform(a.join(b))):
        assert (list(output.index), list(output)) == (ids, list(model.get_feature_names_out()))
        np.testing.assert_allclose(output, model.embedding_, atol=1e-5)
    assert list(model.feature_names_in_) == [*a, *b]
    np.testing.assert_array_equal(model.predict([a, b]), model.labels_)
    assert not hasattr(model.fit(views), "feature_names_in_")
