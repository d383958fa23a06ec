"""Markers describe the values that the fit used."""

import numpy as np
import pandas as pd
import pytest

from divide_fast import DIVIDE
from divide_fast.io import load_views
from divide_fast.report import write_results
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs


@pytest.mark.filterwarnings("ignore::divide_fast.diagnostics.ClusteringWarning")
def test_markers_leave_out_sentinels_and_placeholder_rows(tmp_path):
    first, second = (view + 100 for view in make_multiview_blobs(200)[0])
    first[np.random.default_rng(0).random(first.shape) < 0.05] = -999
    second[::4] = 0
    np.savez(tmp_path / "views.npz", view0=first, view1=second)
    data = load_views(tmp_path / "views.npz")
    write_results(make_estimator(DIVIDE).fit(data), data, tmp_path / "results")
    markers = pd.read_csv(tmp_path / "results" / "markers.csv")
    assert markers["view"].nunique() == 2
    assert (markers[["mean_inside", "mean_outside"]] - 100).abs().max(axis=None) < 20
