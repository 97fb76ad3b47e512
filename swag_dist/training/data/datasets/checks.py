"""Checks the targets of a user's Dataset that will be scored, before any work is spent on it."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Subset

from swag_dist.core.posterior.vector import chunks
from swag_dist.errors import UsageError, listing
from swag_dist.training.data.datasets.kind import Collate, TorchData
from swag_dist.training.data.datasets.layout import BatchLayout
from swag_dist.training.data.seeded import SeededDataset

_SAMPLED, _AT_ONCE = 1024, 64


def class_names(dataset: Any, layout: BatchLayout) -> list[str] | None:
    """The names that torchvision's Datasets keep in `classes`, and Hugging Face's in their `features`."""
    while isinstance(dataset, Subset):
        dataset = dataset.dataset
    names = getattr(dataset, "classes", None)
    if isinstance(features := getattr(dataset, "features", None), dict):
        named: list[Any] = [features.get(key) for key in (layout.target[-1], "label")]
        names = next((feature.names for feature in named if hasattr(feature, "names")), names)
    return [str(name) for name in names] if isinstance(names, list | tuple | np.ndarray) else None


def sampled_targets(
    dataset: SeededDataset, layout: BatchLayout, collate: Collate, most: int = _SAMPLED
) -> Iterator[Tensor]:
    """Yield the targets of at most so many evenly spaced examples, a batch at a time."""
    rows = np.linspace(0, len(dataset) - 1, min(most, len(dataset))).astype(int).tolist()
    for span in chunks(0, len(rows), _AT_ONCE):
        yield layout.targets(collate(dataset.fetch(rows[slice(*span)], 0)))


def check_targets(dataset: SeededDataset, spec: TorchData, collate: Collate) -> None:
    """Raise if a Dataset numbers its classes otherwise than training does, or has targets that can't be scored."""
    names = class_names(dataset.dataset, spec.layout)
    if names and spec.dataset_classes and names != spec.dataset_classes[: len(names)]:
        raise UsageError(
            f"{dataset.name} has the classes {listing(names)}, but the training set has "
            f"{listing(spec.dataset_classes)}, so their numbers stand for other things. Give both the same."
        )
    for y in sampled_targets(dataset, spec.layout, collate):
        try:
            spec.scored_targets(y)
        except UsageError as error:
            raise UsageError(f"{dataset.name} can't be scored as {spec.task}. {error}") from None
