"""The cheap stage: validation metrics of a stored snapshot at some K, for every scale and S."""

import gc
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.store.documents import without_nan, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import UsageError, listing, suggest
from swag_dist.inference.calibration.temperature import Temperature
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Scorer
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.inference.methods.context import FitContext, TrainedJob
from swag_dist.inference.methods.registry import best_swag_method
from swag_dist.keys import tag
from swag_dist.service.sweeps.objective import Objective
from swag_dist.service.sweeps.space import Settings, Space
from swag_dist.service.sweeps.trials import Trial
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import use_code_of
from swag_dist.training.data.module import DataModule
from swag_dist.training.models.build import place_model
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task
from swag_dist.user_code import wrap_user_errors

SAMPLES, SCALE = "evaluate.num_samples", "evaluate.scale"
_PROBED_EXAMPLES = 64


@dataclass(frozen=True)
class Scoring:
    """Combinations that differ only in S and the scale. Calibration tries the same draws for each."""

    trial: Trial
    combinations: Sequence[Settings]
    configs: Sequence[Config]

    @property
    def file(self) -> Location:
        return self.trial.run.root / f"scores/calibrated-{tag(self.combinations)}.json"

    def rows(self) -> list[dict[str, Any]]:
        """Return a row for each combination. Its `nll` and `calibrated_nll` are null if there is no result."""
        scores = read_if_present(self.file) or [{"nll": None, "calibrated_nll": None}] * len(
            self.configs
        )
        return [
            combination
            | {
                "train.schedule": config.train.schedule,
                "swag.max_rank": config.swag.max_rank,
                SCALE: config.evaluate.scale,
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
    """Group a trial's combinations into those that can be scored together."""
    groups: dict[str, list[Settings]] = {}
    for combination in space.combinations_of(trial.settings):
        groups.setdefault(tag(combination | {SAMPLES: None, SCALE: None}), []).append(combination)
    return [Scoring(trial, group, [space.config_of(c) for c in group]) for group in groups.values()]


def check_metric(objective: Objective, data: DataModule) -> None:
    """Raise unless the task has the objective's metric, which an untrained model's scores on a few examples show."""
    config = data.config
    if (
        objective.metric == "nll" or config.scaling.sharding == "fsdp"
    ):  # whose model may not fit here
        return
    task, split = build_task(config.task, data.spec), data.ordered("validation")
    model, scorer = (
        place_model(config.model, task, 0, data.device, pretrained=True).eval(),
        Scorer(task),
    )
    scores = Scores(task, examples := min(split.examples, _PROBED_EXAMPLES))
    with wrap_user_errors("Scoring the untrained model"), warnings.catch_warnings(action="ignore"):
        for batch in scorer.small_batches(model, split.batches(0, examples)):
            scores.add(scorer.predict(model, batch), batch["y"])
        names = list(scores.metrics())
    if objective.metric not in names:
        raise UsageError(
            f"sweep.metric is {objective.metric}, but the task's metrics are {listing(names, 20)}."
            + suggest(objective.metric, names)
        )


@lru_cache(maxsize=1)
def _loaded(data_tag: str) -> dict[str, Any]:
    """An actor keeps its data from one trial to the next."""
    return {}


def score_together(scorings: Sequence[Scoring], cuda: bool) -> None:
    """Score the combinations of a sharded model, which needs all of a job's workers. Call on every rank."""
    world = Mesh.create().world
    for scoring in scorings:
        if not world.first(scoring.file.exists):
            score(scoring, cuda, world)
            gc.collect()


def score(scoring: Scoring, cuda: bool, world: Axis | None = None) -> list[dict[str, Any]]:
    """Store each combination's metrics, and return them. No test example is read."""
    config = scoring.configs[0]
    use_code_of(RunFolder(scoring.trial.sweep), config)
    device = torch.device("cuda", torch.cuda.current_device()) if cuda else torch.device("cpu")
    data = open_data(config).on(device)
    data.loaded = _loaded(
        tag(data.content_tag, data.folds, data.spec.model_dump(), config.data.model_dump())
    )
    job = TrainedJob(data, build_task(config.task, data.spec), scoring.trial.run, world or Axis())
    context = job.context(Reporter(), scored_splits=["validation"])
    rank = config.swag.max_rank if config.evaluate.rank is None else config.evaluate.rank
    rank = min(rank, context.posterior.snapshot.held)
    scores = [
        _row(context.with_settings(variant.evaluate.model_copy(update={"rank": rank})))
        for variant in scoring.configs
    ]
    context.world.first(lambda: write_json(scoring.file, scores))
    return scores


def _row(context: FitContext) -> dict[str, Any]:
    """The metrics of SWAG at the settings as they are, and those of its best calibrated form."""
    method = best_swag_method(context)
    fitted = method.fitted(context)
    calibrated = _metrics(context, fitted.ensemble, fitted.temperature) | fitted.chosen
    calibrated |= fitted.temperature.figures | {"method": method.name}
    plain = context.draws(context.settings.scale, mixture=context.posterior.snapshot.independent)
    return _metrics(context, plain, Temperature()) | {
        f"calibrated_{k}": v for k, v in calibrated.items()
    }


def _metrics(context: FitContext, draws: Ensemble, temperature: Temperature) -> dict[str, Any]:
    validation = context.splits.splits["validation"]
    scores = Scores(context.task, validation.examples, validation.metadata.get("weights"))
    for _, averaged, targets in context.splits.blocks(draws, "validation"):
        scores.add(temperature.apply(context.task, averaged), targets)
    return dict(without_nan(scores.metrics()), forward_passes=draws.size)
