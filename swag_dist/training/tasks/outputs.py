"""Calls a user's model, so that nothing in its output is lost or misread."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from swag_dist.errors import UsageError
from swag_dist.training.data.batch import Batch

_found_losses: ContextVar[list[Tensor] | None] = ContextVar("auxiliary losses", default=None)
_SQUASHING = {"SigmoidBackward": "sigmoid", "SoftmaxBackward": "softmax"}
_RESHAPING = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Select",
    "ToCopy",
    "Clone",
    "Clamp",
)


@contextmanager
def auxiliary_losses() -> Iterator[list[Tensor]]:
    """Collect the losses that `call_model` finds beside a model's logits."""
    token = _found_losses.set(found := list[Tensor]())
    try:
        yield found
    finally:
        _found_losses.reset(token)


def _losses_in(output: Any, model: nn.Module) -> Iterator[Tensor]:
    """Yield the losses in a model's output, such as `aux_loss`. One named `loss` is their total, and stands alone."""
    fields = (
        output._asdict() if isinstance(output, tuple) and hasattr(output, "_asdict") else output
    )
    fields = fields if isinstance(fields, Mapping) else getattr(output, "__dict__", {})
    losses = {
        name: value.float().mean()
        for name, value in fields.items()
        if "loss" in str(name).split("_") and isinstance(value, Tensor) and value.requires_grad
    }
    # transformers returns a mixture of experts' loss without its factor.
    settings = getattr(getattr(model, "module", model), "config", None)
    if "aux_loss" in losses:
        losses["aux_loss"] = losses["aux_loss"] * getattr(settings, "router_aux_loss_coef", 1)
    yield from [losses["loss"]] if "loss" in losses else losses.values()


def call_model(model: nn.Module, batch: Batch) -> Any:
    """Call `model(x)`, or `model(**inputs)`, and take any `logits`, or a tuple's only item."""
    inputs = {name: values for name, values in batch.items() if name != "y"}
    output = model(inputs["x"]) if list(inputs) == ["x"] else model(**inputs)
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", None)
    if logits is None:
        return output[0] if isinstance(output, tuple | list) and len(output) == 1 else output
    if (found := _found_losses.get()) is not None:
        found += _losses_in(output, model)
    return logits


def only_tensor(output: Any) -> Any:
    """Unwrap a tuple or a dict that holds just one tensor, such as `(logits, None)`."""
    parts = (
        output.values()
        if isinstance(output, Mapping)
        else output
        if isinstance(output, tuple | list)
        else ()
    )
    given = [part for part in parts if part is not None]
    return given[0] if len(given) == 1 and isinstance(given[0], Tensor) else output


def probabilities_error(squashing: str) -> UsageError:
    """The error for a model that returns probabilities in place of logits."""
    return UsageError(
        f"The model returns probabilities, but should return logits. Leave its {squashing} out."
    )


def refuse_probabilities(output: Any) -> None:
    """Raise if autograd shows that the `output` comes straight from a sigmoid or a softmax."""
    node = getattr(output, "grad_fn", None)
    while node is not None:
        kind = node.name().rstrip("0123456789")
        if kind in _SQUASHING:
            raise probabilities_error(_SQUASHING[kind])
        node = node.next_functions[0][0] if kind.startswith(_RESHAPING) else None
