"""The data sets that have a name."""

import gzip
import hashlib
import urllib.request
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.errors import UsageError
from swag_dist.training.data.array_files import StoredArray
from swag_dist.training.data.kinds.arrays import array_source
from swag_dist.training.data.kinds.images.kind import ImageArrays
from swag_dist.training.data.options import SourceOptions
from swag_dist.training.data.spec import Source

# Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf (Zalando Research, MIT licence).
FASHION_PACKAGE = Path("/usr/share/datasets/fashion-mnist")  # Debian's dataset-fashion-mnist
FASHION_URL = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion"
# Of the uncompressed content, since Debian compresses the files anew.
FASHION_SHA256 = {
    "train-images-idx3-ubyte": "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    "train-labels-idx1-ubyte": "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9",
    "t10k-images-idx3-ubyte": "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    "t10k-labels-idx1-ubyte": "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34",
}
_FASHION_CLASSES = "T-shirt/top,Trouser,Pullover,Dress,Coat,Sandal,Shirt,Sneaker,Bag,Ankle boot"
_CIFAR = {  # the folder, the files of each split, the label bytes of a record, the class names
    "cifar10": (
        "cifar-10-batches-bin",
        {"train": [f"data_batch_{i}.bin" for i in range(1, 6)], "test": ["test_batch.bin"]},
        1,
        "batches.meta.txt",
    ),
    "cifar100": (
        "cifar-100-binary",
        {"train": ["train.bin"], "test": ["test.bin"]},
        2,
        "fine_label_names.txt",
    ),
}


def built_in(name: str, folder: str | None) -> Source:
    """Open a built-in data set as a source to pack."""
    path = Path(folder) if folder else None
    if name == "digits":
        return _digits()
    return _fashion_mnist(path) if name == "fashion-mnist" else _cifar(name, path)


def _source(splits: dict[str, tuple[NDArray[Any], NDArray[Any]]], classes: list[str]) -> Source:
    named = {
        split: {"x": StoredArray.of("x", x), "y": StoredArray.of("y", y)}
        for split, (x, y) in splits.items()
    }
    source = array_source(ImageArrays, named, SourceOptions())
    names = [classes[int(label)] for label in source.spec.classes or ()]
    return replace(source, spec=source.spec.model_copy(update={"classes": names}))


def _digits() -> Source:
    """UCI's handwritten digits (Alpaydin and Kaynak), as scikit-learn ships them."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    return _source({"train": (digits.images.astype(np.uint8), digits.target)}, list("0123456789"))


def _fashion_file(name: str, folder: Path | None) -> bytes:
    if folder is None and FASHION_PACKAGE.is_dir():
        folder = FASHION_PACKAGE
    origin = f"{FASHION_URL}/{name}.gz"
    try:
        if folder is None:
            with urllib.request.urlopen(origin, timeout=60) as response:
                content = gzip.decompress(response.read())
        else:
            file = folder / name if (folder / name).is_file() else folder / f"{name}.gz"
            origin, content = str(file), file.read_bytes()
            content = gzip.decompress(content) if file.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(
            f"Fashion-MNIST can't be read from {origin} ({error}). Install Debian's "
            "dataset-fashion-mnist, or set data.folder to a folder with its four files."
        ) from None
    if hashlib.sha256(content).hexdigest() != FASHION_SHA256[name]:
        raise UsageError(f"{origin} isn't the published Fashion-MNIST file: its checksum differs.")
    return content


def _fashion_mnist(folder: Path | None) -> Source:
    def read(name: str, header: int) -> NDArray[np.uint8]:
        return np.frombuffer(_fashion_file(name, folder), np.uint8, offset=header)

    splits = {
        split: (
            read(f"{prefix}-images-idx3-ubyte", 16).reshape(-1, 28, 28),
            read(f"{prefix}-labels-idx1-ubyte", 8),
        )
        for split, prefix in (("train", "train"), ("test", "t10k"))
    }
    return _source(splits, _FASHION_CLASSES.split(","))


def _cifar(name: str, folder: Path | None) -> Source:
    """CIFAR (Krizhevsky 2009) in its binary version. The Python version is a pickle."""
    inner, files, label_bytes, names = _CIFAR[name]
    advice = f"Set data.folder to the unpacked binary version of {name}, the folder {inner}."
    if folder is None:
        raise UsageError(f"{name} isn't downloaded automatically. {advice}")
    root = folder / inner if (folder / inner).is_dir() else folder
    for file in (names, *files["train"], *files["test"]):
        if not (root / file).is_file():
            raise UsageError(f"{root / file} is missing. {advice}")
    classes = (root / names).read_text().split()

    def records(file: Path) -> NDArray[np.uint8]:
        content, size = np.fromfile(file, np.uint8), label_bytes + 3072
        if (
            not len(content)
            or len(content) % size
            or content[label_bytes - 1 :: size].max() >= len(classes)
        ):
            raise UsageError(f"{file} is cut, or isn't in the binary format of {name}.")
        return content.reshape(-1, size)

    splits = {}
    for split, parts in files.items():
        rows = np.concatenate([records(root / part) for part in parts])
        splits[split] = (rows[:, label_bytes:].reshape(-1, 3, 32, 32), rows[:, label_bytes - 1])
    return _source(splits, classes)
