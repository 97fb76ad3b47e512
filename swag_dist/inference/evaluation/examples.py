"""A few examples for the report, small enough to keep in `results.json`."""

import base64
import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from swag_dist.inference.ensembles.scorer import Block
from swag_dist.inference.methods.context import FitContext
from swag_dist.inference.methods.registry import shipped_method
from swag_dist.training.data.examples import IGNORED, Examples, rebatch
from swag_dist.training.data.shards import Shards, read_shard
from swag_dist.training.data.spec import Spec

_EXAMPLES, _WIDTH, _THUMBNAIL = 3, 240, 96


def _png(values: Any, resampling: Image.Resampling) -> str:
    image, content = Image.fromarray(values), io.BytesIO()
    image.thumbnail((_WIDTH, _WIDTH), resampling)
    image.save(content, "PNG")
    return base64.b64encode(content.getvalue()).decode()


def segmented_examples(context: FitContext) -> list[dict[str, str]]:
    """Draw the first images of the judged split with their masks, as base64 PNG files. Call on every rank.

    In `truth` and `prediction`, a pixel holds its class's position plus 1, or 0 if it is ignored.
    """
    task, split = context.task, context.splits.splits[context.splits.judged]
    if task.spec.task != "segmentation" or not task.spec.mean:  # inputs as they are can't be drawn
        return []
    fitted = shipped_method(context).fitted(context)
    batches = list(split.batches(0, min(_EXAMPLES, split.examples)))
    (averaged,) = context.scorer.average(fitted.ensemble, [Block(lambda: batches)])
    columns = task.columns(fitted.temperature.apply(task, averaged), None)
    images, truths = (torch.cat([batch[name] for batch in batches]).cpu().numpy() for name in "xy")
    if (pixels := task.spec.pictures(images)) is None:
        return []
    values = np.array(list(map(int, task.spec.classes or ())))
    exact, smooth = Image.Resampling.NEAREST, Image.Resampling.BILINEAR
    return [
        {
            "image": _png(image, smooth),
            "truth": _png((truth - IGNORED).astype(np.int32).astype(np.uint16), exact),
            "prediction": _png((values.searchsorted(mask) + 1).astype(np.uint16), exact),
            "uncertainty": _png((255 * entropy / math.log(len(values))).astype(np.uint8), smooth),
        }
        for image, truth, mask, entropy in zip(
            pixels, truths, columns["mask"], columns["uncertainty_map"], strict=True
        )
    ]


def shown(spec: Spec, example: Examples) -> dict[str, str]:
    """One example for a page: its `text`, or its `image` in base64."""
    if isinstance(shown := spec.shown(example), str):
        return {"text": shown}
    shown.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return {"image": _png(np.asarray(shown), Image.Resampling.BILINEAR)}


def examples_at(split: Shards, rows: Sequence[int], spec: Spec) -> dict[int, Examples]:
    """Read the examples at these rows, from only the shards that hold them."""
    split = split.only(np.isin(np.arange(split.examples), rows))
    parts = (read_shard(split, record, spec) for record in split.records)
    return dict(zip(sorted(rows), rebatch(parts, 1), strict=True))


def shown_examples(context: FitContext, rows: Sequence[int]) -> list[dict[str, Any]]:
    """Describe examples of the judged split: each one's `row`, and in a job its `target` and its `text` or
    `image`.
    """
    found: dict[int, dict[str, Any]] = {row: {"row": row} for row in rows}
    if context.job and (shards := context.job.data.shards):
        dataset = shards.raw or shards
        spec = dataset.spec
        for row, example in examples_at(dataset.splits[context.splits.judged], rows, spec).items():
            found[row] |= shown(spec, example)
            if (y := example["y"]).ndim == 1:
                found[row]["target"] = spec.classes[y[0]] if spec.classes else f"{y[0]:g}"
    return list(found.values())


def sure_and_unsure(context: FitContext, count: int) -> list[dict[str, Any]]:
    """Find the surest and the least sure predictions of the judged split, as `predict` would give them. Call on
    every rank.
    """
    task, classes = context.task, context.task.spec.classes or []
    fitted, by_doubt = shipped_method(context).fitted(context), {}
    for rows, averaged, targets in context.splits.blocks(fitted.ensemble, context.splits.judged):
        averaged = fitted.temperature.apply(task, averaged)
        doubt, parts = task.doubt(averaged), task.uncertainty(averaged)
        assert doubt is not None
        for index in _ends(doubt.argsort(stable=True).tolist(), count):
            probabilities, likeliest = averaged[index, : len(classes)].topk(2)
            row = (rows.start or 0) + index
            by_doubt[float(doubt[index]), row] = {
                "row": row,
                "target": classes[int(targets[index])],
                "labels": [classes[label] for label in likeliest.tolist()],
                "probabilities": probabilities.tolist(),
                "model_uncertainty": float(parts[1][index]) if parts else None,
            }
    return [by_doubt[key] for key in _ends(sorted(by_doubt), count)]


def _ends(ordered: list[Any], count: int) -> list[Any]:
    return list(dict.fromkeys(ordered[:count] + ordered[-count:]))
