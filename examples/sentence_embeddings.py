"""Fine-tune a sentence-transformers model, in place of its MultipleNegativesRankingLoss.

It needs `pip install sentence-transformers`, and downloads a 90 MB model on its first run.
"""

import torch
from sentence_transformers import SentenceTransformer
from torch import nn

from divide_fast import RandomWalkLoss

# A question, the team that answers it, and a hard negative.
TRIPLETS = [
    ("I was charged twice this month", "billing team", "sales team"),
    ("Where can I download my receipt?", "billing team", "web team"),
    ("The app closes when I open the camera", "mobile team", "web team"),
    ("Notifications stopped after the update", "mobile team", "security team"),
    ("Someone else has logged in as me", "security team", "billing team"),
    ("I got a strange email in your name", "security team", "sales team"),
    ("The page stays blank in Firefox", "web team", "mobile team"),
    ("Is there a discount for 500 seats?", "sales team", "billing team"),
]


class RankingLoss(nn.Module):
    """A loss in the form that SentenceTransformerTrainer takes: columns of anchors, positives and hard negatives."""

    def __init__(self, model, steps=0):
        super().__init__()
        self.model = model
        # With steps=0 and no labels, this is MultipleNegativesRankingLoss at its default scale of 20.
        self.criterion = RandomWalkLoss(temperature=1 / 20, steps=steps, sigma="auto")

    def forward(self, sentence_features, labels=None):
        anchors, positives, *negatives = (self.model(column)["sentence_embedding"] for column in sentence_features)
        return self.criterion(anchors, positives, negatives=torch.cat(negatives) if negatives else None, labels=labels)


torch.manual_seed(0)
model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu").train()
columns = list(zip(*TRIPLETS, strict=True))
features = [model.preprocess(list(column)) for column in columns]
labels = torch.tensor([columns[1].index(team) for team in columns[1]])  # equal answers are positives of each other

criterion = RankingLoss(model, steps=5)
optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
for update in range(5):
    optimizer.zero_grad()
    loss = criterion([dict(column) for column in features], labels)
    loss.backward()
    optimizer.step()
    print(f"update {update}: loss {loss.item():.3f}")
