"""Models with the awkward habits of users' own, for 6 × 6 images of three classes."""

import copy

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


class Twice(nn.Module):
    """It uses one layer twice, and ties a second layer's weight to it."""

    def __init__(self):
        super().__init__()
        shared, tied = nn.Linear(36, 36), nn.Linear(36, 36)
        tied.weight = shared.weight
        self.layers = nn.Sequential(shared, nn.Tanh(), shared, nn.Tanh(), tied, nn.Linear(36, 3))

    def forward(self, x):
        return self.layers(x.flatten(1))


class Branching(nn.Linear):
    """Its path depends on its output, so vmap can't map it. It also changes its input."""

    def __init__(self):
        super().__init__(36, 3)

    def forward(self, x):
        logits = super().forward(x.mul_(0.5).flatten(1))
        return logits if logits.isfinite().all() else logits.nan_to_num()


class Caching(nn.Linear):
    """It predicts with a copy of its weight, which it makes when it is switched to eval mode."""

    def __init__(self):
        super().__init__(36, 3)

    def train(self, mode=True):
        self.folded = self.weight.detach().clone()
        return super().train(mode)

    def forward(self, x):
        return x.flatten(1) @ (self.weight if self.training else self.folded).T + self.bias


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows, self.head = nn.LSTM(6, 5, batch_first=True), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.rows(x[:, 0])[0][:, -1])


def convolutional():
    layers = [nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(16, 3))


class Blocks(nn.Module):
    """Blocks in a list, with tied and frozen weights, and a layer of fewer rows than there are ranks.

    Like many models it copies one block, and initialises the copies again, partly from their values.
    """

    def __init__(self, width=13, norm=False):
        super().__init__()
        self.entry, self.gate, self.head = (
            nn.Linear(36, width),
            nn.Linear(width, 1),
            nn.Linear(width, 3),
        )
        middle = nn.BatchNorm1d(width) if norm else nn.LayerNorm(width)
        block = nn.Sequential(nn.Linear(width, width), middle, nn.Tanh(), nn.Linear(width, width))
        self.blocks = nn.ModuleList(copy.deepcopy(block) for _ in range(2))
        self.first, self.again = nn.Linear(width, width), nn.Linear(width, width)
        self.again.weight = self.first.weight
        for layer in self.blocks:
            nn.init.trunc_normal_(layer[0].weight, std=0.2, a=-0.3, b=0.3)
            layer[3].weight.data.div_(layer[0].weight.norm())
        self.register_buffer("start", self.entry.weight.detach().clone(), persistent=False)
        self.entry.requires_grad_(False)

    def forward(self, x):
        x = self.first(self.entry(x.flatten(1)) + x.flatten(1) @ self.start.T)
        for block in self.blocks:
            x = x + block(x)
        return self.head(self.again(x) * self.gate(x).sigmoid())
