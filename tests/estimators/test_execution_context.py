"""The caller's thread settings survive concurrent calls and errors."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from threadpoolctl import threadpool_info, threadpool_limits

from divide_fast import DIVIDE
from divide_fast.estimators.execution_context import limit_other_thread_pools, reset_torch_modes
from tests.helpers.estimator_cases import make_estimator, make_multiview_blobs


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["internal_api"] == "openblas"}


@pytest.fixture
def two_blas_threads():
    """Sets the limit in a thread that then ends, since threadpoolctl ignores other threads while one holds a limit."""
    if not (original_counts := get_blas_thread_counts()):
        pytest.skip("NumPy does not use OpenBLAS")

    def set_limit(count):
        thread = threading.Thread(target=threadpool_limits, args=(count, "blas"))
        thread.start()
        thread.join()

    set_limit(2)
    yield
    set_limit(max(original_counts))


def test_overlapping_calls_restore_the_limit(two_blas_threads):
    first_entered, second_entered, first_exited = (threading.Event() for _ in range(3))

    def run_first():
        with limit_other_thread_pools():
            counts = get_blas_thread_counts()
            first_entered.set()
            assert second_entered.wait(30)
        first_exited.set()
        return counts

    def run_second():
        assert first_entered.wait(30)
        with limit_other_thread_pools():
            second_entered.set()
            assert first_exited.wait(30)

    with ThreadPoolExecutor(2) as executor:
        futures = [executor.submit(run_first), executor.submit(run_second)]
    assert [future.result() for future in futures] == [{1}, None]
    assert get_blas_thread_counts() == {2}


def test_concurrent_predictions_and_errors_restore_the_limit(two_blas_threads):
    views, _ = make_multiview_blobs()
    model = make_estimator(DIVIDE, max_steps=0).fit(views)
    with ThreadPoolExecutor(4) as executor:
        assert all((labels == model.labels_).all() for labels in executor.map(model.predict, [views] * 24))
    with pytest.raises(ValueError, match="n_clusters=121"):
        model.recluster(121)
    assert get_blas_thread_counts() == {2}


@pytest.mark.parametrize(
    "make_mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu"), lambda: torch.device("meta")]
)
def test_each_torch_mode_is_overridden_on_its_own(make_mode):
    with make_mode(), reset_torch_modes():
        x = torch.ones(2, 2, requires_grad=True)
        product = x @ x
    assert (product.device.type, product.dtype, product.requires_grad) == ("cpu", torch.float32, True)
