"""`Target`: what is predicted."""

import math

from pydantic import BaseModel, ConfigDict

from swag_dist.training.data.target_grid import TargetGrid


class Target(BaseModel):
    """What is predicted. The task follows from it, whatever the inputs are."""

    model_config = ConfigDict(frozen=True)

    target: str = "y"
    targets: list[str] | None = None  # a table's target columns
    target_shape: list[int] = []
    # For classes:
    classes: list[str] | None = None
    positive: int = 1  # of two classes, the one that precision and recall are about
    labels: list[str] | None = None  # for `multilabel`, whose target marks each with 0 or 1
    vocabulary: int | None = None  # for `language_model`, whose target is each next token
    shares: list[float] = []  # of each class among the training examples
    # For numbers:
    grid: TargetGrid | None = None  # if so, a whole distribution is predicted, and no Gaussian
    target_mean: float = 0
    target_std: float = 1
    target_means: list[float] = []  # of each number, where a target has several
    target_stds: list[float] = []
    target_units: list[str] = []
    log_target: bool = False  # the model predicts the logarithm, and those moments are of it
    tempered_mean: bool = False  # with `log_target`, a temperature moves the target's mean too
    noise_std: float | None = None  # of the target, for a model that predicts no variance

    # For a user's task on their own Datasets:
    keeps_targets: bool = False  # it is none of the built-in kinds, so it scores them as they come
    has_own_loss: bool = False  # which gets them as they come, and all else that a batch holds

    @property
    def task(self) -> str:
        """The built-in task for such a target."""
        if self.vocabulary:
            return "language_model"
        if self.classes:
            return "segmentation" if len(self.target_shape) == 2 else "classification"
        return "multilabel" if self.labels else "regression"

    @property
    def target_names(self) -> list[str]:
        return self.targets or [self.target]

    @property
    def places(self) -> int:
        """For how many places of an example the model predicts: 1, except for pixels and tokens."""
        return math.prod(self.target_shape) if self.classes or self.vocabulary else 1
