"""`FitContext`: what a method has to work with."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Self, TypeVar

from torch import nn

from swag_dist.config.schema import EvaluateConfig, ModelConfig
from swag_dist.data.run_data import RunData
from swag_dist.distributed.mesh import Axis, Mesh
from swag_dist.inference.calibration import TemperatureFit, fit_temperature, split_validation
from swag_dist.inference.conformal import least_examples
from swag_dist.inference.ensemble import Ensemble, TrainedNetworks
from swag_dist.inference.posterior import PosteriorDraws, ShardedPosterior
from swag_dist.inference.scorer import Scorer
from swag_dist.inference.splits import Split, SplitScorer
from swag_dist.inference.stored import store_ensemble
from swag_dist.methods.base import Fitted, Method, Training
from swag_dist.models.build import initial_seed
from swag_dist.models.placing import place_model
from swag_dist.models.sharding import Sharding
from swag_dist.posterior.shards import Stored
from swag_dist.store.checkpoint import read_last, read_state
from swag_dist.store.predictor import EnsembleRecord, Recipe
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot
from swag_dist.tasks.base import Task
from swag_dist.training.reporter import Reporter

T = TypeVar("T")

SHIFT = "shift_"  # the split shift_0.5 is the test set with noise of that standard deviation
_PROGRESS_STEPS = 1000


class FitContext:
    """A trained run, on this rank. Create it, and call its methods, on every rank.

    Attributes:
        model: the run's network, which all ensembles of that form share.
        posterior: the run's stored posterior.
        splits: scores an ensemble. A method may fit only on `splits.fitting_examples`.
    """

    def __init__(
        self, data: RunData, task: Task, run: RunFolder, world: Axis, reporter: Reporter
    ) -> None:
        self.data, self.task, self.run, self.world, self.reporter = data, task, run, world, reporter
        self.config, self.settings = data.config, data.config.evaluate
        self.model = self.build_model(self.config.model)
        self.posterior = ShardedPosterior(Snapshot.open(run.posterior), self.model, world)
        self.has_validation = "validation" in data.dataset.splits

        splits: dict[str, Split] = {}
        for name in ("validation", "test", "ood"):
            if name in data.dataset.splits:
                splits[name] = self.split(name)
        for size in self.settings.shift if "test" in splits else ():
            splits[f"{SHIFT}{size:g}"] = data.ordered("test", noise_std=size)
        level = (
            self.settings.conformal_level
            if self.has_validation and not task.spec.has_many_targets
            else None
        )
        rows = split_validation(
            next(iter(splits.values())).examples,
            least_examples(level) if level else None,
            self.settings.seed,
            data.dataset.splits[next(iter(splits))].groups,
        )
        memory_bytes = self.settings.memory_mb * 2**20
        self.scorer = Scorer(
            task, partial(data.refresh_batchnorm, forward=task.forward), memory_bytes
        )
        groups = data.dataset.splits["test" if "test" in splits else "validation"].groups
        self.splits = SplitScorer(self.scorer, splits, rows, self.model, memory_bytes, groups)
        self._ensembles: dict[object, Ensemble] = {}
        self._fitted: dict[str, Fitted] = {}
        self._stored: dict[Ensemble, EnsembleRecord] = {}

    def with_settings(self, settings: EvaluateConfig) -> Self:
        """For other scales, ranks or numbers of draws. Averages that both need are made once."""
        other = copy.copy(self)
        other.config = self.config.model_copy(update={"evaluate": settings})
        other.settings, other._fitted = settings, {}
        return other

    def split(self, name: str) -> Split:
        return self.data.ordered(name)

    def training_seconds(self, runs: Sequence[RunFolder]) -> float | None:
        """What these trainings took together, if that is known."""
        return sum(read_last(run.checkpoints)["seconds"] for run in runs)

    def health(self) -> dict[str, Any]:
        """The diagnostics of the run's posterior."""
        return self.world.first(lambda: read_last(self.run.checkpoints)["diagnostics"] or {})

    def announce(self, stage: str) -> None:
        """Name what the user's progress bar shows from now on."""

        def progress(share_done: float) -> None:
            self.reporter.progress(stage, int(share_done * _PROGRESS_STEPS), _PROGRESS_STEPS)

        self.splits.progress = progress
        progress(0)

    def agree(self, value: T) -> T:
        """The first rank's value. Machines round differently, and ranks must choose alike."""
        return self.world.gather(value)[0]

    def build_model(self, settings: ModelConfig) -> nn.Module:
        sharding = Sharding.of(self.config, Mesh.single(self.world), trains=False)
        return place_model(
            settings, self.task, initial_seed(self.config), self.data.device, sharding
        )

    def folder_of(self, training: Training) -> RunFolder:
        return self.run.baseline(training.name, training.changes)

    def _shared(self, key: object, make: Callable[[], Ensemble]) -> Ensemble:
        """Methods with the same members get the same object, so that its averages are reused."""
        if key not in self._ensembles:
            self._ensembles[key] = make()
        return self._ensembles[key]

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
        recipe = self.recipe(scale, mixture=mixture, rank=rank)
        return self._shared(recipe, partial(PosteriorDraws, self.posterior, recipe))

    def last_weights(self, runs: Sequence[RunFolder], model: nn.Module | None = None) -> Ensemble:
        """The networks that these trainings ended with."""

        def read(run: RunFolder) -> dict[str, Stored]:
            return read_state(run.checkpoints, read_last(run.checkpoints), 0)["model"]

        readers = [partial(read, run) for run in runs]
        network = self.model if model is None else model
        make = partial(TrainedNetworks, network, readers, self.posterior.world)
        return self._shared((*runs, model), make)

    def fitted(self, method: Method) -> Fitted:
        """Fit a method, once however many others build on it."""
        if method.name not in self._fitted:
            self._fitted[method.name] = method.fit(self)
        return self._fitted[method.name]

    def store(self, ensemble: Ensemble) -> EnsembleRecord:
        """Write it for `predict`, once however many methods use it."""
        if ensemble not in self._stored:
            folder = self.run.pending.predictor
            self._stored[ensemble] = store_ensemble(ensemble, folder, self.scorer.refresh)
        return self._stored[ensemble]

    def validation_nll(self, ensemble: Ensemble, temperature: float = 1.0) -> float:
        sample = self.splits.sample(ensemble)
        tempered = self.task.temper(sample.statistics, temperature)
        return float(self.task.nll(tempered, sample.targets).mean())

    def fit_temperature(self, ensemble: Ensemble) -> TemperatureFit:
        fit = fit_temperature(self.task, *self.splits.fitting_examples(ensemble))
        return replace(fit, temperature=self.agree(fit.temperature))

    def tempered(self, ensemble: Ensemble) -> Fitted:
        """The ensemble with a fitted temperature."""
        self.splits.sample(ensemble, final=True)
        return Fitted(ensemble, self.fit_temperature(ensemble))
