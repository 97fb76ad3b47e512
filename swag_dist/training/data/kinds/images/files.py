"""Image files to arrays. Packing, training and prediction all decode here."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from swag_dist.errors import UsageError
from swag_dist.training.data.duplicates import keys_of

IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff")
WHOLE = (0, 0, 1, 1)  # as a box: all of an image, stretched if need be
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")
_DEEP_GREY, _DEEP_WHITE = "I;16", 65_535  # the start of Pillow's modes for 16 bits
_TURNED = (5, 6, 7, 8)  # the EXIF orientations that swap width and height
_DIM = 32  # of 255

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # refused below


class NamedImage(bytes):
    """An image file's bytes that remember where they are from, for the message if it is broken."""

    name: str

    def __new__(cls, content: bytes, name: str = "An image") -> Self:
        image = super().__new__(cls, content)
        image.name = name
        return image


@contextmanager
def _opened(content: bytes | Image.Image, name: str | None) -> Iterator[Image.Image]:
    """Reads only the header. What goes wrong in the context is blamed on the file."""
    name = name or getattr(content, "name", "An image")
    try:
        image = (
            Image.open(io.BytesIO(content), formats=_FORMATS)
            if isinstance(content, bytes)
            else content
        )
        if image.width * image.height > MAX_PIXELS:
            raise Image.DecompressionBombError
        if image.mode in ("I", "F"):
            raise ValueError(
                "its pixels are 32-bit numbers of no known range; save it with 8 or 16 bits"
            )
        yield image
    except Image.DecompressionBombError:
        raise UsageError(
            f"{name} has more than {MAX_PIXELS:,} pixels, the limit for an image."
        ) from None
    except UnidentifiedImageError:
        raise UsageError(f"{name} is broken, or isn't an image.") from None
    except (OSError, ValueError, SyntaxError) as error:
        raise UsageError(f"{name} is broken or unusable: {error}.") from None


def image_size(content: bytes) -> tuple[int, int]:
    """The upright width and height, without decoding."""
    with _opened(content, None) as image:
        # A PNG's own `getexif` would decode it, to look behind the pixels. A TIFF turns itself.
        orientation = Image.Image.getexif(image).get(ExifTags.Base.Orientation)
        is_turned = orientation in _TURNED and image.format != "TIFF"
        return (image.height, image.width) if is_turned else image.size


def open_image(
    content: bytes | Image.Image,
    name: str | None = None,
    levels: tuple[int, int] | None = None,
    least: Callable[[float], tuple[float, float]] | None = None,
) -> Image.Image:
    """Decode to RGB, upright by its EXIF tag, with transparency on white.

    `levels` are the values of a 16-bit image that become black and white. `least` gives the width and
    the height that are needed at an upright aspect ratio, so that a JPEG can be decoded smaller.
    """
    with _opened(content, name) as image:
        if least and image.format == "JPEG":
            turn = -1 if image.getexif().get(ExifTags.Base.Orientation) in _TURNED else 1
            width, height = least((image.width / image.height) ** turn)[::turn]
            image.draft(None, (math.ceil(width), math.ceil(height)))
        if isinstance(content, bytes):
            ImageOps.exif_transpose(image, in_place=True)
        else:  # the caller's own
            image = ImageOps.exif_transpose(image)
        if image.mode.startswith(_DEEP_GREY):  # which `convert` would clip to white
            black, white = levels or (0, _DEEP_WHITE)
            shades = (np.asarray(image, np.int32) - black) * 256 // (white - black + 1)
            image = Image.fromarray(shades.clip(0, 255).astype(np.uint8))
        if image.has_transparency_data:
            paper = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(paper, image.convert("RGBA"))
        return image if image.mode == "RGB" else image.convert("RGB")


def deep_pixels(content: bytes) -> bytes | None:
    """All 16 bits of each pixel, if it is such a grey image."""
    with _opened(content, None) as image:
        return np.asarray(image, "<u2").tobytes() if image.mode.startswith(_DEEP_GREY) else None


def as_png(content: bytes, name: str) -> bytes:
    """A PNG file that decodes to the same."""
    converted = io.BytesIO()
    with _opened(content, name) as image:
        if image.mode.startswith(_DEEP_GREY):
            pixels = np.asarray(ImageOps.exif_transpose(image), np.uint16)
            Image.fromarray(pixels).save(converted, "PNG")
        else:
            open_image(content, name).save(converted, "PNG")
    return converted.getvalue()


class Levels:
    """Finds the part of their range that a set's 16-bit images use, as scanners fill only 10 or 12 bits."""

    def __init__(self) -> None:
        self._spans: list[NDArray[Any]] = []  # of each grey image, less its few hottest pixels
        self._colour: dict[str, int] = {}  # the brightest value in each colour image

    def add(self, content: bytes, name: str | None = None) -> None:
        with _opened(content, name) as image:
            if image.mode.startswith(_DEEP_GREY):
                pixels = np.asarray(image)
                span = np.quantile(pixels, [0.001, 0.999], method="nearest")
                self._spans.append(span if np.ptp(span) else np.quantile(pixels, [0, 1]))
            elif any(";16" in str(tile.args) for tile in getattr(image, "tile", ())):
                brightest = int(np.asarray(image.convert("RGB")).max())
                self._colour[name or getattr(content, "name", "an image")] = brightest

    def found(self) -> tuple[int, int] | None:
        """Black and white for `open_image`, or None if the images use most of their range."""
        if self._colour and max(self._colour.values()) < _DIM:
            raise UsageError(
                f"The 16-bit colour images, such as {next(iter(self._colour))}, use so little of their "
                "range that they would turn black. Stretch them, or save them as grey or as arrays."
            )
        if not self._spans:
            return None
        lows, highs = np.array(self._spans).T
        black = int(np.quantile(lows, 0.02, method="lower"))
        white = int(np.quantile(highs, 0.98, method="higher"))
        return (black, white) if white - black < _DEEP_WHITE / 2 else None


def to_array(
    image: Image.Image,
    shape: Sequence[int],
    box: Sequence[float] | None = None,
    center_crop: float | None = 1,
) -> NDArray[np.uint8]:
    """Resize a part of the image to `shape` (channels, height, width).

    `box` is (left, top, right, bottom) as fractions; by default the largest central part,
    shrunk by the factor `center_crop`. If that is None, the whole image is stretched.
    """
    size = (shape[2], shape[1])
    if box is not None:
        left, top, right, bottom = box
        pixels = (
            left * image.width,
            top * image.height,
            right * image.width,
            bottom * image.height,
        )
        image = image.resize(size, Image.Resampling.BILINEAR, pixels)
    elif center_crop is None:
        image = image.resize(size, Image.Resampling.BILINEAR)
    elif image.size != size or center_crop < 1:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=(1 - center_crop) / 2)
    if shape[0] == 1:
        return np.asarray(image.convert("L"))[None]
    return np.asarray(image).transpose(2, 0, 1)


def read_file(path: str) -> bytes:
    """Read an image file's bytes, or raise with the reason."""
    try:
        return Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"{path} can't be read: {error.strerror}.") from None


def picture_key(content: bytes, decoded: Image.Image) -> int:
    """Return a key of a picture's pixels, which is the same in any lossless format and with any tags."""
    return int(keys_of([deep_pixels(content) or decoded.tobytes()])[0])


def as_stored(path: str) -> bytes:
    """Return an image file as it is packed: JPEG and PNG as they are, and others as PNG."""
    content = read_file(path)
    if content.startswith((b"\xff\xd8", b"\x89PNG")):
        return content
    return as_png(content, path)


def resized_crop_box(uniforms: NDArray[Any], aspect: float) -> tuple[float, float, float, float]:
    """A box of 8–100% of the area and an aspect of 3:4 to 4:3, cut to fit, as fractions.

    `aspect` is the image's width over its height.
    """
    area, ratio = 0.08 + 0.92 * uniforms[0], (4 / 3) ** (2 * uniforms[1] - 1) / aspect
    width, height = min(1, math.sqrt(area * ratio)), min(1, math.sqrt(area / ratio))
    left, top = uniforms[2] * (1 - width), uniforms[3] * (1 - height)
    return left, top, min(1, left + width), min(1, top + height)
