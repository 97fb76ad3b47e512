"""Times an evaluation with few draws on short splits, and adds what the other draws and examples would take."""

import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from swag_dist.inference.ensembles.draws import PosteriorDraws
from swag_dist.inference.ensembles.ensemble import Ensemble, TrainedNetworks
from swag_dist.inference.ensembles.scorer import Block, SelfAveraging
from swag_dist.inference.evaluation.evaluate import evaluate_run
from swag_dist.inference.evaluation.familiarity import MOST_TRAINING
from swag_dist.inference.methods.context import SHIFT, FitContext
from swag_dist.inference.methods.registry import methods_for
from swag_dist.training.data.batch import batch_length
from swag_dist.training.data.module import DataModule

_TIMED_EXAMPLES, _TIMED_SECONDS = 1024, 0.5


@dataclass(frozen=True)
class Costs:
    """The seconds to load a draw, to refresh its BatchNorm, to read an example, and to pass it through the model."""

    draw: float
    refresh: float
    read: float
    forward: float


@dataclass(frozen=True)
class _Average:
    """One average of an ensemble's predictions: the examples of each split that its members passed over."""

    ensemble: Ensemble
    examples: Sequence[tuple[str, int]]


def _seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - started


def measure_costs(context: FitContext) -> Costs:
    """Call on every rank, after the evaluation has warmed everything up."""
    draws = PosteriorDraws(context.posterior, context.recipe(scale=1.0))
    scorer, split = context.scorer, next(iter(context.splits.splits.values()))
    members, examples = (
        range(min(draws.size, draws.world.size)),
        min(split.examples, _TIMED_EXAMPLES),
    )
    with_refresh = _seconds(lambda: draws.load(members, scorer.refresh))
    draw = _seconds(lambda: draws.load(members, scorer.refresh))
    batches: list[Any] = []
    read = _seconds(
        lambda: batches.extend(scorer.small_batches(context.model, split.batches(0, examples)))
    )

    def passes(count: int) -> float:
        return _seconds(
            lambda: [scorer.predict(context.model, batch).sum() for batch in batches * count]
        )

    count = context.agree(math.ceil(_TIMED_SECONDS / passes(1)))
    forward = passes(count) / count / sum(map(batch_length, batches))
    return Costs(draw, max(0, with_refresh - draw), read / examples, forward)


def _recorded_evaluation(context: FitContext, data: DataModule) -> list[_Average]:
    """Evaluate, and return the averages that it made. Call on every rank."""
    averages, average = [], context.scorer.average

    def recorded(
        ensemble: Ensemble, blocks: Sequence[Block], counts: Collection[int] = (), *more: Any
    ) -> list[Tensor]:
        results = average(ensemble, blocks, counts, *more)
        # With folds it calls itself for each.
        if not isinstance(ensemble, SelfAveraging) and all(block.folds is None for block in blocks):
            names = [str(block.key[0]) if block.key else "" for block in blocks]
            averages.append(_Average(ensemble, list(zip(names, map(len, results), strict=True))))
        return results

    context.scorer.average = recorded  # type: ignore[assignment, method-assign]
    methods = methods_for(data.config, has_validation="validation" in data.sizes)
    evaluate_run(context, methods, data.config.task.name)
    return averages


def _is_drawn(ensemble: Ensemble, draws: int) -> bool:
    """Whether its size is `evaluate.num_samples`."""
    is_means = ensemble.recipe is not None and ensemble.recipe.scale == 0
    return ensemble.size == draws and not is_means and not isinstance(ensemble, TrainedNetworks)


def evaluation_seconds(context: FitContext, data: DataModule, draws: int) -> tuple[float, Costs]:
    """Evaluate on the sampled `data`, and estimate the time with whole splits and so many draws. Call on every rank."""
    started = time.perf_counter()
    averages = _recorded_evaluation(context, data)
    seconds, costs = time.perf_counter() - started, measure_costs(context)
    growth = {name: size / data.ordered(name).examples for name, size in data.sizes.items()}
    refreshed = set()
    for average in averages:
        ensemble, ranks = average.ensemble, average.ensemble.world.size
        members = draws if _is_drawn(ensemble, context.settings.num_samples) else ensemble.size
        rounds, made = math.ceil(members / ranks), math.ceil(ensemble.size / ranks)
        sampled = sum(count for _, count in average.examples)
        whole = sum(
            count * growth.get("test" if name.startswith(SHIFT) else name, 1)
            for name, count in average.examples
        )
        needs_refresh = ensemble.needs_batchnorm_refresh and ensemble not in refreshed
        refreshed.add(ensemble)
        seconds += (rounds - made) * (costs.draw + needs_refresh * costs.refresh)
        seconds += (rounds * whole - made * sampled) * costs.forward + (
            whole - sampled
        ) * costs.read
    if (
        context.settings.familiar_level
    ):  # one network's pass over training examples, which the ranks share
        unseen = min(data.sizes["train"], MOST_TRAINING) - data.ordered("train").examples
        seconds += max(0, unseen) * (costs.read + costs.forward) / context.posterior.world.size
    return seconds, costs
