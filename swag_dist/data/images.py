"""Image files to arrays. Packing, training and prediction all decode here."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from swag_dist.errors import UsageError

IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff")
WHOLE = (0, 0, 1, 1)  # as a box: all of an image, stretched if need be
MAX_PIXELS = 80_000_000
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF")

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # refused below


class NamedImage(bytes):
    """An image file's bytes that remember where they are from, for the message if it is broken."""

    name: str

    def __new__(cls, content: bytes, name: str = "An image") -> Self:
        image = super().__new__(cls, content)
        image.name = name
        return image


@contextmanager
def _opened(content: bytes, name: str | None) -> Iterator[Image.Image]:
    """Reads only the header. What goes wrong in the context is blamed on the file."""
    name = name or getattr(content, "name", "An image")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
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
        is_turned = orientation in (5, 6, 7, 8) and image.format != "TIFF"
        return (image.height, image.width) if is_turned else image.size


def open_image(content: bytes, name: str | None = None) -> Image.Image:
    """Decode to RGB, upright by its EXIF tag, with transparency on white."""
    with _opened(content, name) as image:
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I;16"):  # 16-bit grey, which `convert` would clip to white
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        return image.convert("RGB")


def to_array(
    image: Image.Image,
    shape: Sequence[int],
    box: Sequence[float] | None = None,
    center_crop: float = 1,
) -> NDArray[np.uint8]:
    """Resize a part of the image to `shape` (channels, height, width).

    `box` is (left, top, right, bottom) as fractions; by default the largest central part,
    shrunk by the factor `center_crop`.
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
    elif image.size != size or center_crop < 1:
        image = ImageOps.fit(image, size, Image.Resampling.BILINEAR, bleed=(1 - center_crop) / 2)
    if shape[0] == 1:
        return np.asarray(image.convert("L"))[None]
    return np.asarray(image).transpose(2, 0, 1)
