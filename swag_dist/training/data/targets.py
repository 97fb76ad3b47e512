"""Works out the task from what a user's model returns and what the targets are, and brings those into its form."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from swag_dist.core.store.tensors import dtype_name
from swag_dist.errors import UsageError
from swag_dist.training.data.examples import IGNORED
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.schema.target import Target

_UNLABELLED_PIXELS = (-100, 255)


def field_of(values: Tensor) -> Field:
    """Describe a batch's tensor (n, …) as an input."""
    dtype = "float32" if values.is_floating_point() else dtype_name(values.dtype)
    return Field(dtype=dtype, shape=list(values.shape[1:]))


def guess_task(output: Tensor, y: Tensor) -> str:
    """Name the built-in task that fits a batch's `output`, and the targets `y` of many examples."""
    width, is_binary = output[0].numel(), bool(((y == 0) | (y == 1)).all())
    if output.ndim == 4 and y.ndim >= 3:
        return "segmentation"
    if output.ndim <= 2 and y[0].numel() == 1:
        are_labels = is_binary if width == 1 else not y.is_floating_point() or is_binary
        return "classification" if are_labels else "regression"
    if output.ndim == 2 and y.shape[1:] == output.shape[1:] and is_binary:
        return "classification" if (y.sum(1) == 1).all() else "multilabel"
    raise UsageError(
        f"No task fits outputs of shape {tuple(output.shape)} with targets of shape "
        f"{(len(output), *y.shape[1:])}. The built-in ones take classification, multilabel, segmentation "
        "and the regression of one number. For anything else, name a task of your own."
    )


def target_fields(
    task: str, output: Tensor, y: Tensor, classes: Sequence[str] | None
) -> dict[str, Any]:
    """Return the fields of the `Target` for a built-in task. A regression with one output has no `noise_std` yet."""
    width = output.shape[1] if output.ndim > 1 else 1
    if task == "regression":
        if y[0].numel() != 1 or output[0].numel() > 2:
            raise UsageError("A regression has one number as its target, and one output or two.")
        return {"noise_std": 1.0 if width == 1 else None}
    if task == "segmentation" and classes is not None:
        raise UsageError("A mask's classes are its numbers, so segmentation takes no `classes`.")
    count = width if task == "multilabel" else max(2, width)
    names = [str(label) for label in (range(count) if classes is None else classes)]
    if len(set(names)) != count or len(names) != count:
        raise UsageError(
            f"The model has {count} classes, so `classes` needs as many different names."
        )
    described: dict[str, dict[str, Any]] = {
        "classification": {"classes": names},
        "multilabel": {"labels": names, "target_shape": [count]},
        "segmentation": {
            "classes": [str(label) for label in range(count)],
            "target_shape": list(y.shape[-2:]),
        },
    }
    if task not in described:
        raise UsageError(
            f"task should be regression, {', '.join(described)} or module:Class, not {task!r}."
        )
    return described[task]


def check_one_class(y: Tensor) -> None:
    """Raise unless each row of `y` (n, classes) is one-hot, or holds probabilities."""
    if ((y.double().sum(1) - 1).abs() > 0.01).any():
        raise UsageError(
            "A target has several classes, or none. If that is meant, set the task to multilabel."
        )


def target_reader(spec: Target, *, any_size: bool = False) -> Callable[[Tensor], Tensor]:
    """Make the function that checks a batch's targets, and brings them into the form that the built-in tasks take.

    With `any_size`, masks needn't have the spec's size.
    """

    def read(y: Tensor) -> Tensor:
        if not y.isfinite().all():
            raise UsageError("A target is NaN or infinite. Leave its example out.")
        if spec.labels:
            if y.shape[1:] != (len(spec.labels),) or not ((y == 0) | (y == 1)).all():
                raise UsageError(
                    f"Each target should be a row of {len(spec.labels)} zeros and ones."
                )
            return y.to(torch.uint8)
        if spec.classes is None:
            return y.double().reshape(len(y))
        count, least = len(spec.classes), IGNORED if spec.target_shape else 0
        if spec.target_shape:  # masks
            if list(y.shape[-2:]) != spec.target_shape and not any_size:
                raise UsageError("All masks should have one size.")
            y = y.reshape(len(y), *y.shape[-2:]).double()
            y = y.masked_fill(
                torch.isin(y, y.new_tensor(_UNLABELLED_PIXELS)) & ((y < 0) | (y >= count)), IGNORED
            )
        else:
            if y[0].numel() > 1:
                check_one_class(y)
            y = y.argmax(1) if y[0].numel() > 1 else y.reshape(len(y))
        if len(wrong := y[(y < least) | (y >= count) | (y != y.long())]):
            raise UsageError(
                f"A target is {wrong[0].item():g}, but the model's classes are 0 to {count - 1}."
                + (
                    " If it is a quantity, set the task to regression."
                    if wrong[0] > 0 and not spec.target_shape
                    else ""
                )
            )
        return y.long()

    return read
