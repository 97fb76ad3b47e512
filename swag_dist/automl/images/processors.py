"""Learns from a pretrained model's own image processor how it wants its images."""

from typing import Any

import numpy as np
from PIL import Image

from swag_dist.errors import UsageError
from swag_dist.training.data.kinds.images.files import to_array
from swag_dist.training.data.schema.inputs import Picture

_TOLERANCE = 0.01  # of the range of a pixel, on average


def _test_card() -> Image.Image:
    """Wider than high, and different in each channel, so that any crop, flip or swap shows."""
    down, across = np.mgrid[0:1:300j, 0:1:480j]
    return Image.fromarray((255 * np.dstack([across, down, 1 - across * down])).astype(np.uint8))


def _stated_crop(settings: dict[str, Any], size: int) -> float:
    resized = settings["size"].get("shortest_edge") or settings["size"].get("height") or size
    return float(min(1, settings.get("crop_pct") or size / resized))


def picture_of(transformers: Any, name: str, config: Any) -> Picture:
    """The size, crop and normalisation that give the pixels of the model's processor, or UsageError."""
    if stated := getattr(config, "pretrained_cfg", None):  # timm's
        is_stretched = stated.get("crop_mode") == "squash"
        return Picture(
            size=stated["input_size"][-1],
            center_crop=None if is_stretched else min(1, stated["crop_pct"]),
            mean=stated["mean"],
            std=stated["std"],
        )
    processor = transformers.AutoImageProcessor.from_pretrained(name, trust_remote_code=False)
    card = _test_card()
    theirs, black, white = (
        processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()
        for image in (card, Image.new("RGB", card.size), Image.new("RGB", card.size, "white"))
    )
    size = theirs.shape[-1]
    if theirs.shape == (3, size, size):
        low, high = (pixels[:, size // 2, size // 2] for pixels in (black, white))
        std, mean = 1 / (high - low), -low / (high - low)
        plain = theirs * std[:, None, None] + mean[:, None, None]
        for crop in (_stated_crop(processor.to_dict(), size), None):
            if np.abs(to_array(card, theirs.shape, None, crop) / 255 - plain).mean() < _TOLERANCE:
                mean, std = (np.round(values, 6).tolist() for values in (mean, std))
                return Picture(size=size, center_crop=crop, mean=mean, std=std)
    raise UsageError(
        f"{name} prepares its images in another way than by resizing, a central crop and normalising, as "
        "by padding or by swapping channels. So it can't be a backbone."
    )
