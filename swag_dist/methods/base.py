"""`Method`: one way of predicting, which gets a row in the results.

To add one, put a file with a subclass in this folder, or in `baselines/` if users should have to
ask for it. It then appears in the results, the report and `predict`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from swag_dist.config.load import change
from swag_dist.config.schema import Config
from swag_dist.data.index import Dataset
from swag_dist.inference.calibration import TemperatureFit
from swag_dist.inference.ensemble import Ensemble
from swag_dist.tasks.base import Task

if TYPE_CHECKING:
    from swag_dist.methods.context import FitContext


# For a training of other length that fits no posterior, these keep the config valid.
WITHOUT_COLLECTING = {"swag.start_epoch": 0, "swag.unit": "step", "swag.every": 1}


@dataclass(frozen=True)
class Training:
    """An extra training that a method needs: the run's own, with some settings changed.

    Methods that name the same training share it.
    """

    name: str
    changes: Mapping[str, Any]  # by dotted key
    collects: bool = False  # whether it fits a posterior, or only its last weights are needed

    def config(self, base: Config) -> Config:
        return change(base, {"swag.chains": 1, "swag.validate_mean": False, **self.changes})

    def tuned(self, base: Config, baseline: str) -> "Training":
        """With the epochs and the rate that the config gives this baseline, if any."""
        changes, epochs = dict(self.changes), base.baselines.epochs.get(baseline)
        if epochs:
            changes["train.epochs"] = epochs
            start = {"swag.start_epoch": base.start_epoch * epochs // base.train.epochs}
            changes |= start if self.collects else WITHOUT_COLLECTING
        if rate := base.baselines.lr.get(baseline):
            changes["train.lr"] = rate
        return replace(self, changes=changes)


@dataclass(frozen=True)
class Fitted:
    """What a method returns: an ensemble, its calibration, and what it learned on the way."""

    ensemble: Ensemble
    calibration: TemperatureFit | None = None
    chosen: dict[str, float] = field(default_factory=dict)  # settings that validation data chose
    keeps_draws: bool = True  # False if calibration fell back to the mean alone
    splits_uncertainty: bool = True  # False if its data and model parts would mean nothing
    extra_epochs: int = 0  # of a training inside `fit`, which count towards its cost
    extra_seconds: float = 0.0
    caveats: Sequence[str] = ()  # what a user of its predictions must be told
    advice: Sequence[str] = ()  # what to try next
    # Lines for the report's plots of validation NLL, as {setting: {label: points}}.
    curves: dict[str, dict[str, list[dict[str, float]]]] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)

    @property
    def temperature(self) -> float:
        return self.calibration.temperature if self.calibration else 1.0


class Method(ABC):
    """Says which trainings it needs, checks its settings, and fits itself on validation data."""

    name: ClassVar[str]
    position: ClassVar[int] = 1000  # of its row, and of its turn to be evaluated
    needs_validation: ClassVar[bool] = False  # it is left out of a run without validation data
    essential: ClassVar[bool] = False  # if it fails, the job does. Otherwise only its row is lost.
    predicts: ClassVar[bool] = True  # it is stored, so that `predict --method` can use it
    cheap_baseline: ClassVar[bool] = False  # the verdict may compare against it
    annealed: ClassVar[bool] = False  # ordinary training. The verdict says if it had none.
    plotted: ClassVar[bool] = False  # the report's plots show it, beside the verdict's two methods
    # `predict` uses by default the method with the highest preference. Validation data breaks ties.
    preference: ClassVar[int] = 0
    also_runs: ClassVar[Sequence[str]] = ()  # other files of `baselines/` that come with it

    def __init__(self, config: Config) -> None:
        self.config = config

    def applies(self) -> bool:
        """Whether it makes sense with this config."""
        return True

    def check(self, dataset: Dataset, task: Task) -> None:  # noqa: B027
        """Raise UsageError, before any training, if it can't work with these settings or data."""

    def trainings(self) -> Sequence[Training]:
        """The trainings that it is made from. None means the run's own."""
        return ()

    @abstractmethod
    def fit(self, context: "FitContext") -> Fitted:
        """Called on every rank, once the trainings have finished."""
