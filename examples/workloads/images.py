"""Classifies images of digits, with RandAugment, mixup and a learning rate for each layer."""

from collections.abc import Iterable, Iterator

import numpy as np
import timm
import torch
from PIL import Image
from sklearn.datasets import load_digits
from timm.data import Mixup, rand_augment_transform
from timm.loss import SoftTargetCrossEntropy
from timm.optim import param_groups_layer_decay
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms


class Digits(Dataset):
    def __init__(self, rows: slice, transform: transforms.Compose) -> None:
        digits = load_digits()
        self.images, self.labels = (15 * digits.images[rows]).astype(np.uint8), digits.target[rows]
        self.transform = transform

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = Image.fromarray(self.images[index]).convert("RGB").resize((32, 32))
        return self.transform(image), int(self.labels[index])


def datasets() -> dict[str, Dataset]:
    plain = [transforms.ToTensor(), transforms.Normalize(0.3, 0.4)]
    augment = rand_augment_transform(
        "rand-m5-mstd0.5", {"img_mean": (0, 0, 0), "translate_pct": 0.2}
    )
    return {
        "train": Digits(slice(1400), transforms.Compose([augment, *plain])),
        "test": Digits(slice(1400, None), transforms.Compose(plain)),
    }


def build_model() -> torch.nn.Module:
    return timm.create_model("test_resnet", num_classes=10, drop_path_rate=0.1)


def build_optimizer(model: torch.nn.Module, lr: float) -> torch.optim.Optimizer:
    groups = param_groups_layer_decay(
        getattr(model, "module", model), weight_decay=0.05, layer_decay=0.9
    )
    return torch.optim.AdamW([group | {"lr": lr * group["lr_scale"]} for group in groups], lr)


def build_scheduler(
    optimizer: torch.optim.Optimizer, steps: int
) -> torch.optim.lr_scheduler.LRScheduler:
    return torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)


def train(model: torch.nn.Module, batches: Iterable, steps: int) -> Iterator[torch.Tensor]:
    """Yield each step's loss."""
    optimizer = build_optimizer(model, 0.01)
    scheduler, mixup = build_scheduler(optimizer, steps), Mixup(0.2, num_classes=10)
    for images, labels in batches:
        images, mixed_labels = mixup(images, labels)
        loss = SoftTargetCrossEntropy()(model(images), mixed_labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
        yield loss.detach()


if __name__ == "__main__":
    loader = DataLoader(datasets()["train"], 32, shuffle=True, drop_last=True, num_workers=2)
    *_, last = train(
        build_model(), (batch for _ in range(10) for batch in loader), 10 * len(loader)
    )
    print(f"The last loss is {last:.3f}.")
