"""MoCo: a momentum encoder computes the keys, and a memory bank of earlier keys supplies the negatives."""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from divide_fast import NTXentLoss

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
images = pixels.float() / 16
train_images, test_images = images[:1400], images[1400:]

torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 32))
momentum_encoder = AveragedModel(encoder, multi_avg_fn=get_ema_multi_avg_fn(0.99)).requires_grad_(False)
criterion = NTXentLoss(temperature=0.2, memory_bank_size=(1024, 32))
optimizer = torch.optim.Adam(encoder.parameters(), 3e-3)


def augment(batch):
    return F.dropout(batch, 0.2) + 0.2 * torch.randn_like(batch)


@torch.no_grad()
def print_accuracy(stage):
    cosines = F.normalize(encoder(augment(test_images))) @ F.normalize(encoder(train_images)).T
    accuracy = (digits[cosines.argmax(1)] == digits[1400:]).float().mean()
    print(f"{stage}: {accuracy:.0%} of new noisy images have a nearest neighbor of their own digit")


print_accuracy("untrained")
for _ in range(400):
    batch = train_images[torch.randperm(len(train_images))[:128]]
    optimizer.zero_grad()
    criterion(encoder(augment(batch)), momentum_encoder(augment(batch))).backward()  # this also updates the bank
    optimizer.step()
    momentum_encoder.update_parameters(encoder)
print_accuracy("trained")
