"""The estimators on Scene-15, each beside what a user would otherwise run.

DIVIDE_FAST_DATA=DIR pytest benchmarks/test_fit_speed.py    # DIR holds npz/; about 9 minutes
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import plain_trainer
import pytest
from sklearn.cluster import SpectralClustering
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.neighbors import KNeighborsClassifier
from sklearn.preprocessing import normalize, scale
from study.datasets import load_dataset, make_observed_mask

from divide_fast import CIMICGAN, DIVIDE

FITS = {
    "DIVIDE": lambda views: DIVIDE(15, device="cpu", random_state=0).fit(views),
    "CIMICGAN": lambda views: CIMICGAN(15, device="cpu", random_state=0).fit(views),
    "spectral": lambda views: SpectralClustering(15, affinity="nearest_neighbors", random_state=0).fit(
        np.hstack([normalize(scale(view)) for view in views])
    ),
    "paper": lambda views: DIVIDE(15, preset="paper", device="cpu", random_state=0).fit(views),
    "plain": lambda views: plain_trainer.fit_predict(views, 15),
}


@pytest.fixture(scope="module")
def views():
    if "DIVIDE_FAST_DATA" not in os.environ:
        pytest.skip("set DIVIDE_FAST_DATA to the directory that holds npz/")
    return load_dataset(Path(os.environ["DIVIDE_FAST_DATA"]), "scene15")[0]


@pytest.fixture(scope="module")
def incomplete_views(views):
    mask = make_observed_mask(len(views[0]), 2, 0.5, seed=0)
    return [np.where(observed_mask[:, None], view, np.nan) for view, observed_mask in zip(views, mask.T, strict=True)]


@pytest.fixture(scope="module")
def model(incomplete_views):
    return FITS["DIVIDE"](incomplete_views)


@pytest.mark.benchmark(group="fit")
@pytest.mark.parametrize("name", FITS)
def test_fit(benchmark, views, name):
    benchmark.pedantic(FITS[name], (views,), rounds=1 if name in ("paper", "plain") else 2)


@pytest.mark.benchmark(group="fit, 50% missing")
@pytest.mark.parametrize("name", ["DIVIDE", "CIMICGAN"])
def test_fit_with_missing_views(benchmark, incomplete_views, name):
    benchmark.pedantic(FITS[name], (incomplete_views,), rounds=2)


@pytest.mark.parametrize("name", ["ours", "KNeighborsClassifier"])
@pytest.mark.parametrize("n", [1, 100_000])
def test_predict(benchmark, views, model, name, n):
    benchmark.group = f"predict {n}"
    new = [np.resize(view, (n, view.shape[1])) for view in views]
    baseline = KNeighborsClassifier(15).fit(np.hstack(views), model.labels_)
    call = (model.predict, (new,)) if name == "ours" else (baseline.predict, (np.hstack(new),))
    benchmark.pedantic(*call, rounds=50 if n == 1 else 2)


@pytest.mark.benchmark(group="impute")
@pytest.mark.parametrize("name", ["ours", "KNNImputer", "column means"])
def test_impute(benchmark, incomplete_views, model, name):
    baseline = (KNNImputer if name == "KNNImputer" else SimpleImputer)().fit(np.hstack(incomplete_views))
    call = (
        (model.impute, (incomplete_views,)) if name == "ours" else (baseline.transform, (np.hstack(incomplete_views),))
    )
    benchmark.pedantic(*call, rounds=2)


@pytest.mark.benchmark(group="command")
@pytest.mark.parametrize("command", ["--help", "demo", "cluster"])
def test_command(benchmark, views, tmp_path, command):
    np.savez(tmp_path / "views.npz", view0=views[0], view1=views[1])
    options = {"demo": ["-o", "out"], "cluster": ["views.npz", "-k", "15"]}.get(command, [])
    argv = [sys.executable, "-m", "divide_fast", command, *options]
    benchmark.pedantic(subprocess.run, (argv,), {"cwd": tmp_path, "check": True, "capture_output": True})
