"""A user's codebase, with Datasets, batches, models, optimizers and tasks of many forms."""

import os
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset, IterableDataset

import swag_dist

FORMS = {
    "pair": lambda x, y: (x, y),
    "two inputs": lambda x, y: (x[:2], x[2:], y),
    "dict": lambda x, y: {"left": x[:2], "right": x[2:], "label": y, "id": f"row {y}"},
    "two keys": lambda x, y: {"x": x, "y": x[1], "label": y},
    "one key": lambda x, y: {"features": x.numpy(), "target": y},
    "nested": lambda x, y: ({"halves": [x[:2], x[2:]]}, y),
    "two targets": lambda x, y: (x, y, x.sum()),
    "number": lambda x, y: (x, 3 * x[0] + 0.5 * x[1].sin() + 10 + 0.3 * (1e4 * x[3]).sin()),
    "labels": lambda x, y: (x, (x[:3] > 0).float()),
    "unlabelled": lambda x, y: x,
    "ragged": lambda x, y: (x.repeat(1 + y), y),
}


class Points(Dataset):
    classes = ("low", "high")

    def __init__(self, size, seed, form="pair", transform=None):
        self.x = torch.randn(size, 4, generator=torch.Generator().manual_seed(seed))
        self.form, self.transform = form, transform

    def __len__(self):
        return len(self.x)

    def __getitem__(self, row):
        x = self.x[row]
        return FORMS[self.form](self.transform(x) if self.transform else x, int(x[0] > 0))


def jitter(x):
    return x + 0.1 * (random.random() + np.random.rand() + torch.rand(4) - 1.5)


def load(form="pair", augment=False, splits=("train", "validation", "test"), size=160):
    made = {name: Points(size, seed, form) for seed, name in enumerate(splits)}
    made["train"].transform = jitter if augment else None
    return made


class Stream(IterableDataset):
    def __iter__(self):
        return iter(Points(9, 0))


class Endless(Dataset):
    def __getitem__(self, row):
        return torch.zeros(4), 0


class Broken(Points):
    def __getitem__(self, row):
        return super().__getitem__(row) if row != 3 else {}["the user's own mistake"]


def faulty(kind):
    generator, points = np.random.default_rng(), Points(160, 0)
    return {
        "iterable": lambda: {"train": Stream()},
        "no length": lambda: {"train": Endless()},
        "loader": lambda: {"train": DataLoader(points)},
        "tuple": lambda: (points, Points(9, 1)),
        "val": lambda: {"train": points, "val": Points(9, 1)},
        "same": lambda: {"train": points, "test": points},
        "broken": lambda: {"train": Broken(160, 0), "validation": Points(99, 1)},
        "lambda": lambda: {
            "train": Points(160, 0, transform=lambda x: x),
            "validation": Points(99, 1),
        },
        "own generator": lambda: {
            "train": Points(160, 0, transform=lambda x: x + generator.random()),
            "validation": Points(99, 1),
        },
        "by process": lambda: {"train": Points(160, os.getpid())},
    }[kind]()


def from_file():
    return Points(int(Path("size.txt").read_text()), 0)


def net(outputs=2):
    return nn.Sequential(
        nn.Linear(4, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Dropout(0.1), nn.Linear(16, outputs)
    )


def linear(outputs=2):
    return nn.Linear(4, outputs)


class Halves(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = net()

    def forward(self, left, right):
        return self.net(torch.cat([left, right], 1))


class Nested(Halves):
    def forward(self, inputs):
        return super().forward(*inputs["halves"])


class WithSum(swag_dist.Classification):
    def loss(self, output, batch):
        assert self.training
        return {
            "class": super().loss(output, batch),
            "sum": 0.01 * functional.mse_loss(output[:, 0], batch["y2"]),
        }


class Noisy(swag_dist.Classification):
    def __init__(self, spec, noise):
        super().__init__(spec)
        self.noise = noise

    def forward(self, model, batch):
        if self.training:
            batch["x"] = batch["x"] + self.noise * (
                random.random() + np.random.rand()
            ) * torch.randn_like(batch["x"])
        return super().forward(model, batch)

    def metrics_from_scores(self, scores):
        return super().metrics_from_scores(scores) | {"noisiness": self.noise}


def layered(model, lr):
    return torch.optim.SGD(
        [{"params": model[0].parameters(), "lr": lr / 10}, {"params": model[1:].parameters()}],
        lr,
        0.9,
    )


def one_cycle(optimizer, steps):
    return torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [g["lr"] for g in optimizer.param_groups], steps
    )


def plateau(optimizer, steps):
    return torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)


class Unusual(torch.optim.Optimizer):
    """It keeps numbers, lists and tensors of other shapes and types, also in its groups."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "calls": 0, "squash": torch.tanh})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            group["calls"] += 1
            for p in group["params"]:
                state = self.state[p]
                state["norms"] = [*state.get("norms", [])[-2:], float(p.grad.norm())]
                state["total"] = state.get("total", 0) + p.grad.double().square().sum()
                size = (
                    group["lr"]
                    * (1 + 1 / group["calls"])
                    / (sum(state["norms"]) + state["total"].sqrt() + 1)
                )
                p.sub_(group["squash"](p.grad) * size.float())


def invert(sample, training):
    from PIL import ImageOps

    if training and random.random() < 0.5:
        sample["x"] = ImageOps.mirror(sample["x"])
    return sample | {"x": ImageOps.invert(sample["x"])}


def to_float(sample, training):
    return sample | {"x": np.asarray(sample["x"]) / 255}


def shuffled(examples):
    return torch.utils.data.default_collate(random.sample(examples, len(examples)))


def mixed(examples, training):
    x, y = torch.utils.data.default_collate(examples)
    share, y = (np.random.beta(0.2, 0.2), functional.one_hot(y, 2).float()) if training else (0, y)
    return (x.lerp(x.flip(0), share), y.lerp(y.flip(0), share)) if training else (x, y)


def on_frozen_base():
    base = nn.Sequential(nn.Linear(4, 300), nn.Linear(300, 300)).requires_grad_(False)
    for parameter in base.parameters():  # as if pretrained, so the same in every chain
        nn.init.normal_(parameter, std=0.1, generator=torch.Generator().manual_seed(0))
    return nn.Sequential(base, nn.Linear(300, 2))


class Masked(nn.Linear):
    def __init__(self):
        super().__init__(4, 2)

    def forward(self, x, mask=None):
        return super().forward(x)


class Tupled(nn.Linear):
    def __init__(self, with_features=False, num_outputs=2):
        super().__init__(4, num_outputs)
        self.with_features = with_features

    def forward(self, x):
        return super().forward(x), x if self.with_features else None


def told(num_outputs):
    return nn.Linear(4, num_outputs)


class Weighted(swag_dist.Classification):
    def loss(self, output, batch):
        return functional.cross_entropy(output, batch["y"], torch.tensor([1.0, 2.0]))


def with_targets(kind):
    """Datasets whose targets are mostly of one kind, or differ between the splits."""
    x = torch.randn(800, 4, generator=torch.Generator().manual_seed(0))
    labels, rare = (x[:, 0] > 0).long(), torch.arange(800) % 199 == 7
    other = Points(99, 1)
    other.classes = ("high",)
    targets = {
        "counts": labels + 2 * rare,
        "labels": functional.one_hot(labels).float().masked_fill(rare[:, None], 1),
        "unknown": labels.masked_fill(torch.arange(800) >= 600, -1),
    }
    if kind == "other classes":
        return {"train": Points(160, 0), "test": other}
    parts = zip(x.split([400, 200, 200]), targets[kind].split([400, 200, 200]), strict=True)
    return dict(
        zip(
            ("train", "validation", "test"),
            (torch.utils.data.TensorDataset(*part) for part in parts),
            strict=True,
        )
    )


def crops():
    def masks(count, size):
        x = torch.randn(count, 1, size, size)
        return torch.utils.data.TensorDataset(x, (x[:, 0] > 0).long())

    return {"train": masks(160, 6), "validation": masks(40, 10), "ood": masks(20, 10)}


def pixelwise():
    return nn.Sequential(nn.Conv2d(1, 4, 1), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1))


def sentences():
    """Tokens count upwards, and each target is the next token."""
    made = [torch.arange(start % 5, start % 5 + 4 + start % 3) for start in range(360)]
    return {
        name: [(ids[:-1], ids[1:]) for ids in made[start::2]]
        for start, name in enumerate(("train", "validation"))
    }


def padded(examples):
    inputs, targets = zip(*examples, strict=True)
    return nn.utils.rnn.pad_sequence(inputs, True), nn.utils.rnn.pad_sequence(targets, True, -100)


def bigram():
    return nn.Embedding(12, 12)
