"""Works out the task from what the model returns and what the targets are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.core.store.tensors import dtype_name
from swag_dist.errors import UsageError
from swag_dist.library.batches import StoredBatches
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.examples import IGNORED
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.schema.inputs import Field
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.outputs import call_model, probabilities_error, refuse_probabilities
from swag_dist.user_code import wrap_user_errors

_UNLABELLED_PIXELS = (-100, 255)
_CHECKED_EXAMPLES = 1024


def _field(values: Tensor) -> Field:
    dtype = "float32" if values.is_floating_point() else dtype_name(values.dtype)
    return Field(dtype=dtype, shape=list(values.shape[1:]))


@torch.no_grad()
def model_output(model: nn.Module, batch: Batch) -> Tensor:
    """Call a user's model on a batch, and return its output as a tensor."""
    with wrap_user_errors("The model"):
        output = call_model(model, batch)
    output = output.get("out", output) if isinstance(output, dict) else output  # torchvision's
    if not isinstance(output, Tensor) or output.shape[:1] != batch["y"].shape[:1]:
        given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        raise UsageError(
            "The model should return a tensor with a row for each example, or an object with such "
            f"`.logits`. For {len(batch['y'])} examples it returned {given}."
        )
    return output.double().cpu()


def _guess(output: Tensor, y: Tensor) -> str:
    """`y` holds all validation targets."""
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
        f"{(len(output), *y.shape[1:])}. calibrate takes classification, multilabel, segmentation "
        "and the regression of one number. For anything else, name a task= of your own."
    )


def _refuse_sigmoid(model: nn.Module, validation: StoredBatches) -> None:
    """Logits that stay between 0 and 1 are those of a model that has learned next to nothing.

    So a sigmoid is certain if autograd shows one, or if all outputs lie in that range and span most of it.
    """
    first = next(validation.batches(0, 1))
    with wrap_user_errors("The model"), torch.enable_grad():
        refuse_probabilities(call_model(model, first))
    batches = validation.batches(0, min(validation.examples, _CHECKED_EXAMPLES))
    ends = torch.stack([torch.stack(model_output(model, batch).aminmax()) for batch in batches])
    if 0 <= ends.min() < 0.25 and 0.75 < ends.max() <= 1:
        raise probabilities_error("sigmoid")


def describe(
    model: nn.Module, validation: StoredBatches, task: str | None, classes: Sequence[str] | None
) -> Spec:
    """Work out the task from the model's outputs and the targets.

    The model must be in evaluation mode. A regression with one output has no `noise_std` yet.
    """
    first = next(validation.batches(0, validation.examples))
    inputs = {name: _field(values) for name, values in first.items() if name != "y"}
    spec, y = Arrays(inputs=inputs, as_is=True), first["y"].cpu()
    if task and ":" in task:
        return spec.model_copy(
            update={"classes": classes and list(classes), "target_shape": list(y.shape[1:])}
        )
    output = model_output(model, first)
    if output.ndim <= 2:
        y = torch.cat([batch["y"].cpu() for batch in validation.batches(0, validation.examples)])
    task = task or _guess(output, y)
    width = output.shape[1] if output.ndim > 1 else 1
    if task == "regression":
        if y[0].numel() != 1 or output[0].numel() > 2:
            raise UsageError("A regression has one number as its target, and one output or two.")
        return spec.model_copy(update={"noise_std": 1.0 if width == 1 else None})
    if width > 1 and (output >= 0).all() and (output.sum(1) - 1).abs().max() < 1e-3:
        raise probabilities_error("softmax")
    if ((output >= 0) & (output <= 1)).all():
        _refuse_sigmoid(model, validation)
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
    return spec.model_copy(update=described[task])


def target_reader(spec: Spec) -> Callable[[Tensor], Tensor]:
    """Brings a batch's targets into the form that the built-in tasks take, and checks them."""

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
            if list(y.shape[-2:]) != spec.target_shape:
                raise UsageError("All masks should have one size.")
            y = y.reshape(len(y), *spec.target_shape).double()
            y = y.masked_fill(
                torch.isin(y, y.new_tensor(_UNLABELLED_PIXELS)) & ((y < 0) | (y >= count)), IGNORED
            )
        else:
            y = y.argmax(1) if y[0].numel() > 1 else y.reshape(len(y))
        if len(wrong := y[(y < least) | (y >= count) | (y != y.long())]):
            raise UsageError(
                f"A target is {wrong[0].item():g}, but the model's classes are 0 to {count - 1}."
            )
        return y.long()

    return read


def noise_std(model: nn.Module, validation: StoredBatches, rows: Tensor) -> float:
    """For a regression that predicts no variance: the spread of its errors on these rows."""
    batches = validation.batches(0, validation.examples)
    errors = torch.cat(
        [model_output(model, batch).flatten() - batch["y"].cpu() for batch in batches]
    )
    return max(float(errors[rows].square().mean().sqrt()), 1e-12)
