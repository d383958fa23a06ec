"""SimCLR without and with the random walk.

SimCLR pushes every other sample away, those of the same class too. The walk exempts the near ones.
"""

import torch
from sklearn.cluster import KMeans
from sklearn.datasets import load_digits
from sklearn.metrics import normalized_mutual_info_score
from torch import nn
from torch.nn import functional as F

from divide_fast import NTXentLoss

pixels, digits = load_digits(return_X_y=True)
images = torch.tensor(pixels / 16, dtype=torch.float32)


def augment(batch):
    return F.dropout(batch, 0.2) + 0.2 * torch.randn_like(batch)


for steps in (0, 5):
    torch.manual_seed(0)
    encoder = nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 32))
    criterion = NTXentLoss(temperature=0.5, steps=steps)
    optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)
    for _ in range(300):
        batch = images[torch.randperm(len(images))[:256]]
        optimizer.zero_grad()
        criterion(encoder(augment(batch)), encoder(augment(batch))).backward()
        optimizer.step()

    embedding = F.normalize(encoder.eval()(images)).detach()
    clusters = KMeans(10, n_init=10, random_state=0).fit_predict(embedding.numpy())
    print(f"steps={steps}: NMI of k-means {normalized_mutual_info_score(digits, clusters):.2f}")
