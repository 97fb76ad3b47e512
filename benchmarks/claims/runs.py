"""Trains a recipe with the job's own code, and scores some methods from it."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from benchmarks.claims.cases import CASES, Settings
from benchmarks.claims.unseen import UNSEEN
from swag_dist.core.distributed.mesh import Axis
from swag_dist.errors import DivergedError
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.inference.methods.context import FitContext, Fitted, TrainedJob
from swag_dist.keys import tag
from swag_dist.service.workers.trainings import train_chains
from swag_dist.training.config.load import change, load_config
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.evaluate import CORRUPTION_NAMES
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.corrupted import CORRUPTED, CorruptedSplit
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.metrics import auroc
from swag_dist.training.tasks.registry import build_task

Figures = dict[str, float]
_MOST_CORRUPTED = 500  # images of each corruption


@dataclass(frozen=True)
class Scoring:
    """Some rows of a case, from one recipe and seed, on the split `validation` or `test`."""

    case: str
    common: Settings
    recipe: Settings
    seed: int
    split: str
    rows: tuple[str, ...]

    @property
    def config(self) -> Config:
        case = CASES[self.case]
        fixed = {
            "run.name": f"{self.case}-{tag(self.recipe)}-seed{self.seed}",
            "run.seed": self.seed,
            "train.validate_every": 0,
            "evaluate.shift": [],
        }
        return change(load_config(case.config), case.settings | self.common | self.recipe | fixed)


def _trained(scoring: Scoring) -> FitContext:
    """Return the run's context. For choosing, it has no test example and none of the reported corruptions."""
    config, is_test = scoring.config, scoring.split == "test"
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    run, data = folder_of(config), open_data(config).on(device)
    task = build_task(config.task, data.spec)
    train_chains(data, task, run, Reporter())
    unknown = ["ood"] if is_test and CASES[scoring.case].has_unknown_classes else []
    context = TrainedJob(data, task, run, Axis()).context(
        Reporter(), ["validation", scoring.split, *unknown]
    )
    names, clean = UNSEEN if is_test else CORRUPTION_NAMES, data.ordered(scoring.split)
    examples = min(_MOST_CORRUPTED, clean.examples // len(names))
    context.splits.splits[CORRUPTED] = CorruptedSplit(clean, data.spec, names, examples, seed=0)
    if config.train.channels_last:
        context.model.to(memory_format=torch.channels_last)
    return context


def _scores(context: FitContext, fitted: Fitted, split: str) -> Scores:
    scores = Scores(context.task, context.splits.splits[split].examples)
    for _, averaged, targets in context.splits.blocks(fitted.ensemble, split):
        averaged = fitted.temperature.apply(context.task, averaged)
        total = sum(context.task.uncertainty(averaged))
        scores.add(averaged, None if split == "ood" else targets, uncertainty=total)
    return scores


def _figures(context: FitContext, fitted: Fitted, split: str) -> Figures:
    context.splits.prefetch(fitted.ensemble)
    clean, corrupted = (_scores(context, fitted, name) for name in (split, CORRUPTED))
    figures = clean.metrics() | fitted.chosen | fitted.temperature.figures
    figures |= {f"corrupted_{name}": value for name, value in corrupted.metrics().items()}
    if "ood" in context.splits.splits:
        both = clean, _scores(context, fitted, "ood")
        figures["auroc"] = auroc(*(scores.columns["uncertainty"].numpy() for scores in both))
    return figures | {"passes": fitted.ensemble.size}


def score(scoring: Scoring) -> dict[str, Figures]:
    """Return each row's figures, which are kept with the run. A training that diverges gives none."""
    config, rows = scoring.config, CASES[scoring.case].rows
    file = Path(config.run.storage, config.run.name, f"{scoring.split}.json")
    found = json.loads(file.read_text()) if file.exists() else {}
    if due := [name for name in scoring.rows if name not in found]:
        try:
            context = _trained(scoring)
        except DivergedError:
            return {}
        found |= {name: _figures(context, rows[name].make(context), scoring.split) for name in due}
        file.write_text(json.dumps(found, indent=1))
    return {name: found[name] for name in scoring.rows}
