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


class Unusual(nn.Module):
    """It has a frozen BatchNorm, a spectral norm, a sparse buffer and extra state that it uses."""

    def __init__(self):
        super().__init__()
        self.layer, self.norm = (
            nn.utils.parametrizations.spectral_norm(nn.Linear(36, 8)),
            nn.BatchNorm1d(8),
        )
        self.head, self.steps = nn.Linear(8, 3), 0
        self.register_buffer("mixing", torch.eye(8).to_sparse())

    def train(self, mode=True):
        super().train(mode)
        self.norm.eval()
        return self

    def get_extra_state(self):
        return {"steps": self.steps}

    def set_extra_state(self, state):
        self.steps = state["steps"]

    def forward(self, x):
        self.steps += self.training
        hidden = (self.mixing @ self.norm(self.layer(x.flatten(1))).T).T
        return self.head(hidden) * min(1, self.steps / 10)
