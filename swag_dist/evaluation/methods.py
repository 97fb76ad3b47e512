"""Every method's predictions on a stored run, with what was fitted for it and what it cost."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.config.baselines import baseline_changes
from swag_dist.config.schema import ModelConfig
from swag_dist.distributed.mesh import Axis
from swag_dist.evaluation.averaging import Averages, Members, average
from swag_dist.evaluation.inference import SHIFT, Workbench
from swag_dist.evaluation.shared_posterior import Recipe, SharedPosterior, fixed_members
from swag_dist.inference.calibration import (
    TemperatureFit,
    choose_posterior,
    fit_temperature,
    scale_penalty,
    split_validation,
)
from swag_dist.inference.conformal import least_examples
from swag_dist.models.build import build_model, initial_seed
from swag_dist.store.checkpoint import read_last, read_state
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot

_CURVE_COUNTS = (1, 2, 3, 5, 10, 15, 20, 30, 50, 100, 200, 500)


@dataclass(frozen=True)
class Method:
    averages: Averages
    trained: Sequence[RunFolder]  # the trainings that it needs
    recipe: Recipe | None = None  # for a method that `predict` can use
    temperature: float = 1.0
    fitted: dict[str, float] = field(default_factory=dict)  # what validation data chose
    fit: TemperatureFit | None = None


class Evaluator:
    """Create it, and call its methods, on every rank."""

    def __init__(
        self,
        bench: Workbench,
        world: Axis,
        run: RunFolder,
        progress: Callable[[str, int, int], None],
    ) -> None:
        self.bench, self.world, self.run, self.progress = bench, world, run, progress
        self.settings = settings = bench.config.evaluate
        self.model = self.build(bench.config.model)
        self.posterior = SharedPosterior(Snapshot.open(run.posterior), self.model, world)
        present = bench.dataset.splits
        self.splits: list[str] = [
            split for split in ("validation", "test", "ood") if split in present
        ]
        self.splits += [f"{SHIFT}{size:g}" for size in settings.shift if "test" in present]
        self.validates = "validation" in present
        self.fit_rows, self.conformal_rows = split_validation(
            present["validation"].examples if self.validates else 0,
            least_examples(settings.conformal_level) if settings.conformal_level else None,
            settings.seed,
        )
        self.failures: dict[str, str] = {}  # why a baseline has no row
        self.curves: dict[str, Any] = {}
        self._drawn: dict[Recipe, Averages] = {}

    def baseline(self, name: str) -> RunFolder:
        return self.run.baseline(name, baseline_changes(self.bench.config)[name])

    def build(self, settings: ModelConfig) -> nn.Module:
        return build_model(settings, self.bench.task, initial_seed(self.bench.config)).to(
            self.bench.device, torch.float32
        )

    def average(self, name: str, members: Members, splits: Sequence[str] | None = None) -> Averages:
        def progress(done: int, total: int) -> None:
            self.progress(f"evaluating {name}", done, total)

        return average(
            self.bench, self.world, members, splits or self.splits, _CURVE_COUNTS, progress
        )

    def recipe(self, scale: float, *, mixture: bool = False, rank: int | None = None) -> Recipe:
        """At scale 0 all draws of a chain are its mean, so one of each is enough."""
        if scale == 0:
            return Recipe(mixture, 0.0, 0, self.posterior.chains if mixture else 1, 0)
        rank = self.settings.rank if rank is None else rank
        return Recipe(mixture, scale, rank, self.settings.num_samples, self.settings.seed)

    def drawn(self, name: str, recipe: Recipe, splits: Sequence[str] | None = None) -> Averages:
        """Average a recipe's draws, unless that has been done."""
        known = self._drawn.get(recipe)
        if known is None or not set(splits or self.splits) <= set(known.by_count[known.members]):
            known = self._drawn[recipe] = self.average(name, self.posterior.draws(recipe), splits)
        return known

    def trained(self, runs: Sequence[RunFolder], model: nn.Module | None = None) -> Members:
        """The last weights of these trainings."""

        def reader(run: RunFolder) -> Callable[[], dict[str, Tensor]]:
            return lambda: read_state(run.checkpoints, read_last(run.checkpoints), 0)["model"]

        return fixed_members(model or self.model, self.world, [reader(run) for run in runs])

    def fit(self, averages: Averages) -> TemperatureFit:
        averaged = averages["validation"][self.fit_rows]
        targets = self.bench.targets("validation")[self.fit_rows]
        return fit_temperature(self.bench.task, averaged, targets)

    def tempered(self, method: Method) -> Method:
        fit = self.fit(method.averages)
        fitted = method.fitted | {"temperature": fit.temperature}
        return replace(method, temperature=fit.temperature, fitted=fitted, fit=fit)

    def predictions(self, method: Method, split: str) -> Tensor:
        averaged = method.averages[split]
        return (
            averaged
            if method.temperature == 1
            else self.bench.task.temper(averaged, method.temperature)
        )

    def validation_nll(self, averaged: Tensor) -> float:
        return float(self.bench.task.nll(averaged, self.bench.targets("validation")).mean())

    def swag_methods(self) -> dict[str, Method]:
        settings = self.settings
        last = self.average("last_iterate", self.trained([self.run]))
        methods = {"last_iterate": Method(last, [self.run])}
        methods["swa"] = self._method("swa", self.recipe(0))
        if self.validates:
            methods["swa_temperature"] = self.tempered(methods["swa"])
        methods["swag_diag"] = self._method("swag_diag", self.recipe(settings.diag_scale, rank=0))
        for name in ("swag", "multiswag")[: min(2, self.posterior.chains)]:
            methods[name] = self._method(name, self.recipe(settings.scale, mixture=name != "swag"))
            if self.validates:
                methods[f"{name}_calibrated"] = self._calibrated(name)
        return methods

    def _method(self, name: str, recipe: Recipe) -> Method:
        return Method(self.drawn(name, recipe), [self.run], recipe)

    def _calibrated(self, name: str) -> Method:
        """Choose the scale, 0 included, together with a temperature."""
        fits = {}
        for scale in sorted({0.0, self.settings.scale, *self.settings.scales}):
            recipe = self.recipe(scale, mixture=name != "swag")
            averages = self.drawn(f"{name} at scale {scale:g}", recipe, ["validation"])
            fit = self.fit(averages)
            penalty = scale_penalty(scale, self.settings.scale)
            fits[scale] = replace(fit, objective=fit.objective + penalty)
            tempered = self.bench.task.temper(averages["validation"], fit.temperature)
            self.curves.setdefault("scale", {}).setdefault(name, []).append(
                {
                    "scale": scale,
                    "nll": self.validation_nll(averages["validation"]),
                    "nll_tempered": self.validation_nll(tempered),
                }
            )
        mean_alone = {0.0: fits.pop(0.0)}
        best = choose_posterior(fits, mean_alone)
        method = self._method(f"{name}_calibrated", self.recipe(best, mixture=name != "swag"))
        return self.tempered(replace(method, fitted={"scale": best}))
