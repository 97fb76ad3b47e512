"""The cheap stage: validation metrics of a stored snapshot at some K and scale, for every S."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch

from swag_dist.config.load import own_modules
from swag_dist.config.schema import Config
from swag_dist.data.prepare import prepare_data
from swag_dist.data.run_data import RunData
from swag_dist.distributed.mesh import Axis, Mesh
from swag_dist.evaluation.results import without_nan
from swag_dist.keys import tag
from swag_dist.methods.context import FitContext
from swag_dist.store.documents import write_json
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.sweep.space import Settings, Space
from swag_dist.sweep.trials import Trial
from swag_dist.tasks.choose import build_task
from swag_dist.training.reporter import Reporter
from swag_dist.user_code import use_code

SAMPLES = "evaluate.num_samples"


@dataclass(frozen=True)
class Scoring:
    """Combinations that differ only in S. The first s of S draws are the s-draw average."""

    trial: Trial
    combinations: Sequence[Settings]
    configs: Sequence[Config]

    @property
    def file(self) -> Location:
        return self.trial.run.root / f"scores/{tag(self.combinations)}.json"

    def rows(self) -> list[dict[str, Any]]:
        """One for each combination. Its `nll` is null if there is no result."""
        scores = read_if_present(self.file) or [{"nll": None}] * len(self.configs)
        return [
            combination
            | {
                "train.schedule": config.train.schedule,
                "swag.max_rank": config.swag.max_rank,
                "evaluate.scale": config.evaluate.scale,
                SAMPLES: config.evaluate.num_samples,
                "training": self.trial.name,
                "method": "multiswag" if config.independent else "swag",
            }
            | metrics
            for combination, config, metrics in zip(
                self.combinations, self.configs, scores, strict=True
            )
        ]


def scorings(space: Space, trial: Trial) -> list[Scoring]:
    groups: dict[str, list[Settings]] = {}
    for combination in space.combinations_of(trial.settings):
        groups.setdefault(tag(combination | {SAMPLES: None}), []).append(combination)
    return [Scoring(trial, group, [space.config_of(c) for c in group]) for group in groups.values()]


@lru_cache(maxsize=1)
def _loaders(data: str) -> dict[str, Any]:
    """An actor keeps its data from one trial to the next."""
    return {}


def score_together(scorings: Sequence[Scoring], cuda: bool) -> None:
    """For a sharded model, which needs all of a job's workers. Call on every rank."""
    world = Mesh.create().world
    for scoring in scorings:
        if not world.first(scoring.file.exists):
            score(scoring, cuda, world)
            gc.collect()


def score(scoring: Scoring, cuda: bool, world: Axis | None = None) -> list[dict[str, Any]]:
    """Store each combination's metrics, and return them by rising S. No test example is read."""
    config = max(scoring.configs, key=lambda config: config.evaluate.num_samples)
    use_code(RunFolder(scoring.trial.sweep).code, own_modules(config))
    dataset = prepare_data(config)
    dataset = replace(
        dataset, splits={name: dataset.splits[name] for name in ("train", "validation")}
    )
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    data = RunData(config, dataset, device, _loaders(config.data.model_dump_json()))
    task = build_task(config.task, dataset.spec)
    context = FitContext(data, task, scoring.trial.run, world or Axis(), Reporter())
    rank = config.swag.max_rank if config.evaluate.rank is None else config.evaluate.rank
    rank = min(rank, context.posterior.snapshot.held)
    draws = context.draws(config.evaluate.scale, mixture=config.independent, rank=rank)
    counts = [own.evaluate.num_samples for own in scoring.configs]
    if config.evaluate.scale == 0:  # each chain's mean, whatever the number asked for
        counts = [draws.size] * len(counts)
    by_count = context.splits.scores_by_count(draws, "validation", counts)
    scores = [
        without_nan(by_count[count].metrics()) | {"forward_passes": count} for count in counts
    ]
    context.world.first(lambda: write_json(scoring.file, scores))
    return sorted(scores, key=lambda row: row["forward_passes"] or 0)
