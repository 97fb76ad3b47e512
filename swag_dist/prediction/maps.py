"""Writes a segmentation's masks and uncertainty maps as images, beside the table of predictions."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from PIL import Image, PngImagePlugin

from swag_dist.data.images import image_size
from swag_dist.data.sources.image_folder import read_file
from swag_dist.errors import UsageError
from swag_dist.store.location import Location

_MARK = "Software", "swag-dist"  # in the header of each file


def maps_folder(out: Location) -> Location:
    return out.parent / f"{Path(out.name).stem}-maps"


def check_maps_replaceable(folder: Location) -> None:
    mark = "\0".join(_MARK).encode()
    for name in folder.children():
        is_map = name.endswith(("-mask.png", "-uncertainty.png"))
        if is_map and mark not in (folder / name).stream(lambda file: file.read(128)):
            raise UsageError(
                f"{folder / name} isn't one of predict's own maps, and could be replaced. Name "
                "another --out, or add --overwrite."
            )


def with_maps_written(
    frames: Iterable[pd.DataFrame], folder: Location, classes: int
) -> Iterator[pd.DataFrame]:
    """Replace each row's arrays by the paths of PNG files, at the size of the image that was given.

    An uncertainty map is black where the prediction is certain, and white where all classes are alike.
    """
    taken: set[str] = set()
    (mark := PngImagePlugin.PngInfo()).add_text(*_MARK)
    for frame in frames:
        paths: dict[str, list[str]] = {"mask": [], "uncertainty_map": []}
        for row in frame.itertuples():
            file = getattr(row, "file", None)
            name = Path(file).stem if file else str(len(taken) + 1)
            name += f"-{len(taken) + 1}" * (name.casefold() in taken)
            taken.add(name.casefold())
            size = image_size(read_file(file)) if file else row.mask.shape[::-1]
            mask = row.mask.astype(np.uint8) if row.mask.max() < 256 else row.mask
            shades = (255 * row.uncertainty_map / math.log(classes)).round().astype(np.uint8)
            for column, values, resampling in (
                ("mask", mask, Image.Resampling.NEAREST),
                ("uncertainty_map", shades, Image.Resampling.BILINEAR),
            ):
                image = Image.fromarray(values).resize(size, resampling)
                target = folder / f"{name}-{column.removesuffix('_map')}.png"
                target.write(partial(image.save, format="PNG", pnginfo=mark), durable=False)
                paths[column].append(str(target))
        yield frame.assign(**paths)
