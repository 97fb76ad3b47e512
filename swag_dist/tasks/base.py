"""`Task`: the loss, the predictive distribution and the metrics, in one object."""

from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.data.index import Spec
from swag_dist.data.preprocess import Batch


class Task(ABC):
    """Subclass this, or `Classification` or `Regression`, and name it as `task: module:Class`.

    A batch is a dict of tensors: the inputs, and the target `y` except when predicting.
    `statistics` are whatever is right to average over draws, such as probabilities. The methods
    that take `averaged` get that average as (n, m), in float64 on the CPU.
    """

    reliability_axes = ("", "")  # the labels of the two axes of `reliability`

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    @property
    def outputs(self) -> int:
        """How many outputs a built-in network gets."""
        return len(self.spec.classes or ()) or torch.Size(self.spec.target_shape).numel()

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call `model(x)`, or with named inputs `model(**inputs)`, and take any `logits`."""
        if self.spec.kind == "fields":
            output = model(**{name: values for name, values in batch.items() if name != "y"})
        else:
            output = model(batch["x"])
        if isinstance(output, dict) and "logits" in output:
            return output["logits"]
        return getattr(output, "logits", output)

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> Tensor:
        """The mean loss over the batch."""

    @abstractmethod
    def statistics(self, output: Any) -> Tensor:
        """What one draw predicts: (n, m)."""

    @abstractmethod
    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """Each example's negative log-likelihood: (n,)."""

    def metrics(self, averaged: Tensor, targets: Tensor) -> dict[str, float]:
        return {"nll": float(self.nll(averaged, targets).mean())}

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Widen (above 1) or sharpen the prediction. By default there is nothing to calibrate."""
        return averaged

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor] | None:
        """The data and the model uncertainty, which add up to the total: (n,) each."""
        return None

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor | None:
        """The score for conformal prediction: (n,), high where the target was unexpected."""
        return None

    def region_size(self, averaged: Tensor, threshold: float) -> Tensor | None:
        """The size of each example's conformal set or interval: (n,)."""
        return None

    def reliability(self, averaged: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """Points of (stated, observed) probability, which lie on the diagonal if calibrated."""
        return None

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        """What `predict` gives for each example, besides the uncertainties."""
        return {f"output_{i}": column.numpy() for i, column in enumerate(averaged.unbind(1))}
