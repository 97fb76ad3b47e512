"""Semantic segmentation: a classification of each pixel.

An image's pixels are far from independent, so an image counts as one example. Its loss and its NLL
are the means over its labelled pixels. The other metrics count pixels.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from swag_dist.training.data.batch import Batch
from swag_dist.training.data.examples import IGNORED
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task, wrong_output
from swag_dist.training.tasks.classification import TINY, entropy
from swag_dist.training.tasks.metrics import (
    accuracy_and_ece,
    confidence_bins,
    counted,
    reliability_points,
)


def _labelled_mean(values: Tensor, targets: Tensor) -> Tensor:
    """From (n, pixels) each, to (n,)."""
    labelled = targets != IGNORED
    return (values * labelled).sum(1) / labelled.sum(1).clamp_min(1)


class Segmentation(Task):
    """The task of predicting each pixel's class.

    The model returns logits (batch, classes, height, width), which are resized if they are smaller.

    The statistics are (classes + 1, pixels), flattened: each class's probabilities, then the entropy.
    """

    packed_for = "segmentation"
    reliability_axes = ("confidence in a pixel", "accuracy")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.classes = spec.classes or []

    def _logits(self, output: Any, size: Sequence[int] = ()) -> Tensor:
        """(n, classes, pixels), for masks of this `size`, by default the spec's."""
        size = list(size or self.spec.target_shape)
        output = output.get("out", output) if isinstance(output, dict) else output  # torchvision's
        if len(self.classes) == 2 and isinstance(output, Tensor) and output.shape[1:-2] == (1,):
            output = functional.pad(output, (0, 0, 0, 0, 1, 0))  # one logit, for the second class
        count = len(self.classes)
        if not isinstance(output, Tensor) or output.ndim != 4 or output.shape[1] != count:
            raise wrong_output(
                f"The masks have {count} classes, so the model should return logits of shape "
                f"(batch, {count}, height, width), as the built-in `unet` does",
                output,
            )
        logits: Tensor = output.float()
        if list(logits.shape[2:]) != size:
            logits = functional.interpolate(logits, size, mode="bilinear")
        return logits.contiguous().flatten(2)

    def _split(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """The probabilities (n, classes, pixels), and the draws' mean entropy (n, 1, pixels)."""
        planes = averaged.unflatten(1, (len(self.classes) + 1, -1))
        return planes[:, :-1], planes[:, -1:]

    def loss(self, output: Any, batch: Batch) -> Tensor:
        targets = batch["y"].flatten(1).long()
        losses = functional.cross_entropy(
            self._logits(output, batch["y"].shape[-2:]),
            targets,
            ignore_index=IGNORED,
            reduction="none",
        )
        return _labelled_mean(losses, targets).mean()

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        return functional.cross_entropy(self._logits(output), self._split(taught)[0].float())

    def statistics(self, output: Any) -> Tensor:
        probabilities = self._logits(output).double().softmax(1)
        return torch.cat([probabilities, entropy(probabilities)[:, None]], 1).flatten(1)

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        targets = targets.flatten(1).long()
        of_target = self._split(averaged)[0].gather(1, targets.clamp_min(0)[:, None])[:, 0]
        return _labelled_mean(-of_target.clamp_min(TINY).log(), targets)

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """Each image's counts of pixels: by class for the IoU, and by confidence for calibration."""
        confidence, predicted = self._split(averaged)[0].max(1)
        truth = targets.flatten(1).long()
        labelled, correct = truth != IGNORED, predicted == truth
        classes = len(self.classes)
        both = counted(classes, predicted, correct)
        either = (
            counted(classes, predicted, labelled)
            + counted(classes, truth.clamp_min(0), labelled)
            - both
        )
        scores = {
            "intersection": both,
            "union": either,
            "bins": confidence_bins(confidence, correct, labelled),
        }
        return super().example_scores(averaged, targets) | scores

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        accuracy, ece = accuracy_and_ece(scores["bins"])
        return super().metrics_from_scores(scores) | {
            "accuracy": accuracy,
            "miou": float((scores["intersection"].sum(0) / scores["union"].sum(0)).nanmean()),
            "ece": ece,
        }

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return reliability_points(scores["bins"])

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Apply a temperature to each pixel, as `Classification` does to an example."""
        before, data = self._split(averaged)
        logs = before.clamp_min(TINY).log()
        data_share = (data / -(before * logs).sum(1, keepdim=True)).nan_to_num(1.0).clamp(0, 1)
        logs = logs.div_(temperature).log_softmax(1)
        after = logs.exp()
        return torch.cat([after, data_share * -(after * logs).sum(1, keepdim=True)], 1).flatten(1)

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """Return the data and the model uncertainty, as means over an image's pixels."""
        probabilities, data = self._split(averaged)
        return data.mean((1, 2)), (entropy(probabilities)[:, None] - data).clamp_min(0).mean((1, 2))

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        """Return each image's `mask` and its `uncertainty_map`, the entropy, as arrays (height, width)."""
        probabilities, shape = self._split(averaged)[0], (-1, *self.spec.target_shape)
        confidence, predicted = probabilities.max(1)
        values = np.array(list(map(int, self.classes)), np.uint16)
        return {
            "mask": np.fromiter(values[predicted.reshape(shape).numpy()], object),
            "uncertainty_map": np.fromiter(
                entropy(probabilities).float().reshape(shape).numpy(), object
            ),
            "confidence": confidence.mean(1).numpy(),
        }
