"""Folders of images and their masks, for segmentation."""

import io
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swag_dist.errors import UsageError, listing
from swag_dist.training.config.sections.data import AugmentConfig, DataConfig
from swag_dist.training.data.examples import IGNORED, Examples
from swag_dist.training.data.kinds.images.files import (
    IMAGE_SUFFIXES,
    WHOLE,
    Levels,
    open_image,
    picture_key,
    read_file,
    to_array,
)
from swag_dist.training.data.kinds.images.folders import SPLIT_FOLDERS, image_files, shuffled
from swag_dist.training.data.kinds.images.kind import ImageArrays
from swag_dist.training.data.labels import ignored_label
from swag_dist.training.data.options import ProgressCallback, SourceOptions
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.spec import Source, Stream

if TYPE_CHECKING:
    import torch

    from swag_dist.training.data.batch import Batch, Transform

Pair = tuple[Path, Path]  # an image and its mask

_LONGEST_SIDE, _MAX_CLASSES = 256, 1000
_MASK_FOLDER = re.compile(r"mask|label|annot|(^|[\W_])(seg|gt)($|[\W_])", re.IGNORECASE)
_MASK_ENDING = re.compile(r"[-_.](mask|label|seg|gt|L)$")
_SPLIT_WORD = re.compile(
    rf"(?:^|[\W_])({'|'.join(sorted(SPLIT_FOLDERS, key=len, reverse=True))})(?:$|[\W_]|annot)"
)


def find_pairs(folder: Path) -> dict[str, list[Pair]]:
    """Find each image's mask, by split.

    The folders' names say which split a file is in, and whether it is a mask.
    """
    if not folder.is_dir():
        raise UsageError(f"{folder} should be a folder with images/ and masks/ in it.")
    found: dict[tuple[str, str], dict[bool, Path]] = {}
    for file in map(Path, image_files(folder)):
        if file.suffix.lower()[1:] not in IMAGE_SUFFIXES:
            raise UsageError(f"{file} is neither an image nor a mask.")
        above = file.parent.relative_to(folder).as_posix().lower()
        is_mask, split = bool(_MASK_FOLDER.search(above)), _SPLIT_WORD.search(above)
        stem = _MASK_ENDING.sub("", file.stem) if is_mask else file.stem
        files = found.setdefault((SPLIT_FOLDERS[split[1]] if split else "train", stem), {})
        if files.setdefault(is_mask, file) != file:
            raise UsageError(f"{files[is_mask]} and {file} have one name, so can't be told apart.")
    if alone := [str(*lone.values()) for lone in found.values() if len(lone) < 2] or (
        [] if found else ["none"]
    ):
        raise UsageError(
            f"Each image needs a mask of the same name, as in images/a.jpg and masks/a.png. In {folder} "
            f"these have no partner: {listing(alone, 5)}."
        )
    pairs: dict[str, list[Pair]] = {}
    for (split_name, _), files in found.items():
        pairs.setdefault(split_name, []).append((files[False], files[True]))
    return pairs


def _open_mask(file: Path) -> NDArray[Any]:
    """(height, width). Each pixel's value, or its index in a palette, is its class."""
    content = read_file(str(file))
    open_image(content, str(file))  # which names what is wrong with it
    mask = Image.open(io.BytesIO(content))
    values = np.asarray(mask).astype(np.int32)
    if mask.format == "JPEG" or (
        values.ndim == 3 and mask.mode != "LA" and np.ptp(values[..., :3], 2).any()
    ):
        raise UsageError(
            f"{file} is a JPEG or has colours, but a mask needs each pixel's class as its exact value. "
            "Save masks as grey or palette PNG files."
        )
    return values[..., 0] if values.ndim == 3 else values


def _size(given: str | None, sizes: Counter[tuple[int, ...]]) -> list[int]:
    """Height and width. By default the commonest, scaled down if it is large."""
    if given is None:
        usual = sizes.most_common(1)[0][0]
        return [max(1, round(side * min(1, _LONGEST_SIDE / max(usual)))) for side in usual]
    found = re.fullmatch(r"([1-9]\d{0,3})(?:[x×]([1-9]\d{0,3}))?", given.lower())
    if not found:
        raise UsageError(f"--image-size is a width and a height, such as 240x180, not {given!r}.")
    return [int(found[2] or found[1]), int(found[1])]


class Masks(ImageArrays):
    """Images at one size, each with a class for every pixel."""

    title = "images with masks"
    flags: ClassVar[set[str]] = {"test", "task", "ignore", "image_size"}

    kind: str = "masks"
    ignored: int | None = None  # the value of unlabelled pixels in the files of masks

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return options.task == "segmentation" and path.is_dir()

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        pairs = find_pairs(path)
        if test := options.test_path:
            pairs["test"] = [
                pair for split_pairs in find_pairs(test).values() for pair in split_pairs
            ]
        if "train" not in pairs:
            raise UsageError(f"{path} has {listing(pairs)} images, but none for training.")
        values_in: dict[Pair, set[int]] = {}
        keys: dict[Pair, int] = {}
        sizes, levels = Counter[tuple[int, ...]](), Levels()
        everything = [pair for split_pairs in pairs.values() for pair in split_pairs]
        for done, pair in enumerate(everything, 1):
            mask = _open_mask(pair[1])
            values_in[pair] = set(np.unique(mask).tolist())
            sizes[mask.shape] += 1
            levels.add(content := read_file(name := str(pair[0])), name)
            keys[pair] = picture_key(content, open_image(content, name))
            progress(done, len(everything))
        found = set[int]().union(*values_in.values())
        ignored = ignored_label(found, options.ignore)
        values = found - {ignored}
        blank = {pair for pair, present in values_in.items() if present == {ignored}}
        if not 2 <= len(values) <= _MAX_CLASSES:
            raise UsageError(
                f"The masks need from 2 to {_MAX_CLASSES:,} classes, but have {len(values):,}."
            )
        warnings = (
            [f"{len(blank):,} images have no labelled pixel, and are left out."] if blank else []
        )
        remarks = (
            [f"Pixels of the value {ignored} count as unlabelled."] if ignored in found else []
        )
        shape = _size(options.image_size, sizes)
        spec = cls(
            inputs={"x": Field(dtype="uint8", shape=[3, *shape])},
            target="mask",
            target_shape=shape,
            classes=[str(value) for value in sorted(values)],
            ignored=ignored,
            levels=levels.found(),
        )

        streams, duplicates = {}, {}
        for split, pairs_of_split in pairs.items():
            kept = shuffled([pair for pair in pairs_of_split if pair not in blank], options.seed)
            streams[split] = Stream(len(kept), (spec._read_pair(pair) for pair in kept))
            duplicates[split] = np.array([keys[pair] for pair in kept], np.uint64)
        return Source(spec, streams, duplicates, warnings=warnings, remarks=remarks)

    def _read_pair(self, pair: Pair) -> Examples:
        """One example at the stored size, with classes as their positions in its list."""
        image = open_image(read_file(str(pair[0])), str(pair[0]), self.levels)
        mask = _open_mask(pair[1])
        if image.size != mask.shape[::-1]:
            raise UsageError(
                f"{pair[0]} is {image.width}×{image.height}, but its mask {mask.shape[1]}×{mask.shape[0]}."
            )
        rows, columns = (
            ((np.arange(new) + 0.5) * old / new).astype(int)
            for new, old in zip(self.target_shape, mask.shape, strict=True)
        )
        values, places = np.unique(mask[rows][:, columns], return_inverse=True)
        codes = {name: code for code, name in enumerate(self.classes or [])}
        codes[str(self.ignored)] = IGNORED
        if unknown := [value for value in values.tolist() if str(value) not in codes]:
            raise UsageError(
                f"{pair[1]} has the value {unknown[0]}, but the classes are {listing(self.classes or [])}."
            )
        y = np.array([codes[str(value)] for value in values.tolist()], np.int16)[places]
        return {"x": self.fitted(image)[None], "y": y.reshape(1, *self.target_shape)}

    @property
    def recipe(self) -> str:
        return "segmentation"

    def with_settings(self, settings: DataConfig) -> Self:
        if settings.image_size:
            raise UsageError(
                "data.image_size wouldn't resize the masks. Pack with --image-size instead."
            )
        return super().with_settings(settings)

    def transform(self, device: "torch.device", augmentation: AugmentConfig) -> "Transform":
        from swag_dist.training.data.kinds.images.augment import move_masks

        of_images = super().transform(device, augmentation)

        def transform(batch: "Batch", uniforms: NDArray[Any] | None) -> "Batch":
            if uniforms is not None:
                batch = batch | {"y": move_masks(batch["y"], uniforms, augmentation)}
            return of_images(batch, uniforms)

        return transform

    def fitted(self, image: Image.Image) -> NDArray[np.uint8]:
        return to_array(image, self.inputs["x"].shape, WHOLE)

    def read_labelled(self, folder: Path) -> Iterator[Examples]:
        return (
            self._read_pair(pair)
            for split_pairs in find_pairs(folder).values()
            for pair in split_pairs
        )
