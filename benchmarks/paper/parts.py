"""CIFAR in files of under 50 MB, which can be copied one at a time to a machine without a network."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

_IMAGES_IN_A_PART = 16_000


def write_parts(images: Path, out: Path) -> None:
    """Turn the class folders in `train/` and `test/` into files such as `train-1-of-4.npz`."""
    if not all((images / split).is_dir() for split in ("train", "test")):
        raise SystemExit(
            f"{images} should hold train/ and test/, each with a folder for each class."
        )
    out.mkdir(parents=True, exist_ok=True)
    classes = sorted(folder.name for folder in (images / "train").iterdir() if folder.is_dir())
    for split in ("train", "test"):
        files = sorted((images / split).glob("*/*.png"))
        starts = range(0, len(files), _IMAGES_IN_A_PART)
        for number, start in enumerate(starts, 1):
            part = files[start : start + _IMAGES_IN_A_PART]
            x = np.stack([np.asarray(Image.open(file).convert("RGB")) for file in part])
            y = np.array([classes.index(file.parent.name) for file in part])
            np.savez(out / f"{split}-{number}-of-{len(starts)}.npz", x=x, y=y)


def read_parts(folder: Path, split: str) -> tuple[Tensor, Tensor]:
    """Return a split's images (n, height, width, 3) as bytes, and its labels (n,)."""
    if not (found := list(folder.glob(f"{split}-*-of-*.npz"))):
        raise SystemExit(f"{folder} has no parts of the {split} set. Make them with --images.")
    count = int(found[0].stem.rpartition("-")[2])
    files = [folder / f"{split}-{number}-of-{count}.npz" for number in range(1, count + 1)]
    if missing := [file.name for file in files if not file.exists()]:
        raise SystemExit(f"{folder} lacks {', '.join(missing)}.")
    x, y = (np.concatenate([np.load(file)[name] for file in files]) for name in "xy")
    return torch.from_numpy(x), torch.from_numpy(y)
