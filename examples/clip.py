"""CLIP with two towers and a learned temperature, without and with the random walk.

The two modalities are the upper and the lower half of a handwritten digit.
"""

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

from divide_fast import ClipLoss

pixels, digits = map(torch.tensor, load_digits(return_X_y=True))
halves = (pixels.float() / 16).chunk(2, dim=1)
TRAIN_COUNT, UPDATE_COUNT = 1400, 300

for steps in (0, 5):
    torch.manual_seed(0)
    towers = nn.ModuleList(nn.Sequential(nn.Linear(32, 128), nn.ReLU(), nn.Linear(128, 32)) for _ in halves)
    # A model that has its own scale calls ClipLoss()(image_features, text_features, logit_scale), as in open_clip.
    criterion = ClipLoss(temperature=0.2, learn_temperature=True, steps=steps)
    optimizer = torch.optim.Adam([*towers.parameters(), *criterion.parameters()], 3e-3)
    for _ in range(UPDATE_COUNT):
        rows = torch.randperm(TRAIN_COUNT)[:256]
        optimizer.zero_grad()
        criterion(*(tower(half[rows]) for tower, half in zip(towers, halves, strict=True))).backward()
        optimizer.step()

    upper, lower = (F.normalize(tower(half[TRAIN_COUNT:])) for tower, half in zip(towers, halves, strict=True))
    is_same_digit = digits[TRAIN_COUNT:][(upper @ lower.T).argmax(1)] == digits[TRAIN_COUNT:]
    print(
        f"steps={steps}: {is_same_digit.float().mean():.0%} of new upper halves retrieve their own digit "
        f"(temperature {criterion.temperature:.3f})"
    )
