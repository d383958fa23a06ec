"""The comparison with the PyTorch back end that precedes the first use of a device."""

import pytest
import torch

from divide_fast.ops import dispatch, torch_backend, triton_backend
from tests.helpers.triton_cases import DEVICE, only_on_gpu


@only_on_gpu
def test_self_check_passes():
    assert triton_backend.self_check(torch.device(DEVICE)) is None


def run_wrong_forward(inputs, compute_grads, cache_for_backward):
    return torch_backend.forward(inputs._replace(sigma=1.0), compute_grads, cache_for_backward)


def run_broken_forward(inputs, compute_grads, cache_for_backward):
    raise RuntimeError("no assembler")


@pytest.mark.parametrize(("fault", "message"), [(run_wrong_forward, "differed"), (run_broken_forward, "no assembler")])
def test_auto_warns_and_uses_torch_when_the_self_check_fails(monkeypatch, fault, message):
    monkeypatch.setattr(triton_backend, "forward", fault)
    for name in ("compute_key_grads", "compute_loss_and_grads"):
        monkeypatch.setattr(triton_backend, name, getattr(torch_backend, name))
    monkeypatch.setattr(dispatch, "_get_unavailable_reason", lambda *_: triton_backend.self_check(torch.device(DEVICE)))
    with pytest.warns(RuntimeWarning, match=message):
        assert dispatch._resolve_auto.__wrapped__(torch.device("cuda")) == "torch"
