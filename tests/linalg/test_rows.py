"""Row normalization against its formula."""

import pytest
import torch

from divide_fast.ops import rows


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("shape", [(1, 3), (3000, 67), (0, 4), (2, 0)])
def test_rows_are_divided_by_their_soft_norm(isa, monkeypatch, has_kernel, shape):
    if not has_kernel:
        monkeypatch.setattr(rows, "extension", None)
    x = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    x[1::2] = 0
    expected = 3 * x.double() / (x.double().square().sum(1, keepdim=True) + 0.5).sqrt()
    torch.testing.assert_close(rows.normalize_rows(x, 0.5, 3), expected.float())
    assert not rows.normalize_rows(x)[1::2].any()
