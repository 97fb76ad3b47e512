"""Trains and scores the recipes with the job's own code, but only the methods that are compared.

One run holds a recipe of each family, so that annealed networks go on from SWAG's burn-in where
their rates agree. That saves time here, and the epochs that are reported don't count on it.
"""

import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from benchmarks.frontier.cases import Case, Settings
from swag_dist.core.distributed.mesh import Axis
from swag_dist.inference.ensembles.ensemble import Ensemble, SomeMembers
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.inference.methods.baselines.deep_ensemble import DeepEnsemble
from swag_dist.inference.methods.baselines.sgd import Sgd
from swag_dist.inference.methods.calibrated import SwagCalibrated
from swag_dist.inference.methods.context import FitContext, Fitted, TrainedJob
from swag_dist.inference.methods.distilled import SwagDistilled
from swag_dist.inference.methods.registry import best_swag_method
from swag_dist.keys import tag
from swag_dist.service.workers.trainings import branches_for, train_baselines, train_chains
from swag_dist.training.config.load import change, load_config
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.metrics import auroc
from swag_dist.training.tasks.registry import build_task

Point = dict[str, Any]  # a way to predict: its label, its costs and its test figures


def config_of(case: Case, common: Settings, recipes: dict[str, Settings], seed: int) -> Config:
    settings = {key: value for recipe in recipes.values() for key, value in recipe.items()}
    fixed = {
        "run.name": f"{case.config}-{tag(settings)}-seed{seed}",
        "run.seed": seed,
        "train.validate_every": 0,
        "baselines.methods": ["deep_ensemble"],
    }
    return change(load_config(case.config), common | settings | fixed)


def _trained(config: Config) -> FitContext:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    run, data = folder_of(config), open_data(config).on(device)
    task = build_task(config.task, data.shards.spec)
    train_chains(data, task, run, Reporter(), branches=branches_for(data, run))
    train_baselines(data, task, run, Axis(), Reporter())
    context = TrainedJob(data, task, run, Axis()).context(Reporter())
    if config.train.channels_last:
        context.model.to(memory_format=torch.channels_last)
    return context


def _stored(config: Config, name: str, compute: Callable[[FitContext], Any]) -> Any:
    file = Path(config.run.storage, config.run.name, f"{name}.json")
    if not file.exists():
        file.write_text(json.dumps(compute(_trained(config)), indent=1))
    return json.loads(file.read_text())


def _tempered(context: FitContext, ensemble: Ensemble) -> Fitted:
    return Fitted(ensemble, context.fit_temperature(ensemble))


def _candidate(context: FitContext, family: str) -> Fitted:
    if family == "swag":
        return best_swag_method(context).fitted(context)
    if family == "mean":
        return _tempered(context, context.draws(0))
    method = Sgd if family == "single" else DeepEnsemble
    return _tempered(context, method(context.job.config).fit(context).ensemble)


def validation_nlls(case: Case, config: Config) -> dict[str, float]:
    """Of each family's recipe. No test example is read."""

    def compute(context: FitContext) -> dict[str, float]:
        fitted = {family: _candidate(context, family) for family in case.families}
        return {
            f: context.validation_nll(fit.ensemble, fit.temperature) for f, fit in fitted.items()
        }

    return _stored(config, "validation", compute)


def _scores(context: FitContext, fitted: Fitted, split: str) -> Scores:
    scores = Scores(context.task, context.splits.splits[split].examples)
    for _, averaged, targets in context.splits.blocks(fitted.ensemble, split):
        averaged = context.task.temper(averaged, fitted.temperature)
        data, model = context.task.uncertainty(averaged)
        scores.add(averaged, None if split == "ood" else targets, total=data + model, model=model)
    return scores


def _point(context: FitContext, label: str, fitted: Fitted, epochs: int, *, row: bool) -> Point:
    """A `row` is in the table, and is scored out of domain too. The others are only plotted."""
    test, passes = _scores(context, fitted, "test"), fitted.ensemble.size
    point = {"label": label, "epochs": epochs, "passes": passes, "row": row, **test.metrics()}
    if row:
        outside = _scores(context, fitted, "ood")
        for score in ("total", "model") if passes > 1 else ("total",):
            point[f"auroc_{score}"] = auroc(*(s.columns[score].numpy() for s in (test, outside)))
    return point


def _single_points(case: Case, context: FitContext) -> Iterator[Point]:
    epochs = context.job.config.baselines.epochs["sgd"]
    yield _point(context, "one annealed network", _candidate(context, "single"), epochs, row=True)


def _ensemble_points(case: Case, context: FitContext) -> Iterator[Point]:
    whole, each = (
        _candidate(context, "ensemble"),
        context.job.config.baselines.epochs["deep_ensemble"],
    )
    for size in range(1, whole.ensemble.size):
        some = _tempered(context, SomeMembers(whole.ensemble, range(size)))
        yield _point(context, f"ensemble, {size} of its members", some, size * each, row=False)
    yield _point(context, "ensemble", whole, whole.ensemble.size * each, row=True)


def _mean_points(case: Case, context: FitContext) -> Iterator[Point]:
    epochs = context.job.config.train.epochs
    yield _point(context, "SWAG's mean", _candidate(context, "mean"), epochs, row=True)


def _swag_points(case: Case, context: FitContext) -> Iterator[Point]:
    config, best = context.job.config, best_swag_method(context).fitted(context)
    chains, epochs, mixture = config.swag.chains, config.epochs_in_all, config.independent
    if mixture:
        first = SwagCalibrated(config.evaluate, config.swag.chains).fitted(context)
        yield _point(context, "SWAG, one chain", first, config.train.epochs, row=False)
        means = _tempered(context, context.draws(0, mixture=True))
        yield _point(context, "each chain's mean", means, epochs, row=True)
    fewer = SomeMembers(best.ensemble, range(min(max(4, 2 * chains), best.ensemble.size)))
    yield _point(context, "SWAG, fewer draws", _tempered(context, fewer), epochs, row=False)
    yield _point(context, "SWAG", best, epochs, row=True) | best.chosen
    for scale in case.outside_scales:
        wide = _tempered(context, context.draws(scale, mixture=mixture))
        yield _point(context, f"SWAG at scale {scale:g}", wide, epochs, row=True) | {"aside": True}
    if config.distill.epochs:
        student = SwagDistilled(config).fit(context)
        yield _point(context, "SWAG's student", student, epochs + config.distill.epochs, row=True)


def seed_points(case: Case, configs: dict[str, Config]) -> dict[str, list[Point]]:
    """One seed's test figures. `configs` says for each family which run has its chosen recipe."""
    makers = {
        "single": _single_points,
        "ensemble": _ensemble_points,
        "swag": _swag_points,
        "mean": _mean_points,
    }

    def points(family: str) -> list[Point]:
        config = change(configs[family], {"distill.epochs": case.student_epochs})
        return _stored(
            config, f"test-{family}", lambda context: list(makers[family](case, context))
        )

    return {family: points(family) for family in configs}
