"""The peers' losses as plain formulas.

In float64 their values and gradients equal those of open_clip 4.3, lightly 1.6 and pytorch-metric-learning 3.1.
"""

import torch
from torch.nn import functional as F


def compute_clip_loss(images, texts, logit_scale):
    logits = logit_scale * F.normalize(images) @ F.normalize(texts).T
    return -(logits.log_softmax(0) + logits.log_softmax(1)).diagonal().mean() / 2


def _compute_log_probabilities(rows, temperature):
    """Return each row's log-softmax over the other rows, with zeros on the diagonal."""
    is_self = torch.eye(len(rows), dtype=torch.bool)
    logits = F.normalize(rows) @ F.normalize(rows).T / temperature
    return logits.masked_fill(is_self, -torch.inf).log_softmax(1).masked_fill(is_self, 0)


def compute_simclr_loss(out0, out1, temperature):
    log_probabilities = _compute_log_probabilities(torch.cat([out0, out1]), temperature)
    return -(log_probabilities.diagonal(len(out0)) + log_probabilities.diagonal(-len(out0))).mean() / 2


def compute_moco_loss(out0, out1, temperature, bank):
    positive_cosines = F.cosine_similarity(out0, out1)[:, None]
    cosines = torch.cat([positive_cosines, F.normalize(out0) @ F.normalize(bank).T], 1)
    return -(cosines / temperature).log_softmax(1)[:, 0].mean()


def compute_supcon_loss(embeddings, labels, temperature):
    is_positive = (labels[:, None] == labels).fill_diagonal_(False)
    rows = is_positive.any(1)
    sums = (_compute_log_probabilities(embeddings, temperature) * is_positive).sum(1)
    return -(sums[rows] / is_positive.sum(1)[rows]).mean()
