"""Turns whatever a user's loader yields into batches of named tensors."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from swag_dist.data.batch import Batch
from swag_dist.errors import UsageError, listing

TARGET_KEYS = ("y", "labels", "label", "target", "targets")


def check_reusable(name: str, batches: object) -> None:
    # Ray Train's DataLoader is its own iterator, but starts again each time.
    if isinstance(batches, Iterator) and not isinstance(batches, torch.utils.data.DataLoader):
        raise UsageError(
            f"`{name}` is an iterator, which can be used only once, and may be partly used already. "
            "Pass the DataLoader itself, or a list of batches."
        )
    is_one_batch = isinstance(batches, Tensor | np.ndarray | Mapping | str)
    if (
        is_one_batch
        or isinstance(batches, torch.utils.data.TensorDataset)
        or not isinstance(batches, Iterable)
    ):
        raise UsageError(
            f"`{name}` should be a DataLoader or a list of batches, not {type(batches).__name__}."
        )


def _is_array(value: object) -> bool:
    return isinstance(value, Tensor) or (
        isinstance(value, np.ndarray) and value.dtype.kind in "biuf"
    )


class BatchReader:
    """Names a batch's inputs as the model's `forward` does. A single one is called `x`."""

    def __init__(self, model: nn.Module, prepare: Callable[[Any], Any] | None = None) -> None:
        self._prepare = prepare
        self._arguments = inspect.signature(model.forward).parameters

    def __call__(self, name: str, given: Any, *, labelled: bool = True) -> Batch:
        """`name` is the argument that it came from. Without `labelled`, any target is left out."""
        given = self._prepare(given) if self._prepare else given
        if isinstance(given, Mapping):
            target = next((key for key in TARGET_KEYS if key in given), None)
            y = given[target] if target else None
            inputs: Any = {key: own for key, own in given.items() if key not in TARGET_KEYS}
        elif isinstance(given, tuple | list) and len(given) > 1:
            *inputs, y = given
            inputs = inputs[0] if len(inputs) == 1 else inputs
        else:
            inputs, y = given, None
        if labelled and not _is_array(y):
            raise UsageError(
                f"A batch of `{name}` has no tensor of targets. It should be (x, y), or a dict with "
                f"one of the keys {listing(TARGET_KEYS)}."
            )
        arrays = self._inputs(name, inputs) | ({"y": y} if labelled else {})
        batch = {key: torch.as_tensor(own).detach().cpu() for key, own in arrays.items()}
        lengths = {len(own) if own.ndim else None for own in batch.values()}
        if len(lengths) > 1 or None in lengths:
            shapes = listing(f"{key} {tuple(own.shape)}" for key, own in batch.items())
            raise UsageError(
                f"A batch of `{name}` should have its examples along the first dimension of each "
                f"tensor, but has {shapes}. Is it a Dataset, and not its DataLoader?"
            )
        return batch

    def _inputs(self, name: str, inputs: Any) -> dict[str, Any]:
        if isinstance(inputs, tuple | list):
            names = [
                key for key, own in self._arguments.items() if own.kind is own.POSITIONAL_OR_KEYWORD
            ]
            if len(inputs) > max(1, len(names)) or "y" in names[1 : len(inputs)]:
                raise UsageError(
                    f"A batch of `{name}` has {len(inputs)} items before its last, the target, but the "
                    f"model's forward takes {listing(self._arguments)}. Each needs an argument of its own, "
                    "not named y. Leave out weights, ids and the like."
                )
            inputs = inputs[0] if len(inputs) == 1 else dict(zip(names, inputs, strict=False))
        if _is_array(inputs):
            return {"x": inputs}
        arrays = (
            {key: own for key, own in inputs.items() if _is_array(own)}
            if isinstance(inputs, Mapping)
            else {}
        )
        takes_any = any(own.kind is own.VAR_KEYWORD for own in self._arguments.values())
        if taken := {
            key: own for key, own in arrays.items() if takes_any or key in self._arguments
        }:
            return taken
        if len(arrays) == 1:
            return {"x": next(iter(arrays.values()))}
        raise UsageError(
            f"A batch of `{name}` has the input tensors {listing(arrays) or 'none'}, but the model's "
            f"forward takes {listing(self._arguments)}."
        )
