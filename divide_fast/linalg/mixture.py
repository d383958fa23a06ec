"""Gaussian mixtures whose components share one covariance matrix, with batched restarts."""

from typing import NamedTuple

import torch
from torch import Tensor


class Mixture(NamedTuple):
    """`log_likelihood` is the mean over the points, without the constant term."""

    memberships: Tensor  # (k, n)
    means: Tensor  # (k, d)
    precision: Tensor  # (d, d)
    log_likelihood: Tensor


def fit_mixture(points: Tensor, initial_labels: Tensor, k: int, iteration_count: int, prior_count: float) -> Mixture:
    """Run expectation maximization from each row of `initial_labels`, and return the run with the highest likelihood.

    The covariance is shrunk toward a multiple of the identity, as by `prior_count` further points.
    """
    point_count, dimension = points.shape
    second_moments = points.T @ points
    identity = torch.eye(dimension, dtype=points.dtype, device=points.device)
    memberships = (initial_labels[:, None] == torch.arange(k, device=points.device)[:, None]).to(points.dtype)
    for _ in range(iteration_count):
        sizes = memberships.sum(2, keepdim=True) + 1e-6
        sums = memberships @ points
        means = sums / sizes
        scatter = second_moments - means.mT @ sums
        traces = scatter.diagonal(dim1=1, dim2=2).sum(1) + 1e-4 * second_moments.trace()
        scatter += (prior_count / dimension / point_count) * traces[:, None, None] * identity
        precision = torch.linalg.inv_ex(scatter / (point_count + prior_count)).inverse
        weighted = means @ precision
        logits = (weighted @ points.T).add_((sizes / point_count).log() - (weighted * means).sum(2, keepdim=True) / 2)
        memberships = logits.softmax(1)
    quadratic_terms = (precision * second_moments).sum((1, 2)) / point_count
    log_likelihoods = logits.logsumexp(1).mean(1) + (torch.linalg.slogdet(precision).logabsdet - quadratic_terms) / 2
    best = log_likelihoods.nan_to_num(-torch.inf).argmax()[None]
    return Mixture(*(x.index_select(0, best)[0] for x in (memberships, means, precision, log_likelihoods)))
