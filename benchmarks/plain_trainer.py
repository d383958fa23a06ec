"""DIVIDE's paper recipe as one would first write it: eager PyTorch, float32, and the paper's formula.

It is the baseline for the trainers' speed, and shares no code with the package.
"""

from copy import deepcopy

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import KMeans
from torch import Tensor, nn


def make_block(inputs: int, feature_count: int, dropout: bool = False) -> list[nn.Module]:
    return [
        nn.Linear(inputs, feature_count, bias=False),
        nn.BatchNorm1d(feature_count),
        nn.ReLU(),
        *[nn.Dropout(0.2)] * dropout,
    ]


def make_encoder(feature_count: int) -> nn.Module:
    hidden = [*make_block(feature_count, 1024, True), *make_block(1024, 1024, True), *make_block(1024, 1024)]
    return nn.Sequential(*hidden, nn.Linear(1024, 128, bias=False), nn.BatchNorm1d(128, affine=False))


def compute_target_matrix(keys: Tensor, steps: int) -> Tensor:
    identity = torch.eye(len(keys))
    if not steps:
        return identity
    heat = torch.exp(-(2 - 2 * keys @ keys.T).clamp_min(0) / 0.1)
    return (identity + torch.linalg.matrix_power(heat / heat.sum(1, keepdim=True), steps)) / 2


def compute_cross_entropy(queries: Tensor, keys: Tensor, target: Tensor) -> Tensor:
    return -(target * F.log_softmax(F.normalize(queries) @ keys.T / 0.5, dim=1)).mean()


def fit_predict(views: list[np.ndarray], n_clusters: int, epochs: int = 200, seed: int = 0) -> np.ndarray:
    torch.manual_seed(seed)
    xs = [torch.tensor((view - view.mean(0)) / view.std(0), dtype=torch.float32) for view in views]
    online = nn.ModuleList(make_encoder(x.shape[1]) for x in xs)
    target = deepcopy(online).requires_grad_(False)
    decoders = nn.ModuleList(nn.Sequential(nn.Linear(128, 512), nn.ReLU(), nn.Linear(512, 128)) for _ in xs)
    optimizer = torch.optim.Adam([*online.parameters(), *decoders.parameters()], betas=(0.9, 0.99))

    per_epoch = len(xs[0]) // 1024
    for epoch in range(epochs):
        for batch_index, rows in enumerate(torch.randperm(len(xs[0])).split(1024)[:per_epoch]):
            optimizer.param_groups[0]["lr"] = 2e-3 * min(1, 10 * (epoch + batch_index / per_epoch) / epochs)
            queries = [online[v](xs[v][rows]) for v in (0, 1)]
            loss = 0
            for u, v in ((0, 1), (1, 0)):
                keys = F.normalize(target[u](xs[u][rows]))
                targets = compute_target_matrix(keys, 5 if 2 * epoch >= epochs else 0)
                loss += compute_cross_entropy(queries[u], keys, targets) + compute_cross_entropy(
                    decoders[v](queries[v]), keys, targets
                )
            optimizer.zero_grad()
            (loss / 2).backward()
            optimizer.step()
            for target_parameter, online_parameter in zip(target.parameters(), online.parameters(), strict=True):
                target_parameter.lerp_(online_parameter.detach(), 0.02)

    with torch.no_grad():
        parts = [F.normalize(decoders.eval()[v](target.eval()[v](xs[v]))) for v in (0, 1)]
    return KMeans(n_clusters, n_init=10, random_state=seed).fit_predict(torch.cat(parts, 1).numpy())
