"""`Method`: one way of predicting, which gets a row in the results.

To add one, put a file with a subclass in this folder, or in `baselines/` if users should have to
ask for it. It then appears in the results, the report and `predict`.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from torch import nn

from swag_dist.core.store.run import RunFolder
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.methods.context import FitContext, Fitted, TrainedJob
from swag_dist.training.config.load import change
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.tasks.base import Task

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
        plain = {"swag.validate_mean": False, "train.stop_early": False}
        changes = {"swag.chains": base.swag.chains if base.folds else 1, **plain, **self.changes}
        if base.train.has_own_schedule and changes.get("train.schedule") == "annealed":
            del changes["train.schedule"]  # ordinary training is then the user's own
        if changes.get("train.optimizer", base.train.optimizer) != base.train.optimizer:
            changes["train.optimizer_args"] = {}
        return change(base, changes)

    def folder(self, run: RunFolder) -> RunFolder:
        return run.baseline(self.name, self.changes)

    def tuned(self, base: Config, baseline: str) -> "Training":
        """Return it with the epochs and the learning rate that the config gives this baseline, if any."""
        changes, epochs = dict(self.changes), base.baselines.epochs.get(baseline)
        if epochs:
            changes["train.epochs"] = epochs
            start = {"swag.start_epoch": base.start_epoch * epochs // base.train.epochs}
            changes |= start if self.collects else WITHOUT_COLLECTING
        if rate := base.baselines.lr.get(baseline):
            changes["train.lr"] = rate
        return replace(self, changes=changes)


class Method(ABC):
    """One way of predicting, which gets a row in the results.

    It says which trainings it needs, checks its settings, and fits itself on validation data.
    """

    name: ClassVar[str]
    position: ClassVar[int] = 1000  # of its row, and of its turn to be evaluated
    needs_validation: ClassVar[bool] = False  # it is left out of a run without validation data
    essential: ClassVar[bool] = False  # if it fails, the job does. Otherwise only its row is lost.
    predicts: ClassVar[bool] = True  # it is stored, so that `predict --method` can use it
    cheap_baseline: ClassVar[bool] = False  # the verdict may compare against it
    annealed: ClassVar[bool] = False  # ordinary training. The verdict says if it had none.
    # Ranks the forms of SWAG for `registry.shipped_method`: calibrated 3, mixture 2, plain 1.
    preference: ClassVar[int] = 0
    is_fallback: ClassVar[bool] = False  # it is the default instead, if it `replaces` SWAG
    uses_trees: ClassVar[bool] = False  # so what it gains is not SWAG's doing
    mixture: ClassVar[bool] = False  # it predicts with all chains
    rival: ClassVar[bool] = False  # no neural network. The verdict always says how it compares.
    # The method that it improves on, and by what. The summary follows these to credit each step.
    builds_on: ClassVar[tuple[str, str] | None] = None
    also_runs: ClassVar[Sequence[str]] = ()  # other files of `baselines/` that come with it

    def __init__(self, settings: EvaluateConfig, chains: int) -> None:
        self.settings, self.chains = settings, chains

    def applies(self) -> bool:
        """Whether it makes sense with these settings."""
        return True

    def suits(self, task: Task) -> bool:
        """Whether it suits the data and the task. If not, it is left out without a word."""
        return True

    def check(self, task: Task, has_validation: bool) -> None:  # noqa: B027
        """Raise UsageError, before any training, if it can't work with these settings or data."""

    def trainings(self) -> Sequence[Training]:
        """The trainings that it is made from. With none, it is made from the run's own."""
        return ()

    @abstractmethod
    def fit(self, context: FitContext) -> Fitted:
        """Build and calibrate its ensemble. It is called on every rank, once the trainings have finished."""

    def replaces(self, context: FitContext, default: Fitted) -> bool:
        """Whether a fallback should be the default, in place of the one so far: if its validation NLL is lower."""
        ours, theirs = self.fitted(context).calibration, default.calibration
        is_lower = ours and (theirs is None or ours.losses.sum() < theirs.losses.sum())
        return context.agree(bool(is_lower))

    def fitted(self, context: FitContext) -> Fitted:
        """Fit it, once however many others build on it."""
        if self.name not in context.fits:
            context.fits[self.name] = self.fit(context)
        return context.fits[self.name]


class JobMethod(Method):
    """A method that needs a job's config, data or further trainings, and so isn't in `calibrate`."""

    def __init__(self, config: Config) -> None:
        super().__init__(config.evaluate, config.swag.chains)
        self.config = config

    @staticmethod
    def job(context: FitContext) -> TrainedJob:
        assert context.job is not None
        return context.job

    def networks(self, context: FitContext, model: nn.Module | None = None) -> Ensemble:
        """The networks that its trainings ended with."""
        folders = [training.folder(context.run) for training in self.trainings()]
        return self.job(context).last_weights(folders, model)
