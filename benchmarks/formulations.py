"""The loss as one would write it in plain PyTorch, on any device, and the embeddings to time it on."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

TEMPERATURE, SIGMA, STEPS, ALPHA = 0.5, 0.1, 5, 0.5


def make_embeddings(n: int, d: int, cluster_count: int = 15) -> tuple[Tensor, Tensor]:
    """Queries and keys around a few centers, as a trained encoder gives them."""
    generator = torch.Generator().manual_seed(0)
    centers = torch.randn(cluster_count, d, generator=generator)
    key = centers[torch.randint(cluster_count, (n,), generator=generator)]
    key += 0.3 * torch.randn(n, d, generator=generator)
    return key + 0.3 * torch.randn(n, d, generator=generator), key


def compute_transition(normalized: Tensor) -> Tensor:
    """M, which on unit rows is a softmax."""
    return (normalized @ normalized.T * (2 / SIGMA)).softmax(1)


def compute_paper_loss(query: Tensor, key: Tensor) -> Tensor:
    """The paper's formula: the target is an n x n matrix power."""
    query, key = F.normalize(query), F.normalize(key)
    with torch.no_grad():
        heat = torch.exp(-(2 - 2 * key @ key.T).clamp_min(0) / SIGMA)
        walk = torch.linalg.matrix_power(heat / heat.sum(1, keepdim=True), STEPS)
        target = ALPHA * torch.eye(len(key), dtype=walk.dtype, device=key.device) + (1 - ALPHA) * walk
    return -(target * (query @ key.T / TEMPERATURE).log_softmax(1)).sum(1).mean()


@cache
def _compile_paper_loss() -> Callable[[Tensor, Tensor], Tensor]:
    return torch.compile(compute_paper_loss, dynamic=False)


def compute_compiled_loss(query: Tensor, key: Tensor) -> Tensor:
    """The paper's formula under torch.compile, once for each shape."""
    return _compile_paper_loss()(query, key)


def _compute_loss_from_walked_keys(query: Tensor, key: Tensor, walked: Tensor) -> Tensor:
    query = F.normalize(query) / TEMPERATURE
    return ((query @ key.T).logsumexp(1) - (query * (ALPHA * key + (1 - ALPHA) * walked)).sum(1)).mean()


def compute_cached_loss(query: Tensor, key: Tensor) -> Tensor:
    """M is stored and applied to the keys once per step. The keys must be detached."""
    walked = key = F.normalize(key)
    step = compute_transition(key)
    for _ in range(STEPS):
        walked = step @ walked
    return _compute_loss_from_walked_keys(query, key, walked)


def compute_attention_loss(query: Tensor, key: Tensor) -> Tensor:
    """One call of scaled_dot_product_attention per step. The keys must be detached."""
    key = F.normalize(key)
    walked = heads = key[None, None]  # the fused attention kernels need four axes
    for _ in range(STEPS):
        walked = F.scaled_dot_product_attention(heads, heads, walked, scale=2 / SIGMA)
    return _compute_loss_from_walked_keys(query, key, walked[0, 0])


def compute_open_clip_loss(query: Tensor, key: Tensor, logit_scale: Tensor) -> Tensor:
    """CLIP with one score matrix for each direction, as open_clip computes it: six matrix products."""
    query, key, targets = F.normalize(query), F.normalize(key), torch.arange(len(key), device=key.device)
    losses = [F.cross_entropy(logit_scale * a @ b.T, targets) for a, b in ((query, key), (key, query))]
    return (losses[0] + losses[1]) / 2


def compute_transposed_clip_loss(query: Tensor, key: Tensor, logit_scale: Tensor) -> Tensor:
    """CLIP with one score matrix and its transpose: three matrix products."""
    logits, targets = logit_scale * F.normalize(query) @ F.normalize(key).T, torch.arange(len(key), device=key.device)
    return (F.cross_entropy(logits, targets) + F.cross_entropy(logits.T, targets)) / 2


def _compute_self_logits(embeddings: Tensor, temperature: float) -> Tensor:
    embeddings = F.normalize(embeddings)
    return (embeddings / temperature @ embeddings.T).fill_diagonal_(-1e9)


def compute_simclr_loss(first_view: Tensor, second_view: Tensor, temperature: float) -> Tensor:
    logits = _compute_self_logits(torch.cat([first_view, second_view]), temperature)
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device).roll(len(first_view)))


def compute_supcon_loss(embeddings: Tensor, labels: Tensor, temperature: float) -> Tensor:
    log_probabilities = _compute_self_logits(embeddings, temperature).log_softmax(1)
    positives = (labels[:, None] == labels).fill_diagonal_(False)
    counts = positives.sum(1)
    return -((log_probabilities * positives).sum(1) / counts.clamp_min(1)).sum() / counts.count_nonzero()


FORMULATIONS = {
    "paper": compute_paper_loss,
    "compiled": compute_compiled_loss,
    "kept": compute_cached_loss,
    "attention": compute_attention_loss,
}
