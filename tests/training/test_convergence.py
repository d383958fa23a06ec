"""Training finds clusters that an untrained network does not."""

import pytest
from sklearn.metrics import adjusted_rand_score

from tests.helpers.estimator_cases import make_estimator, parametrize_methods
from tests.helpers.layer_cases import use_backend
from tests.helpers.training_cases import LEARNED_ONLY, make_shared_signal_views


def score_fit(method, missing_fraction, step_count):
    views, labels_true = make_shared_signal_views(missing_fraction=missing_fraction)
    model = make_estimator(method, 4, max_steps=step_count, without=LEARNED_ONLY)
    return adjusted_rand_score(labels_true, model.fit_predict(views))


@parametrize_methods
@pytest.mark.parametrize("missing_fraction", [0.0, 0.3])
def test_training_finds_the_clusters_that_the_views_share(method, missing_fraction):
    assert score_fit(method, missing_fraction, step_count=0) < 0.2
    assert score_fit(method, missing_fraction, step_count=80) > 0.9


@parametrize_methods
def test_training_converges_without_the_cpp_kernels(method):
    with use_backend("torch"):
        assert score_fit(method, 0.0, step_count=50) > 0.9
