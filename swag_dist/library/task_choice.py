"""Works out the task from what the model returns and what the targets are."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from swag_dist.errors import UsageError
from swag_dist.library.batches import StoredBatches
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.kinds.arrays import Arrays
from swag_dist.training.data.spec import Spec
from swag_dist.training.data.targets import field_of, guess_task, target_fields
from swag_dist.training.tasks.outputs import call_model, probabilities_error, refuse_probabilities
from swag_dist.user_code import wrap_user_errors

_CHECKED_EXAMPLES = 1024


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
    inputs = {name: field_of(values) for name, values in first.items() if name != "y"}
    spec, y = Arrays(inputs=inputs, as_is=True), first["y"].cpu()
    if task and ":" in task:
        return spec.model_copy(
            update={"classes": classes and list(classes), "target_shape": list(y.shape[1:])}
        )
    output = model_output(model, first)
    if output.ndim <= 2:
        y = torch.cat([batch["y"].cpu() for batch in validation.batches(0, validation.examples)])
    task = task or guess_task(output, y)
    width = output.shape[1] if output.ndim > 1 else 1
    if task == "regression":
        return spec.model_copy(update=target_fields(task, output, y, classes))
    if width > 1 and (output >= 0).all() and (output.sum(1) - 1).abs().max() < 1e-3:
        raise probabilities_error("softmax")
    if ((output >= 0) & (output <= 1)).all():
        _refuse_sigmoid(model, validation)
    return spec.model_copy(update=target_fields(task, output, y, classes))


def noise_std(model: nn.Module, validation: StoredBatches, rows: Tensor) -> float:
    """For a regression that predicts no variance: the spread of its errors on these rows."""
    batches = validation.batches(0, validation.examples)
    errors = torch.cat(
        [model_output(model, batch).flatten() - batch["y"].cpu() for batch in batches]
    )
    return max(float(errors[rows].square().mean().sqrt()), 1e-12)
