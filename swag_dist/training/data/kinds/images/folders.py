"""Finds the images in folders: one for each class, perhaps under `train/`, `val/` and `test/`."""

import os
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from swag_dist.errors import UsageError, listing
from swag_dist.keys import derive_seed
from swag_dist.training.data.kinds.images.files import IMAGE_SUFFIXES
from swag_dist.training.data.labels import normalize_label

T = TypeVar("T")
SPLIT_FOLDERS = (
    dict.fromkeys(("train", "training"), "train")
    | dict.fromkeys(("val", "valid", "validation"), "validation")
    | dict.fromkeys(("test", "testing"), "test")
)
_SYSTEM_FILES = ("thumbs.db", "desktop.ini", "__macosx", "@eadir")
_NOTES = (".txt", ".md", ".json", ".xml", ".csv")  # annotations and notes, which aren't examples


def _visible(folder: Path) -> list[Path]:
    names = (n for n in os.listdir(folder) if n[0] != "." and n.lower() not in _SYSTEM_FILES)
    return [folder / name for name in sorted(names, key=lambda name: (name.casefold(), name))]


def image_files(folder: Path, above: tuple[Path, ...] = ()) -> Iterator[str]:
    """Every file below the folder but hidden files and notes. One that is no image fails later."""
    if folder.resolve() in above:
        raise UsageError(f"{folder} is a link that leads in a circle.")
    for path in _visible(folder):
        if path.is_dir():
            yield from image_files(path, (*above, folder.resolve()))
        elif path.suffix.lower() not in _NOTES:
            yield str(path)


def class_folders(folder: Path) -> dict[str, list[str]]:
    """The image files of each class."""
    if not folder.is_dir():
        raise UsageError(f"{folder} should be a folder, with a folder of images for each class.")
    entries = _visible(folder)
    if loose := [p for p in entries if p.suffix.lower()[1:] in IMAGE_SUFFIXES and p.is_file()]:
        raise UsageError(
            f"These images have no class, as they aren't in a class's folder: {listing(loose)}."
        )
    classes = {
        unicodedata.normalize("NFC", path.name): list(image_files(path))
        for path in entries
        if path.is_dir()
    }
    if empty := [name for name, files in classes.items() if not files]:
        raise UsageError(f"In {folder}, these class folders hold no images: {listing(empty)}.")
    return classes


def shuffled(items: Sequence[T], seed: int) -> list[T]:
    """Return the items in a seeded random order, so that a streamed window of shards holds every class."""
    order = np.random.default_rng(derive_seed(seed, "files")).permutation(len(items))
    return [items[index] for index in order]


def labelled_files(
    folder: Path, test: Path | None, more: Sequence[Mapping[str, list[str]]] = ()
) -> tuple[list[str], dict[str, list[tuple[str, int]]]]:
    """The classes, and each split's files with their labels. `more` has further training files by class."""
    inner = [path for path in _visible(folder) if path.is_dir()]
    folders = {"train": folder}
    # `train` may be a class, but not if it holds class folders itself.
    if any(
        SPLIT_FOLDERS.get(p.name.lower()) == "train" and any(map(Path.is_dir, _visible(p)))
        for p in inner
    ):
        folders = {SPLIT_FOLDERS.get(path.name.lower(), ""): path for path in inner}
        if "" in folders or len(folders) < len(inner):
            raise UsageError(
                f"{folder} has {listing(path.name for path in inner)}, which aren't just train, val "
                "and test. Name the training folder itself, and the test folder with --test."
            )
    splits = {
        name: class_folders(path)
        for name, path in (folders | ({"test": test} if test else {})).items()
    }
    for name, paths in (entry for classes in more for entry in classes.items()):
        spelled = next(
            (known for known in splits["train"] if normalize_label(known) == normalize_label(name)),
            name,
        )
        splits["train"].setdefault(spelled, []).extend(paths)
    names = list(splits["train"])
    labels = {name.casefold(): label for label, name in enumerate(names)}
    if len(labels) < max(2, len(names)):
        raise UsageError(
            f"{folders['train']} needs a folder of images for each of at least two classes, whose "
            f"names differ by more than case. It has {listing(names) or 'none'}."
        )
    files: dict[str, list[tuple[str, int]]] = {}
    for split, classes in splits.items():
        if unknown := [name for name in classes if name.casefold() not in labels]:
            raise UsageError(
                f"The {split} images have classes that training lacks: {listing(unknown)}."
            )
        files[split] = [
            (path, labels[n.casefold()]) for n, paths in classes.items() for path in paths
        ]
    return names, files
