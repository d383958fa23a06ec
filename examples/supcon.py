"""Supervised contrastive learning: all samples of a class are positives of each other."""

import torch
from sklearn.datasets import load_digits
from sklearn.neighbors import NearestCentroid
from torch import nn
from torch.nn import functional as F

from divide_fast import SupConLoss

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float() / 16
TRAIN_COUNT = 1400

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
criterion = SupConLoss(temperature=0.1)
optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)


def print_accuracy(stage):
    embedding = F.normalize(encoder(images)).detach().numpy()
    classifier = NearestCentroid().fit(embedding[:TRAIN_COUNT], digits[:TRAIN_COUNT])
    accuracy = classifier.score(embedding[TRAIN_COUNT:], digits[TRAIN_COUNT:])
    print(f"{stage}: {accuracy:.0%} of new images lie nearest to the mean of their own digit")


print_accuracy("untrained")
for _ in range(300):
    rows = torch.randperm(TRAIN_COUNT)[:256]
    optimizer.zero_grad()
    criterion(encoder(F.dropout(images[rows], 0.2)), digits[rows]).backward()
    optimizer.step()
print_accuracy("trained")
