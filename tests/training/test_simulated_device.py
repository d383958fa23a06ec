"""Whole fits on a simulated accelerator."""

import numpy as np
import pytest
import scipy.sparse as sp
import torch

from divide_fast import CIMICGAN, DIVIDE
from divide_fast.estimators import config
from tests.helpers.estimator_cases import compute_accuracy, make_estimator, make_multiview_blobs
from tests.helpers.simulated_device import DEVICE, SimulatedDevice


@pytest.fixture(autouse=True)
def resolve_to_simulated_device(monkeypatch):
    monkeypatch.setattr(config, "resolve_device", lambda _: DEVICE)


def fit_on_device(model, views, **arguments):
    with SimulatedDevice() as device:
        model.fit(views, **arguments)
    return device.synchronizations


def test_the_simulation_detects_mixed_devices_and_counts_reads():
    with SimulatedDevice() as device:
        x = torch.ones(3).to(DEVICE)[:2] * 2
        assert float(x.sum()) == 4
        with pytest.raises(AssertionError, match="mixes host and device"):
            x + torch.ones(2)
    assert device.synchronizations.total() == 1


@pytest.mark.parametrize(
    ("method", "settings"),
    [(DIVIDE, {"k": "auto"}), (CIMICGAN, {}), (DIVIDE, {"preset": "paper", "max_steps": 1})],
    ids=["DIVIDE", "CIMICGAN", "paper"],
)
def test_a_fit_never_mixes_devices_and_predicts_on_the_host(method, settings):
    views, labels_true = make_multiview_blobs(missing=0 if "preset" in settings else 0.2)
    views[0][::9, 2] = np.nan
    model = make_estimator(method, **{"max_steps": 7, **settings})
    fit_on_device(model, views)
    assert compute_accuracy(labels_true, model.labels_) > 0.75
    np.testing.assert_array_equal(model.predict(views), model.labels_)


def test_sparse_views_graph_views_and_batches_never_mix_devices():
    (dense, _), labels_true = make_multiview_blobs()
    rng = np.random.default_rng(0)
    counts = rng.poisson(0.02 + 0.4 * (np.arange(300) % 3 == labels_true[:, None]))
    edges = np.triu(rng.random((120, 120)) < 0.2 * (labels_true == labels_true[:, None]), 1)
    batch = np.arange(120) % 2
    model = make_estimator(DIVIDE, max_steps=2)
    fit_on_device(model, [dense + batch[:, None], sp.csr_array(counts), sp.csr_array(edges | edges.T)], batch=batch)
    assert compute_accuracy(labels_true, model.labels_) > 0.95


def test_synchronizations_do_not_grow_with_the_steps_or_the_clusters():
    views, _ = make_multiview_blobs(240, k=12, missing=0.2)
    few = fit_on_device(make_estimator(DIVIDE, 3, max_steps=2), views)
    many = fit_on_device(make_estimator(DIVIDE, 12, max_steps=20), views)
    assert few["Trainer._check_finite"] == 2
    assert many.total() <= few.total() + 5
