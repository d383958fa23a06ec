"""Awkward data either fits, or fails before training with a message that names the cause."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from divide_fast import CIMICGAN, DIVIDE
from divide_fast.estimators import pipeline
from divide_fast.training.loop import Trainer
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs, parametrize_methods


def make_edited_views(index, value, view=0):
    views, labels_true = make_multiview_blobs()
    views[view][index] = value
    return views, labels_true


def make_mapped_views(change):
    views, labels_true = make_multiview_blobs()
    return [change(view) for view in views], labels_true


FITS = {
    "one view": lambda: make_multiview_blobs(widths=[8]),
    "one column": lambda: (
        [np.arange(120)[:, None] // 40 * 20 + make_multiview_blobs()[0][0][:, :1] % 1],
        np.arange(120) // 40,
    ),
    "eight views": lambda: make_multiview_blobs(widths=[4] * 8, missing=0.3),
    "129 samples": lambda: make_multiview_blobs(129),
    "257 samples": lambda: make_multiview_blobs(257),
    "a view with one sample": lambda: make_edited_views(np.s_[1:], np.nan),
    "constant column": lambda: make_edited_views(np.s_[:, 2], 0.1),
    "constant view": lambda: make_edited_views(np.s_[:], 0.1),
    "all-NaN column": lambda: make_edited_views(np.s_[:, 2], np.nan),
    "one value of 1e30": lambda: make_edited_views(np.s_[5, 2], 1e30),
    "values near 1e30": lambda: make_mapped_views(lambda view: (view * 1e29).astype(np.float32)),
    "values near 1e200": lambda: make_mapped_views(lambda view: view * 1e200),
    "values near 1e-30": lambda: make_mapped_views(lambda view: view * 1e-30),
    "a large offset": lambda: make_mapped_views(lambda view: view + 1e9),
    "integers": lambda: make_mapped_views(lambda view: (5 * view + 128).clip(0, 255).astype(np.uint8)),
    "booleans": lambda: ([view > 0 for view in make_multiview_blobs(widths=(20, 20))[0]], make_multiview_blobs()[1]),
    "three rows repeated": lambda: ([np.eye(3)[make_multiview_blobs()[1]]] * 2, make_multiview_blobs()[1]),
}


@parametrize_methods
@pytest.mark.parametrize("case", FITS)
def test_it_fits(method, case):
    views, labels_true = FITS[case]()
    model = make_estimator(method, max_steps=20).fit(views)
    assert compute_accuracy(labels_true, model.labels_) > 0.98
    assert all(np.isfinite(view).all() for view in model.impute(views))


@parametrize_methods
def test_single_gaps_are_filled_and_counted(method):
    views, labels_true = make_edited_views(([1, 2, 2], [0, 0, 3]), np.nan)
    views[1][7] = np.nan
    model = make_estimator(method).fit(views)
    assert (model.n_filled_, compute_accuracy(labels_true, model.labels_)) == ([3, 0], 1)


def lose_all_views():
    views, _ = make_edited_views(4, np.nan)
    views[1][4] = np.nan
    return views


REFUSED = {
    "view 1 is missing for every sample": lambda: make_edited_views(np.s_[:], np.nan, view=1)[0],
    "row 4 has no view": lose_all_views,
    "view 1, row 5, column 2 holds infinity": lambda: make_edited_views(np.s_[5, 2], -np.inf, view=1)[0],
    "view 0, row 5, column 2 holds infinity": lambda: [sp.csr_array(make_edited_views(np.s_[5, 2], np.inf)[0][0])],
    "the rows are identical copies of 1": lambda: make_mapped_views(np.ones_like)[0],
    "needs at least 3 samples, but n_samples=2": lambda: make_multiview_blobs(2)[0],
    "view 0 has 120 rows, view 1 has 119 rows": lambda: [make_multiview_blobs()[0][0], make_multiview_blobs(119)[0][1]],
    "view 1: Expected 2D array": lambda: [make_multiview_blobs()[0][0], np.arange(120)],
    "at most 16 views": lambda: make_multiview_blobs(widths=[2] * 17)[0],
}


@parametrize_methods
@pytest.mark.parametrize("message", REFUSED)
def test_it_is_refused_before_training(method, message, monkeypatch):
    monkeypatch.delattr(Trainer, "run")
    with pytest.raises(ValueError, match=message):
        make_estimator(method).fit(REFUSED[message]())


@pytest.mark.parametrize(("method", "preset"), [(DIVIDE, "auto"), (CIMICGAN, "auto"), (CIMICGAN, "paper")])
def test_no_sample_is_complete(method, preset):
    views, labels_true = make_multiview_blobs(missing=1)
    labels = make_estimator(method, 6, preset=preset, max_steps=20).fit_predict(views)
    for view in views:  # nothing ties the views together, but within each no cluster mixes groups
        observed_mask = ~np.isnan(view[:, 0])
        assert all(len(set(labels_true[observed_mask & (labels == cluster)])) <= 1 for cluster in range(6))
    assert len(set(labels)) == 6


@parametrize_methods
@pytest.mark.parametrize(("seed", "steps"), [(0, None), (1, None), (2, None), (3, 1200)])
def test_twenty_groups_come_back_as_twenty(method, seed, steps):
    views, labels_true = make_multiview_blobs(400, 20, (20, 12), distance=3, missing=0.3 * (seed % 2), seed=seed)
    assert (
        compute_accuracy(labels_true, make_estimator(method, 20, random_state=seed, max_steps=steps).fit_predict(views))
        > 0.995
    )


@parametrize_methods
def test_divergence_is_reported(method, monkeypatch):
    step = Trainer._step

    def poisoned(trainer, *args):
        trainer.optimizer.lr.fill_(np.inf)
        return step(trainer, *args)

    monkeypatch.setattr(Trainer, "_step", poisoned)
    model = make_estimator(method)
    with pytest.raises(RuntimeError, match="diverged"):
        model.fit(make_multiview_blobs()[0])
    assert not hasattr(model, "labels_")


@parametrize_methods
def test_collapse_is_reported(method, monkeypatch):
    monkeypatch.setattr(pipeline, "embed_views", lambda network, inputs, mask: [torch.ones(len(mask), 4)] * 2)
    with pytest.raises(RuntimeError, match="collapsed"):
        make_estimator(method).fit(make_multiview_blobs()[0])
