"""The two kinds of images: arrays with channels and space, and image files."""

import base64
import io
import os
from collections.abc import Collection, Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from swag_dist.errors import UsageError, listing
from swag_dist.plugins import LISTED_IMAGES, load
from swag_dist.training.config.sections.data import AugmentConfig, DataConfig, NormalizeConfig
from swag_dist.training.data.array_files import StoredArray, holds_arrays
from swag_dist.training.data.duplicates import array_keys, keys_of
from swag_dist.training.data.examples import COPIED, KEY, Examples, Keys, count
from swag_dist.training.data.kinds.arrays import Arrays, Named, array_splits
from swag_dist.training.data.kinds.images.files import (
    Levels,
    NamedImage,
    as_stored,
    open_image,
    picture_key,
    read_file,
    resized_crop_box,
    to_array,
)
from swag_dist.training.data.kinds.images.folders import (
    class_folders,
    image_files,
    labelled_files,
    shuffled,
)
from swag_dist.training.data.labels import targets_of
from swag_dist.training.data.options import InputOptions, ProgressCallback, SourceOptions
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.schema.requests import Served
from swag_dist.training.data.spec import Source, Spec, Stream

if TYPE_CHECKING:
    import torch

    from swag_dist.training.data.batch import Batch, Transform

DEFAULT_BACKBONE = "facebook/dinov2-small"
DEFAULT_SIZE, _LARGEST_KEPT = 224, 256
_IMAGENET = NormalizeConfig(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
_IMAGES_AT_A_TIME, _BROKEN_SHOWN = 256, 20


class ImageArrays(Arrays):
    """A lone array `x` with several axes an example. Each channel is normalised."""

    title = "images or arrays"
    suits_folds = False

    kind: str = "image_arrays"
    channels_last: bool = False  # `x` is stored as (height, width, channels)
    image_size: int | None = None  # it is resized to this square
    levels: tuple[int, int] | None = None  # black and white in 16-bit files, if not 0 and 65,535

    @classmethod
    def of(cls, inputs: Named, *, as_is: bool = False) -> Self:
        shape = inputs["x"].shape[1:]
        is_last = len(shape) == 3 and shape[-1] <= 4 < shape[0]
        return super().of(inputs).model_copy(update={"channels_last": is_last})

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        if options.as_is or not holds_arrays(path):
            return False
        arrays = array_splits(path, options)["train"]
        return arrays.keys() == {"x", "y"} and len(arrays["x"].shape) > 2

    def measured(self, examples: Examples) -> NDArray[Any]:
        x = examples["x"][:, None] if examples["x"].ndim == 3 else examples["x"]
        x = x if self.channels_last else np.moveaxis(x, 1, -1)
        return x.reshape(-1, x.shape[-1])

    @property
    def has_range(self) -> bool:
        return self.inputs["x"].dtype != "uint8"

    @property
    def feature_names(self) -> list[str]:
        return [f"channel {index}" for index in range(len(self.mean))]

    @property
    def recipe(self) -> str | None:
        return "image-folder" if len(self.input_shape) == 3 else None

    @property
    def _stored_shape(self) -> tuple[int, ...]:
        """With the channels first."""
        shape = self.inputs["x"].shape
        if len(shape) == 2:
            return (1, *shape)
        return (shape[-1], *shape[:-1]) if self.channels_last else tuple(shape)

    @property
    def input_shape(self) -> tuple[int, ...]:
        shape, size = self._stored_shape, self.image_size
        return (shape[0], size, size) if size else shape

    def with_settings(self, settings: DataConfig) -> Self:
        if settings.center_crop < 1 or len(self.input_shape) != 3:
            return Spec.with_settings(self, settings)  # which refuses them
        if len(self.target_shape) > 1 and not self.classes and settings.augment != AugmentConfig():
            raise UsageError(
                f"data.augment moves the images but not their targets, which have shape "
                f"{tuple(self.target_shape)}, as masks do. Turn it off, or pack with --task segmentation."
            )
        update: dict[str, Any] = {"image_size": settings.image_size}
        unit, channels = 255 if self.inputs["x"].dtype == "uint8" else 1, self.input_shape[0]
        for name, values in settings.normalize or ():
            if len(values) != channels:
                raise UsageError(f"data.normalize.{name} needs {channels} values, one a channel.")
            update[name] = [unit * value for value in values]
        return self.model_copy(update=update)

    def usual_normalisations(self) -> list[NormalizeConfig]:
        """From 0 to 1, from −1 to 1, from 0 to 255, and ImageNet's."""
        if len(self.input_shape) != 3:
            return []
        channels, pairs = self.input_shape[0], [(0.0, 1.0), (0.5, 0.5), (0.0, 1 / 255)]
        usual = [
            NormalizeConfig(mean=[mean] * channels, std=[std] * channels) for mean, std in pairs
        ]
        return usual + [_IMAGENET] * (channels == 3)

    def transform(self, device: "torch.device", augmentation: AugmentConfig) -> "Transform":
        import torch

        from swag_dist.training.data.batch import standardiser
        from swag_dist.training.data.kinds.images import augment

        channels, *size = self.input_shape
        standardised = standardiser(self.mean, self.std, device, len(size))
        black = standardised(torch.zeros(channels, *[1] * len(size), device=device))

        # A file's crop is cut as it is decoded.
        resamples = augmentation.resized_crop and not self.encoded
        only_flips = self.encoded and not augmentation.crop

        def transform(batch: "Batch", uniforms: NDArray[Any] | None) -> "Batch":
            x = batch["x"][:, None] if batch["x"].ndim == 3 else batch["x"]
            x = x.movedim(-1, 1) if self.channels_last else x
            if uniforms is not None and only_flips:  # bytes are quicker to move than floats
                x, uniforms = augment.crop_and_flip(x, uniforms, augmentation), None
            x = standardised(x)
            if self.image_size:
                x = torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
            if uniforms is None:
                return batch | {"x": x}
            if resamples:
                x = augment.resized_crop(x, uniforms)
            if augmentation.fill == "black":
                return batch | {
                    "x": augment.crop_and_flip(x - black, uniforms, augmentation) + black
                }
            return batch | {"x": augment.crop_and_flip(x, uniforms, augmentation)}

        return transform

    def for_transform(self, x: NDArray[Any]) -> Any:
        """An 8-bit grey or colour image becomes a PIL image, as torchvision's and timm's transforms take it."""
        pixels = x if x.ndim == 2 or self.channels_last else np.moveaxis(x, 0, -1)
        if x.dtype != np.uint8 or pixels.shape[2:] not in ((), (1,), (3,)):
            return x
        return Image.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)

    def from_transform(self, x: Any) -> NDArray[Any]:
        pixels = np.asarray(x)
        if not isinstance(x, Image.Image) or len(self.inputs["x"].shape) == 2:
            return pixels
        pixels = np.atleast_3d(pixels)
        return pixels if self.channels_last else np.moveaxis(pixels, -1, 0)

    def fitted(self, image: Image.Image) -> NDArray[np.uint8]:
        """Bring images to the stored size, with the channels first."""
        return to_array(image, self._stored_shape)

    def checked(self, given: Named) -> dict[str, StoredArray]:
        x, stored = (inputs := super().checked(given))["x"], np.dtype(self.inputs["x"].dtype)
        if (stored.kind == "f") != (x.dtype.kind == "f"):  # the normalisation holds for one scale
            scale = " from 0 to 255" if stored == np.uint8 else ""
            raise UsageError(
                f"{x.name} is {x.dtype}, but this run was trained on {stored}{scale}, unnormalised."
            )
        return inputs

    def read_path(self, path: Path, options: InputOptions) -> Iterator[Examples]:
        if holds_arrays(path) or path.suffix.lower() in (".csv", ".parquet", ".jsonl", ".tar"):
            return super().read_path(path, options)
        if options.labelled:
            return self.read_labelled(path)
        return self._from_images(image_files(path) if path.is_dir() else iter([path]))

    def read_labelled(self, folder: Path) -> Iterator[Examples]:
        if not (classes := class_folders(folder)):
            raise UsageError(f"{folder} should hold a folder of images for each class.")
        labels = targets_of(np.array(list(classes), dtype=object), self, str(folder))
        for label, files in zip(labels, classes.values(), strict=True):
            paths = iter(files)
            for block in self._from_images(iter(files)):
                if self.encoded:
                    block[KEY] = keys_of(map(as_stored, islice(paths, count(block))))
                yield block | {"y": np.full(count(block), label)}

    def read_memory(self, inputs: Any, options: InputOptions) -> Iterator[Examples]:
        images = inputs if isinstance(inputs, list | tuple) else [inputs]
        if images and isinstance(images[0], str | os.PathLike | bytes | Image.Image):
            return self._from_images(iter(images))
        return super().read_memory(inputs, options)

    def _from_images(self, images: Iterator[Any]) -> Iterator[Examples]:
        """From paths, the bytes of files, or Pillow's images."""
        if not self.takes_image_files:
            raise UsageError(
                "This run wasn't trained on 8-bit grey or colour images, so it takes no image files."
            )

        def stored(image: Any) -> NDArray[np.uint8]:
            if isinstance(image, str | os.PathLike):
                image = NamedImage(read_file(str(image)), str(image))
            array = self.fitted(open_image(image, levels=self.levels))
            array = array.transpose(1, 2, 0) if self.channels_last else array
            return array.reshape(self.inputs["x"].shape)

        while part := list(islice(images, _IMAGES_AT_A_TIME)):
            block = {"x": np.stack([stored(image) for image in part])}
            if all(isinstance(image, str | os.PathLike) for image in part):
                names = [os.fsencode(path).decode(errors="replace") for path in part]
                block[f"{COPIED}file"] = np.array(names, dtype=object)
            yield block

    @property
    def pixel_range(self) -> tuple[float, float] | None:
        if len(self.input_shape) != 3:
            return None
        if not self.has_range:
            return 0, 255
        return (min(self.low), max(self.high)) if self.low and self.high else None

    def pictures(self, x: NDArray[Any]) -> NDArray[np.uint8]:
        pixels: NDArray[Any] = np.moveaxis(x, 1, -1) * self.std + self.mean
        return pixels.round().clip(0, 255).astype(np.uint8)

    def shown(self, example: Examples) -> str | Image.Image:
        x = example["x"][0]
        if not self.takes_image_files:
            return ""
        return Image.fromarray(
            (x if self.channels_last or x.ndim == 2 else np.moveaxis(x, 0, -1)).squeeze()
        )

    @property
    def takes_image_files(self) -> bool:
        shape = self._stored_shape
        return len(shape) == 3 and shape[0] in (1, 3) and self.inputs["x"].dtype == "uint8"

    def row_schema(self) -> dict[str, dict[str, Any]]:
        if not self.takes_image_files:
            return super().row_schema()
        return {"image": {"type": ["string"], "description": "an image file, in base64"}}

    def example_row(self) -> dict[str, Any]:
        if not self.takes_image_files:
            return super().example_row()
        Image.new("RGB", (8, 8), "grey").save(file := io.BytesIO(), "PNG")
        return {"image": base64.b64encode(file.getvalue()).decode()}

    def from_rows(self, rows: list[dict[str, Any]]) -> Any:
        """Decode the images of a request. They are never passed on as text, which would be taken for a path on the
        server.
        """
        if not self.takes_image_files or "x" in rows[0]:
            return super().from_rows(rows)
        images = []
        for index, row in enumerate(rows):
            try:
                images.append(NamedImage(base64.b64decode(row["image"]), f"Row {index}: 'image'"))
            except (KeyError, TypeError, ValueError):
                raise UsageError(
                    f"Row {index}: 'image' should hold an image file, in base64."
                ) from None
        return images


class Images(ImageArrays):
    """Image files, which are stored as they are and decoded to one size."""

    title, suits_backbone = "images", True
    flags: ClassVar[set[str]] = {"more", "test"}

    kind: str = "images"
    encoded: bool = True
    center_crop: float | None = 1  # the share of the shorter side that is used. None stretches all.

    @classmethod
    def of_sizes(cls, sizes: Collection[tuple[int, int]], **fields: Any) -> Self:
        """Describe images of these sizes. They keep their size if all have one small size, and are otherwise
        fitted to 224².
        """
        width = height = DEFAULT_SIZE
        if len(sizes) == 1 and max(next(iter(sizes))) <= _LARGEST_KEPT:
            ((width, height),) = sizes
        return cls(inputs={"x": Field(dtype="uint8", shape=[3, height, width])}, **fields)

    @classmethod
    def recognises(cls, path: Path, options: SourceOptions) -> bool:
        return path.is_dir()

    @classmethod
    def source(cls, path: Path, options: SourceOptions, progress: ProgressCallback) -> Source:
        """Read folders of images for packing. Every image is decoded first, so that all broken ones are named at
        once.
        """
        folders = [class_folders(other) for other in options.more_paths if other.is_dir()]
        lists = [load(LISTED_IMAGES)(other) for other in options.more_paths if not other.is_dir()]
        classes, files = labelled_files(path, options.test_path, [*folders, *lists])
        chosen = {name for listed in lists for paths in listed.values() for name in paths}
        names = [name for pairs in files.values() for name, _ in pairs]
        sizes, keys, levels, broken = set(), {}, Levels(), []
        for done, name in enumerate(names, 1):
            try:
                image = open_image(content := read_file(name), name)
                levels.add(content, name)
                keys[name] = picture_key(content, image)
                sizes.add(image.size)
            except UsageError as error:
                broken.append(str(error))
            progress(done, len(names))
        if broken:
            more = [f"… and {len(broken) - _BROKEN_SHOWN} more."] * (len(broken) > _BROKEN_SHOWN)
            lines = [f"Mend or remove {len(broken)} of the files:", *broken[:_BROKEN_SHOWN], *more]
            raise UsageError("\n".join(lines))

        def stream(pairs: list[tuple[str, int]]) -> Iterator[Examples]:
            for name, label in pairs:
                yield {"x": np.array([as_stored(name)], dtype=object), "y": np.array([label])}

        files = {split: shuffled(pairs, options.seed) for split, pairs in files.items()}
        in_folders = {label for name, label in files["train"] if name not in chosen}
        new = [name for label, name in enumerate(classes) if label not in in_folders]
        return Source(
            cls.of_sizes(sizes, classes=classes, levels=levels.found()),
            {split: Stream(len(pairs), stream(pairs)) for split, pairs in files.items()},
            {
                split: np.array([keys[name] for name, _ in pairs], np.uint64)
                for split, pairs in files.items()
            },
            warnings=[f"These labels have no folder, and are new classes: {listing(new)}."]
            if new
            else [],
            files=[(name, 1) for pairs in files.values() for name, _ in pairs],
            train_only=np.array([name in chosen for name, _ in files["train"]]),
        )

    def with_settings(self, settings: DataConfig) -> Self:
        """Apply the config's size and crop, to which each file is then decoded directly."""
        update: dict[str, Any] = {"center_crop": settings.center_crop}
        if size := settings.image_size:
            update["inputs"] = {"x": Field(dtype="uint8", shape=[3, size, size])}
        others = settings.model_copy(update={"center_crop": 1, "image_size": None})
        return super().with_settings(others).model_copy(update=update)

    def fitted(self, image: Image.Image) -> NDArray[np.uint8]:
        return to_array(image, self._stored_shape, center_crop=self.center_crop)

    def decode(self, content: bytes, uniforms: NDArray[Any] | None) -> NDArray[np.uint8]:
        """Decode one file. Only a random crop is decoded at a reduced size, so that a prediction doesn't depend on
        the format.
        """
        if uniforms is None:
            return self.fitted(open_image(content, levels=self.levels))
        from swag_dist.training.data.kinds.images import augment

        _, height, width = self._stored_shape

        def least(aspect: float) -> tuple[float, float]:
            left, top, right, bottom = resized_crop_box(uniforms, aspect)
            return width / (right - left), height / (bottom - top)

        image = open_image(content, levels=self.levels, least=least)
        return augment.cut(
            image, resized_crop_box(uniforms, image.width / image.height), (height, width)
        )

    def shown(self, example: Examples) -> str | Image.Image:
        """Return an example's picture. It is a file if it was packed, and pixels if it was read for a prediction."""
        x = example["x"][0]
        return super().shown({"x": (self.decode(x, None) if isinstance(x, bytes) else x)[None]})

    def keys_of_inputs(self, block: Examples) -> Keys:
        if (files := block.get(f"{COPIED}file")) is None:
            return array_keys([block["x"]])
        return keys_of(map(as_stored, files))

    @property
    def default_backbone(self) -> str:
        return DEFAULT_BACKBONE

    def takes(self, other: Spec) -> bool:
        """Whether the other data is image files too, of any size."""
        return other.kind == self.kind

    def signature(self) -> list[Served]:
        return [Served("image", "binary")]

    def from_request(self, inputs: Any) -> list[bytes]:
        """Decode the images of a request. They are never passed on as text, which would be taken for a path on the
        server.
        """
        return [
            base64.b64decode(image) if isinstance(image, str) else bytes(image)
            for image in inputs["image"]
        ]
