"""What a back end implements. Checks, reductions, autograd and process groups are built on top of it.

Every back end receives the caller's tensors as they are: not normalized, with any strides, each in its own
floating dtype (float64 reaches only the PyTorch back end), with at least one row and one column. It must
not write to them. Results are newly allocated, contiguous and of `get_result_dtype`. Gradient recording is off,
autocast may be on.

A zero row stays zero, lies at distance 1 from unit rows and gets a zero gradient. A masked row may hold NaN
and gets zeros in every result. A NaN or infinity in any other row makes NaN losses.

A scalar setting is a float or a 0-d tensor on the inputs' device. A tensor on a GPU has not been checked and must not
be read on the host: if it is out of range, the loss is NaN. On the CPU, sigma and alpha are floats.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Protocol

import torch
from torch import Tensor

Strategy = Literal["streaming", "cached", "squaring"]
STRATEGIES: tuple[Strategy, ...] = ("streaming", "cached", "squaring")

# Below this sigma, 2 - 2 z.z in fp32 loses too many digits: back ends need a more exact distance.
SMALL_SIGMA = 0.02


class LossInputs(NamedTuple):
    """The checked arguments of a loss in one direction, where key i is the only positive of query i."""

    query: Tensor  # (m, n, d)
    key: Tensor  # (n, d)
    graph: Tensor | None  # (n, any feature count); None means the keys
    mask: Tensor | None  # boolean (n,)
    negatives: Tensor | None  # (r, d) with r > 0
    temperature: float | Tensor
    sigma: float | Tensor
    steps: int  # 0 whenever alpha is the float 1; `graph` is then None
    alpha: float | Tensor


class ForwardOutput(NamedTuple):
    """The results of the forward pass for each query row. The gradients and `lse` need `compute_grads`."""

    loss: Tensor  # (m, n)
    query_row_grad: Tensor | None = None  # (m, n, d): d loss[s, i] / d query[s, i], through the normalization
    temperature_row_grad: Tensor | None = None  # (m, n): d loss[s, i] / d temperature
    lse: Tensor | None = None  # (m, n): a log-sum-exp in the back end's own convention, for `compute_key_grads`
    backward_cache: Any = None  # anything else that speeds up `compute_key_grads`; the registered operator drops it
    mean_loss: Tensor | None = None  # `loss.mean()`, from a back end in which it is cheaper than that call


class ContrastiveInputs(NamedTuple):
    """The checked arguments of a loss without a walk.

    With unit rows and ``S = logit_scale * query @ key.T``, the loss of row i is the log-sum-exp of ``S[i]`` and of its
    logits with the negatives, minus the mean of ``S[i]`` over its positives. The mean over no positives is 0.

    ========  ========  ==========================  ==============================================
    key       labels    the softmax runs over       positives of row i
    ========  ========  ==========================  ==============================================
    given     None      all keys                    i
    given     given     all keys                    every j with ``labels[j] == labels[i]``
    None      None      the queries except row i    ``(i + n / 2) % n``; both halves have one mask
    None      given     the queries except row i    every j != i with ``labels[j] == labels[i]``
    ========  ========  ==========================  ==============================================

    A row whose softmax is empty has a zero loss and gradient.
    """

    query: Tensor  # (n, d)
    key: Tensor | None  # (n, d)
    negatives: Tensor | None  # (r, d) with r > 0
    mask: Tensor | None  # boolean (n,)
    labels: Tensor | None  # contiguous int32 (n,) in [0, n); a masked row shares its label with no unmasked row
    positive_counts: Tensor | None  # contiguous float32 (n,), given with `labels`
    logit_scale: float | Tensor  # 1 / temperature
    symmetric: bool  # average row i's loss with that of column i of S, which sees no negatives; requires `key`
    # If false, the softmax runs over key i and the negatives alone (MoCo). That requires `key` and `negatives`, and
    # excludes `labels` and `symmetric`.
    batch_negatives: bool = True


class NeedsGrad(NamedTuple):
    """Which inputs require a gradient."""

    query: bool = False
    key: bool = False
    negatives: bool = False
    logit_scale: bool = False  # or the temperature


class ContrastiveOutput(NamedTuple):
    """A loss and the requested gradients for the raw inputs.

    The gradient of a bfloat16 input may be bfloat16. None is float16, which could underflow before it is scaled.
    """

    loss: Tensor
    query_grad: Tensor | None = None
    key_grad: Tensor | None = None
    negatives_grad: Tensor | None = None
    logit_scale_grad: Tensor | None = None


# Maps x, (n, any feature count) in `get_result_dtype` and zero in masked rows, to (B @ x, row sums of B), where B is
# a range of rows of the heat kernel A without its diagonal of ones.
AffinityMatmul = Callable[[Tensor], tuple[Tensor, Tensor]]

# Maps (x, transposed), with x as above and of any magnitude, to (M^steps - I) x or (M^steps - I)^T x.
Walk = Callable[[Tensor, bool], Tensor]


class Backend(Protocol):
    """The functions of a back-end module. They are called with positional arguments."""

    def get_unavailable_reason(self, device: torch.device, /) -> str | None:
        """Return why this back end cannot run on `device`, or None. Called once per device, before its first use."""

    def forward(self, inputs: LossInputs, compute_grads: bool, cache_for_backward: bool, /) -> ForwardOutput:
        """Compute each row's loss. `cache_for_backward` says that `compute_key_grads` will probably follow."""

    def compute_key_grads(
        self, inputs: LossInputs, row_weights: Tensor, lse: Tensor, backward_cache: Any, /
    ) -> tuple[Tensor, Tensor | None]:
        """Compute the gradients of `(row_weights * loss).sum()` for the raw keys and, if there are any, negatives.

        `row_weights` is (m, n) in `get_result_dtype`, with any strides, and may hold anything in masked rows.
        `backward_cache` may be None.
        """

    def compute_loss_and_grads(
        self, inputs: ContrastiveInputs, row_weights: float | Tensor | None, needs_grad: NeedsGrad, /
    ) -> ContrastiveOutput:
        """Compute the weighted sum of the row losses, and its gradients.

        `row_weights` is one weight for all rows, or a contiguous (n,) tensor in `get_result_dtype` that is 0 in masked
        rows. If it is None, the result is the (n,) row losses, and no gradient is requested.
        """

    def compute_transition_matrix(self, z: Tensor, sigma: float, steps: int, /) -> Tensor:
        """Compute M^steps as an (n, n) matrix, for steps >= 1."""

    def make_affinity_matmul(
        self, z: Tensor, mask: Tensor | None, sigma: float | Tensor, start: int, stop: int, /
    ) -> AffinityMatmul:
        """Return one rank's part, rows start < stop, of a walk step. The result is called once per step."""

    def make_walk(
        self, z: Tensor, mask: Tensor | None, sigma: float | Tensor, steps: int, feature_count: int, /
    ) -> Walk:
        """Return the walk on `z`, for steps >= 1, planned for operands of about `feature_count` columns."""

    def find_nearest_rows(self, z: Tensor, mask: Tensor | None, start: int, stop: int, /) -> Tensor:
        """Return, for each of the rows start < stop, the int64 index of the other unmasked row of largest cosine.

        The index is any valid one for a masked row, or if there is no other row. Near-ties may go either way.
        """


def get_result_dtype(*tensors: Tensor | None) -> torch.dtype:
    """Return float64 if any of the tensors is float64, else float32."""
    for tensor in tensors:
        if tensor is not None and tensor.dtype is torch.float64:
            return torch.float64
    return torch.float32


_forced_strategy: Strategy | None = None


def get_forced_strategy() -> Strategy | None:
    """Return the strategy that a back end must use, or None to let its cost model pick."""
    return _forced_strategy


@contextmanager
def force_strategy(strategy: Strategy | None) -> Iterator[None]:
    """Override every cost model in this process, for tests and benchmarks."""
    global _forced_strategy
    previous, _forced_strategy = _forced_strategy, strategy
    try:
        yield
    finally:
        _forced_strategy = previous
