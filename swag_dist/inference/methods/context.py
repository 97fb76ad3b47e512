"""What a method has to work with, and what it returns."""

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Self, TypeVar

from torch import nn

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.posterior.shards import Stored
from swag_dist.core.store.checkpoint import read_last, read_state
from swag_dist.core.store.predictor import EnsembleRecord, Recipe
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.inference.calibration.conformal import least_examples
from swag_dist.inference.calibration.temperature import (
    Temperature,
    TemperatureFit,
    fit_temperature,
    split_validation,
    steepest_fit,
)
from swag_dist.inference.ensembles.draws import PosteriorDraws, ShardedPosterior
from swag_dist.inference.ensembles.ensemble import Ensemble, TrainedNetworks
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.inference.ensembles.splits import SplitScorer
from swag_dist.inference.ensembles.storing import store_ensemble
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.data.corrupted import CORRUPTED, CorruptedSplit, chosen_corruptions
from swag_dist.training.data.module import DataModule, Split
from swag_dist.training.models.build import initial_seed, place_model
from swag_dist.training.models.sharding import Sharding
from swag_dist.training.reporter import Reporter
from swag_dist.training.tasks.base import Task

T = TypeVar("T")


SHIFT = "shift_"  # the split shift_0.5 is the test set with noise of that standard deviation


_PROGRESS_STEPS = 1000


@dataclass(frozen=True)
class Fitted:
    """What a method returns: an ensemble, its calibration, and what it learned on the way."""

    ensemble: Ensemble
    calibration: TemperatureFit | None = None
    chosen: dict[str, float] = field(default_factory=dict)  # settings that validation data chose
    keeps_draws: bool = True  # False if calibration fell back to the mean alone
    splits_uncertainty: bool = True  # False if its data and model parts would mean nothing
    was_trained: bool = True  # by this run, whose cost it then has
    is_worth_storing: bool = True  # if not, it is stored only as the default
    extra_epochs: int = 0  # of a training inside `fit`, which count towards its cost
    extra_seconds: float = 0.0
    caveats: Sequence[str] = ()  # what a user of its predictions must be told
    # Lines for the report's plots of validation NLL, as {setting: {label: points}}.
    curves: dict[str, dict[str, list[dict[str, float]]]] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)

    @property
    def temperature(self) -> Temperature:
        return self.calibration.applied if self.calibration else Temperature()


def conformal_level(settings: EvaluateConfig, task: Task) -> float | None:
    """The level of the conformal regions, or None if no validation examples are held out for guarantees."""
    return settings.conformal_level if task.gives_guarantees else None


def split_scorer(
    task: Task,
    model: nn.Module,
    splits: Mapping[str, Split],
    settings: EvaluateConfig,
    refresh: Callable[[nn.Module], None] | None = None,
) -> SplitScorer:
    """Make the scorer of these `splits`, which begin with `validation` if there is one.

    `refresh` recomputes a draw's BatchNorm statistics.
    """
    first, budget = next(iter(splits.values())), settings.memory_mb * 2**20
    level = conformal_level(settings, task) if "validation" in splits else None
    least = least_examples(level) if level else None
    rows = split_validation(first.examples, least, settings.seed, first.metadata.get("groups"))
    if "folds" in first.metadata:
        rows = rows.for_folds(first.examples)
    return SplitScorer(Scorer(task, refresh, budget), splits, rows, model, budget)


class TrainedJob:
    """What a job has and `calibrate` lacks: a config, the training data, and checkpoints."""

    def __init__(self, data: DataModule, task: Task, run: RunFolder, world: Axis) -> None:
        self.data, self.config, self._task, self._run, self._world = (
            data,
            data.config,
            task,
            run,
            world,
        )
        self.model = self.build_model(self.config.model)
        self.posterior = ShardedPosterior(Snapshot.open(run.posterior), self.model, world)
        self._networks: dict[object, Ensemble] = {}

    def build_model(self, settings: ModelConfig) -> nn.Module:
        sharding = Sharding.of(self.config, Mesh.single(self._world), trains=False)
        return place_model(
            settings, self._task, initial_seed(self.config), self.data.device, sharding
        )

    def last_weights(self, runs: Sequence[RunFolder], model: nn.Module | None = None) -> Ensemble:
        """The networks that these trainings ended with. The same ones give the same object."""

        def read(run: RunFolder, chain: int = 0) -> dict[str, Stored]:
            return read_state(run.checkpoints, read_last(run.checkpoints), chain)["model"]

        network, readers = (
            self.model if model is None else model,
            [partial(read, run) for run in runs],
        )
        made = TrainedNetworks(network, readers, self.posterior.world)
        return self._networks.setdefault((*runs, model), made)

    def _measure_noise(self, scored: SplitScorer) -> None:
        """Give a regression that predicts no variance the spread of the SWA weights' validation errors."""
        mean = PosteriorDraws(
            self.posterior, Recipe(mixture=False, scale=0.0, rank=0, draws=1, seed=0)
        )
        averaged, targets = scored.fitting_examples(mean)
        spread = max(float((averaged[:, 0] - targets).square().mean().sqrt()), 1e-12)
        noise_std = self._world.all_gather_object(spread)[0]
        self._task.spec = self._task.spec.model_copy(update={"noise_std": noise_std})

    def context(
        self, reporter: Reporter, scored_splits: Sequence[str] = ("validation", "test", "ood")
    ) -> "FitContext":
        """Make what the methods are fitted in. They see only those `scored_splits` that the data has."""
        data, settings, task = self.data, self.config.evaluate, self._task
        names = [name for name in scored_splits if name in data.sizes]
        splits: dict[str, Split] = {name: data.ordered(name) for name in names}
        if "test" in splits:
            for size in settings.noise_sizes:
                splits[f"{SHIFT}{size:g}"] = data.ordered("test", noise_std=size)
            corruptions, examples_each = chosen_corruptions(data)
            if corruptions:
                splits[CORRUPTED] = CorruptedSplit(
                    splits["test"], data.spec, corruptions, examples_each, settings.seed
                )
        refresh = partial(data.refresh_batchnorm, forward=task.forward)
        if task.spec.noise_std and "validation" in splits:
            self._measure_noise(split_scorer(task, self.model, splits, settings, refresh))
        scored = split_scorer(task, self.model, splits, settings, refresh)
        last = self.last_weights([self._run])
        return FitContext(
            self.posterior, last, scored, settings, self._run, self._world, reporter, self
        )


@dataclass
class FitContext:
    """A trained model, on this rank. Create it, and call its methods, on every rank."""

    posterior: ShardedPosterior
    last_iterate: Ensemble  # the weights that training ended with
    splits: SplitScorer  # scores an ensemble. A method may fit only on its `fitting_examples`.
    settings: EvaluateConfig
    run: RunFolder
    world: Axis
    reporter: Reporter
    job: TrainedJob | None = None

    def __post_init__(self) -> None:
        self.model = self.last_iterate.model  # which all ensembles of its form share
        self.scorer, self.task = self.splits.scorer, self.splits.scorer.task
        self.has_validation = self.splits.has_validation
        self.out_of_fold = self.splits.rows.overlap
        self.fits: dict[str, Fitted] = {}  # by method
        self._draws: dict[Recipe, Ensemble] = {}
        self._stored: dict[Ensemble, EnsembleRecord] = {}

    def with_settings(self, settings: EvaluateConfig) -> Self:
        """Return the context with other scales, ranks or numbers of draws. Averages that both need are made once."""
        other = copy.copy(self)
        other.settings, other.fits = settings, {}
        return other

    def announce(self, stage: str) -> None:
        """Name what the user's progress bar shows from now on."""

        def progress(share_done: float) -> None:
            self.reporter.progress(stage, int(share_done * _PROGRESS_STEPS), _PROGRESS_STEPS)

        self.splits.progress = progress
        progress(0)

    def agree(self, value: T) -> T:
        """Return the first rank's value. Machines round differently, and ranks must choose alike."""
        return self.world.all_gather_object(value)[0]

    def recipe(self, scale: float, *, mixture: bool = False, rank: int | None = None) -> Recipe:
        """The run's draws at this scale. At scale 0 all are the mean, so one a chain is enough."""
        if scale == 0:
            draws = self.posterior.chains if mixture else 1
            return Recipe(mixture=mixture, scale=0.0, rank=0, draws=draws, seed=0)
        return Recipe(
            mixture=mixture,
            scale=scale,
            rank=self.settings.rank if rank is None else rank,
            draws=self.settings.num_samples,
            seed=self.settings.seed,
        )

    def draws(self, scale: float, *, mixture: bool = False, rank: int | None = None) -> Ensemble:
        """Return the ensemble of draws at a scale. Methods with the same draws get the same object, so its
        averages are reused.
        """
        recipe = self.recipe(scale, mixture=mixture, rank=rank)
        if recipe not in self._draws:
            self._draws[recipe] = PosteriorDraws(self.posterior, recipe)
        return self._draws[recipe]

    def store(self, ensemble: Ensemble) -> EnsembleRecord:
        """Write an ensemble for `predict`, once however many methods use it."""
        if ensemble not in self._stored:
            folder = self.run.pending.predictor
            self._stored[ensemble] = store_ensemble(
                ensemble, folder, self.scorer.refresh, self.store
            )
        return self._stored[ensemble]

    def validation_nll(self, ensemble: Ensemble, temperature: float = 1.0) -> float:
        sample = self.splits.sample(ensemble)
        tempered = self.task.temper(sample.statistics, temperature)
        return float(self.task.nll(tempered, sample.targets).mean())

    def fit_temperature(self, ensemble: Ensemble) -> TemperatureFit:
        def compute() -> TemperatureFit:
            examples = self.splits.fitting_examples(ensemble)
            return fit_temperature(self.task, *examples, self.splits.fitting_weights)

        fit = self.splits.once(ensemble, "validation", "temperature", compute)
        return replace(fit, temperature=self.agree(fit.temperature))

    def fit_rising_temperature(self, ensemble: Ensemble) -> TemperatureFit:
        """Fit a temperature that rises with the members' disagreement, where that can be calibrated.

        Out of fold it can't: one chain predicts each example, and disagrees less than their mixture will.
        """
        if self.out_of_fold or ensemble.size == 1:
            return self.fit_temperature(ensemble)
        examples = self.splits.fitting_examples(ensemble)
        fit = steepest_fit(self.task, *examples, self.splits.fitting_weights)
        temperature, slope = self.agree((fit.temperature, fit.slope))
        return replace(fit, temperature=temperature, slope=slope)

    def tempered(self, ensemble: Ensemble) -> Fitted:
        """The ensemble with a fitted temperature."""
        self.splits.sample(ensemble, final=True)
        return Fitted(ensemble, self.fit_temperature(ensemble))
