"""The checked arguments of one call of the loss."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from divide_fast.ops.protocol import get_result_dtype

Sigma = float | Tensor | Literal["auto"]


class LossCall(NamedTuple):
    """The arguments of `random_walk_loss`. A tensor setting is 0-d and on the device of `query`."""

    query: Tensor  # (n, d) or (m, n, d)
    key: Tensor | None
    graph: Tensor | None  # detached; None without a walk
    mask: Tensor | None
    negatives: Tensor | None  # it has rows, unless the call has a process group
    labels: Tensor | None
    temperature: float | Tensor  # its reciprocal if `is_logit_scale`
    is_logit_scale: bool
    sigma: Sigma
    steps: int  # 0 whenever alpha is the float 1
    alpha: float | Tensor
    symmetric: bool
    batch_negatives: str
    reduction: str
    backend: str

    def get_dtype(self) -> torch.dtype:
        return get_result_dtype(self.query, self.key, self.graph, self.negatives)

    def get_temperature(self) -> float | Tensor:
        return self._invert_temperature() if self.is_logit_scale else self.temperature

    def get_logit_scale(self) -> float | Tensor:
        return self.temperature if self.is_logit_scale else self._invert_temperature()

    def _invert_temperature(self) -> float | Tensor:
        if isinstance(self.temperature, Tensor):
            return self.temperature.to(self.get_dtype()).reciprocal()
        return 1 / self.temperature

    def is_plain(self) -> bool:
        """Return whether each query is contrasted with all keys, its own the only positive, in one direction."""
        return self.labels is None and not self.symmetric and self.batch_negatives == "keys"

    def get_directions(self) -> list[tuple[Tensor, Tensor]]:
        """Return the queries and the keys of each direction."""
        key = self.query if self.key is None else self.key
        return [(self.query, key), (key, self.query)] if self.symmetric else [(self.query, key)]
