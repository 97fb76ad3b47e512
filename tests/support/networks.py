"""Models with the awkward habits of users' own, for 6 × 6 images of three classes."""

import torch
from torch import nn


class Awkward(nn.Module):
    """It has a layer that is never used, and a random tensor that no state dict holds."""

    def __init__(self):
        super().__init__()
        self.projection = torch.randn(36, 8) / 6
        self.head, self.spare = nn.Linear(8, 3), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(x.flatten(1) @ self.projection)


def transformer():
    layer = nn.TransformerEncoderLayer(6, 2, 8, dropout=0.5, batch_first=True)
    return nn.Sequential(nn.Flatten(1, 2), layer, nn.Flatten(), nn.Linear(36, 3))
