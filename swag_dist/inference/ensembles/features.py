"""The features by which an input is judged familiar: a table's inputs, or what a network's last layer gets."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.conv import _ConvNd

from swag_dist.inference.calibration.unfamiliarity import Reference
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.training.data.batch import Batch, Collated, batch_length
from swag_dist.user_code import wrap_user_errors

_WIDEST = 2048  # more features are averaged with their neighbours
_LARGEST = 1e30  # in place of an infinity


def has_flat_inputs(batch: Batch) -> bool:
    """Whether the inputs are one vector, which then serves as the features."""
    if isinstance(batch, Collated) or batch.keys() - {"y"} != {"x"}:
        return False
    return batch["x"].ndim == 2 and batch["x"].is_floating_point()


def _narrowed(features: Tensor) -> Tensor:
    return _resized(
        features.float().nan_to_num(0, _LARGEST, -_LARGEST), min(features.shape[1], _WIDEST)
    ).cpu()


def _resized(features: Tensor, width: int) -> Tensor:
    return (
        features if features.shape[1] == width else functional.adaptive_avg_pool1d(features, width)
    )


def with_width(features: Tensor | None, examples: int, width: int) -> Tensor:
    """Bring features to a given width.

    A model may take another path for some batches, and so end in another layer or in none.
    """
    return torch.zeros(examples, width) if features is None else _resized(features, width)


def input_features(scorer: Scorer, batch: Batch) -> Tensor:
    """Return a batch's inputs as features, without those that only grow with time."""
    times = torch.tensor(scorer.task.spec.time_inputs(), dtype=torch.long, device=batch["x"].device)
    return _narrowed(batch["x"].index_fill(1, times, 0))


def predict_with_features(
    scorer: Scorer, model: nn.Module, batch: Batch
) -> tuple[Tensor, Tensor | None]:
    """Run one forward pass, and return its statistics (n, m) and features (n, d), on the CPU.

    There are no features if no linear layer or convolution gets one row for each example.
    """
    examples, last = batch_length(batch), list[Tensor]()

    def keep(layer: nn.Module, inputs: Sequence[Any]) -> None:
        if (
            inputs
            and isinstance(inputs[0], Tensor)
            and inputs[0].ndim > 1
            and len(inputs[0]) == examples
        ):
            last[:] = [inputs[0] if isinstance(layer, _ConvNd) else inputs[0].movedim(-1, 1)]

    with ExitStack() as hooks, wrap_user_errors("The model"):
        for layer in () if has_flat_inputs(batch) else model.modules():
            if isinstance(layer, nn.Linear | _ConvNd):
                hooks.enter_context(layer.register_forward_pre_hook(keep))
        statistics = scorer.predict(model, batch).cpu()
    if has_flat_inputs(batch):
        return statistics, input_features(scorer, batch)
    return statistics, _narrowed(last[0][..., None].flatten(2).mean(2)) if last else None


def scores_of(
    scorer: Scorer, reference: Reference, features: Tensor, statistics: Tensor | None
) -> Tensor:
    """Return the three scores of unfamiliarity: (n, 3).

    The third, the uncertainty, is 0 without `statistics` or for a task that has none.
    """
    parts = None if statistics is None else scorer.task.uncertainty(statistics)
    total = parts[0] + parts[1] if parts else torch.zeros(len(features))
    return torch.cat([reference.distances(features), total[:, None]], 1)
