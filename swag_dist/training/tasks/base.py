"""`Task`: the loss, the predictive distribution and the metrics, in one object."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from swag_dist.errors import UsageError
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.metrics import mean_of
from swag_dist.training.tasks.outputs import call_model, only_tensor


def wrong_output(expected: str, output: Any) -> UsageError:
    """The error for a model whose output has the wrong form."""
    given = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
    return UsageError(f"{expected}, not {given}.")


class Task(ABC):
    """A learning problem: its loss, its predictive distribution and its metrics.

    Subclass this, or `Classification`, `Regression` or `LanguageModel`, and name it as `task: module:Class`. It is
    made with the data's description, `spec`, and then any `task.args`.

    A batch is a dict of tensors: the inputs, and the target `y` except when predicting.
    `statistics` are whatever is right to average over draws, such as probabilities. The methods
    that take `averaged` get that average as (n, m), in float64 on the CPU.

    Attributes:
        training: True while `forward` and `loss` are called for a training step.
    """

    training = False

    packed_for: ClassVar[str | None] = None  # the `spec.task` that it needs, if only one will do
    reliability_axes = ("", "")  # the labels of the two axes of `reliability`
    wide_bytes = 0  # of one example's `statistics`, if they are too large to keep. See `condense`.

    def __init__(self, spec: Spec) -> None:
        if self.packed_for not in (None, spec.task):
            raise UsageError(
                f"The task needs data for {self.packed_for}, but this was packed for {spec.task}. Set "
                f"task=null, or pack with --task {self.packed_for}."
            )
        self.spec = spec

    @property
    def outputs(self) -> int:
        """How many outputs a built-in network gets."""
        return len(self.spec.classes or ()) or torch.Size(self.spec.target_shape).numel()

    @property
    def base_rate(self) -> list[float]:
        # The outputs that suit the training targets if nothing is known of the inputs.
        return [0.0] * self.outputs

    @property
    def gives_guarantees(self) -> bool:
        """Whether validation examples are held out for it: if it defines `nonconformity` or `doubt`."""
        return (
            type(self).nonconformity is not Task.nonconformity or type(self).doubt is not Task.doubt
        )

    @property
    def takes_logits(self) -> bool:
        """Whether its `statistics` are our own, and apply a softmax or a sigmoid to the output."""
        is_ours = type(self).statistics.__module__.startswith("swag_dist.")
        return is_ours and bool(self.spec.classes or self.spec.labels)

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Call `model(x)`, or with named inputs `model(**inputs)`, and take any `logits`, or a tuple's only item.

        Losses beside the logits, such as `aux_loss`, are added to the task's own in training. An override may
        replace the batch's entries, as mixup does, and `loss` then gets the new ones.
        """
        output = call_model(model, self.spec.model_inputs(batch))
        is_built_in = type(self).__module__.startswith(
            "swag_dist."
        )  # a user's may expect the whole
        return only_tensor(output) if is_built_in else output

    @abstractmethod
    def loss(self, output: Any, batch: Batch) -> Tensor | Mapping[str, Tensor]:
        """The mean loss over the batch, or its terms by name, which are added up and each logged."""

    @abstractmethod
    def statistics(self, output: Any) -> Tensor:
        """What one draw predicts: (n, m)."""

    def mix_outputs(self, outputs: Tensor) -> Tensor:
        """Turn the `outputs` (n, members, m) of a built-in network's members into one output for each example."""
        return outputs.mean(1)

    def constant_statistics(self, targets: Tensor, weights: Tensor) -> Tensor:
        """The best `statistics` that ignore the inputs: (1, m). `weights` (n,) are the targets', with a mean of 1.

        A task that defines it gets the method `base_rate`.
        """
        raise NotImplementedError

    def condense(self, averaged: Tensor, batch: Batch) -> Tensor:
        """With `wide_bytes`, reduces a batch's averaged `statistics` to what is kept: (n, m), float64.

        It runs on the model's device, and its result is the `averaged` of the other methods.
        """
        return averaged

    @abstractmethod
    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """Each example's negative log-likelihood: (n,)."""

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        """The few numbers that evaluation keeps of each example: (n,) each, with `nll` among them."""
        return {"nll": self.nll(averaged, targets)}

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        """A split's metrics, from the `example_scores` of all its examples, and any `weight` of each."""
        return {"nll": mean_of(scores["nll"], scores.get("weight"))}

    def metrics(self, averaged: Tensor, targets: Tensor) -> dict[str, float]:
        """Compute a split's metrics from whole predictions, by `example_scores` and `metrics_from_scores`.

        Overriding this instead also works, but then a whole split's predictions stay in memory.
        """
        return self.metrics_from_scores(self.example_scores(averaged, targets))

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Widen (above 1) or sharpen the prediction. By default there is nothing to calibrate."""
        return averaged

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor] | None:
        """The data and the model uncertainty, which add up to the total: (n,) each."""
        return None

    def doubt(self, averaged: Tensor) -> Tensor | None:
        """An uncertainty score that ranks predictions for review: (n,), high where the `error` of `example_scores`
        is likely.
        """
        return None

    def predicted_class(self, averaged: Tensor) -> Tensor | None:
        """Each example's likeliest class, if it has one: (n,). Review then looks at each class."""
        return None

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        """The mean loss of a student against one draw's `statistics` (n, m), linear in the latter."""
        raise UsageError(f"The task {type(self).__name__} defines no distillation_loss.")

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor | None:
        """The score for conformal prediction: (n,), high where the target was unexpected."""
        return None

    def region_size(self, averaged: Tensor, threshold: float) -> Tensor | None:
        """The size of each example's conformal set or interval: (n,)."""
        return None

    def quantiles(self, averaged: Tensor, levels: Sequence[float]) -> dict[str, Any]:
        """The columns that `predict --quantile` adds."""
        raise UsageError("--quantile needs a run that predicts numbers.")

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor] | None:
        """Points of (stated, observed) probability, which lie on the diagonal if calibrated."""
        return None

    def reliability(self, averaged: Tensor, targets: Tensor) -> tuple[Tensor, Tensor] | None:
        """The points of `reliability_from_scores`, from whole predictions. Overriding it keeps those in memory, as
        for `metrics`.
        """
        return self.reliability_from_scores(self.example_scores(averaged, targets))

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        """What `predict` gives for each example, besides the uncertainties."""
        return {f"output_{i}": column.numpy() for i, column in enumerate(averaged.unbind(1))}

    def exported(self, averaged: Tensor, threshold: float | None) -> dict[str, Tensor]:
        """The `columns` as tensors, for `export`. `probabilities` stands for a column of each class."""
        raise UsageError(
            f"The task {type(self).__name__} can't be exported, as it doesn't define `exported`."
        )
