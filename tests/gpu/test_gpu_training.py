"""Both methods train on a GPU, and what they learn there works on a CPU."""

import os
import subprocess
import sys

import numpy as np
import pytest
from sklearn.metrics import adjusted_rand_score

import divide_fast
from divide_fast.training import samples
from divide_fast.training.checkpoint import Checkpoint
from divide_fast.training.cuda_graph import GraphedStep
from tests.helpers.training_cases import LEARNED_ONLY, make_shared_signal_views
from tests.helpers.triton_cases import DEVICE, GPU, needs_gpu

# A fallback to PyTorch or to eager steps warns.
pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:divide_fast is:RuntimeWarning")]


@pytest.fixture(scope="module")
def data():
    return make_shared_signal_views(3000 if GPU else 200, missing_fraction=0.3)


def fit(method, views, **settings):
    settings = {"max_steps": 200, "without": LEARNED_ONLY, **settings} | ({} if GPU else {"max_steps": 12})
    return getattr(divide_fast, method)(n_clusters=4, device=DEVICE, random_state=0, **settings).fit(views)


@pytest.fixture(scope="module", params=["DIVIDE", "CIMICGAN"])
def model(request, data):
    return fit(request.param, data[0])


def test_training_finds_clusters_that_an_untrained_network_does_not(model, data):
    assert model.device_.startswith(DEVICE)
    assert adjusted_rand_score(data[1], model.labels_) > 0.9
    assert adjusted_rand_score(data[1], fit(type(model).__name__, data[0], max_steps=0).labels_) < 0.2


def test_graph_replay_equals_eager_steps(model, data, monkeypatch):
    monkeypatch.setattr(GraphedStep, "WARMUP_STEPS", 10**6)
    np.testing.assert_allclose(fit(type(model).__name__, data[0]).loss_curve_[:20], model.loss_curve_[:20], rtol=1e-3)


def test_views_that_stay_on_the_host_give_the_same_training(model, data, monkeypatch):
    monkeypatch.setattr(samples, "fits_on_device", lambda *_: False)
    np.testing.assert_array_equal(fit(type(model).__name__, data[0]).loss_curve_, model.loss_curve_)


def test_the_same_seed_gives_the_same_model(model, data):
    np.testing.assert_array_equal(fit(type(model).__name__, data[0]).embedding_, model.embedding_)


def test_a_resumed_fit_equals_an_uninterrupted_one(model, data, tmp_path, monkeypatch):
    save, steps = Checkpoint.save, iter(range(int(0.7 * model.loss_curve_[-1, 0])))

    def save_and_stop(*args):
        save(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpoint, "is_due", lambda _: next(steps, None) is None)
        patch.setattr(Checkpoint, "save", save_and_stop)
        fit(type(model).__name__, data[0], checkpoint=tmp_path)
    np.testing.assert_array_equal(fit(type(model).__name__, data[0], checkpoint=tmp_path).embedding_, model.embedding_)


def test_one_rank_trains_through_the_process_group(data, one_rank):
    model = fit("DIVIDE", data[0], distributed=True)
    assert adjusted_rand_score(data[1], model.labels_) > 0.9


def test_a_saved_model_predicts_alike_without_a_gpu(model, data, tmp_path):
    model.save(tmp_path / "model.safetensors")
    np.savez(tmp_path / "views.npz", *data[0])
    script = (
        "import sys, numpy as np, divide_fast\n"
        f"model = divide_fast.{type(model).__name__}.load(sys.argv[1] + '/model.safetensors')\n"
        "views = list(np.load(sys.argv[1] + '/views.npz').values())\n"
        "np.save(sys.argv[1] + '/labels.npy', model.predict(views))"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path], env=os.environ | {"CUDA_VISIBLE_DEVICES": ""}, check=True)
    np.testing.assert_array_equal(np.load(tmp_path / "labels.npy"), model.predict(data[0]))


@pytest.mark.parametrize("method", ["DIVIDE", "CIMICGAN"])
def test_the_paper_preset_lowers_the_loss(method, data):
    model = fit(method, data[0], preset="paper", max_steps=300)
    losses = model.loss_curve_[:, 1]
    assert np.isfinite(losses).all()
    assert losses[len(losses) // 4] < losses[0]
