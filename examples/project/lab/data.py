"""scikit-learn's 8 × 8 digits (Alpaydin and Kaynak, 1998), with random shifts in training."""

import torch
from sklearn.datasets import load_digits
from torch.utils.data import Dataset


class Digits(Dataset):
    def __init__(self, rows: torch.Tensor, shift: float = 0.0) -> None:
        images, labels = load_digits(return_X_y=True)
        self.images = torch.tensor(images / 16, dtype=torch.float32).view(-1, 1, 8, 8)[rows]
        self.labels, self.shift = torch.tensor(labels)[rows], shift

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        image = self.images[index]
        if self.shift and torch.rand(()) < self.shift:
            image = image.roll(torch.randint(-1, 2, (2,)).tolist(), (1, 2))
        return image, self.labels[index]


def load(shift: float = 0.3) -> dict[str, Dataset]:
    """`shift` is the share of the training images that are moved by a pixel."""
    rows = torch.randperm(1797, generator=torch.Generator().manual_seed(0))
    train, validation, test = rows.split([1000, 400, 397])
    return {"train": Digits(train, shift), "validation": Digits(validation), "test": Digits(test)}
