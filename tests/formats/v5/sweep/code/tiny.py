import torch
from torch import nn

import swag_dist


def load():
    x = (torch.arange(96 * 3) * 0.7).sin().view(96, 3)
    examples = [{"x": row, "label": int(row[0] > 0)} for row in x]
    return {"train": examples[:32], "validation": examples[32:]}


def collate(examples):
    return torch.stack([e["x"] for e in examples]), torch.tensor([e["label"] for e in examples])


def build():
    return nn.Sequential(nn.Linear(3, 4).requires_grad_(False), nn.Tanh(), nn.Linear(4, 2))


def schedule(optimizer, steps):
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


class Penalised(swag_dist.Classification):
    def __init__(self, spec, weight):
        super().__init__(spec)
        self.weight = weight

    def loss(self, output, batch):
        return {"fit": super().loss(output, batch), "size": self.weight * output.square().mean()}
