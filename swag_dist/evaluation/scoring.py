"""Scores one fitted method on every split, keeping only a few numbers an example."""

import math
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swag_dist.evaluation import coverage
from swag_dist.evaluation.out_of_domain import separation
from swag_dist.evaluation.progress import MethodResult
from swag_dist.inference.calibration import evidence_ratio
from swag_dist.inference.columns import output_columns
from swag_dist.inference.conformal import Conformal, conformal_scores, tie_breakers
from swag_dist.inference.scores import Scores
from swag_dist.methods.base import Fitted, Method
from swag_dist.methods.context import FitContext
from swag_dist.store.checkpoint import read_last
from swag_dist.store.predictor import ConformalRecord, MethodRecord
from swag_dist.tasks.base import Task

# Further numbers to keep of a block, from its rows, averaged statistics (n, m) and targets.
_Extra = Callable[[slice, Tensor, Tensor], dict[str, Tensor]]


class MethodScoring:
    """Create it, and call `run`, on every rank.

    Validation data comes first, as it gives the conformal thresholds that the test set then checks.
    """

    def __init__(self, context: FitContext, method: Method, fitted: Fitted) -> None:
        self._context, self._method, self._fitted = context, method, fitted
        self._task, self._settings = context.task, context.settings
        self._conformal: Conformal | None = None
        self._warnings: list[str] = []

    def run(self) -> tuple[MethodResult, dict[str, Tensor]]:
        """Return the result, and the per-example losses that go with it."""
        context, fitted = self._context, self._fitted
        context.splits.prefetch(fitted.ensemble)
        scores: dict[str, Scores] = {}
        if context.has_validation:
            self._check_temperature()
            scores["validation"] = self._score("validation", self._conformal_columns)
            self._fit_conformal(scores["validation"])
        judged = context.judged_split
        scores[judged] = self._score(judged, self._judging_columns)
        metrics = {name: own.metrics() for name, own in scores.items()}
        for name in context.splits.splits:
            if name not in scores and name != "ood":
                metrics[name] = self._score(name, lambda *_: {}).metrics()

        entries = self._judged_entries(scores[judged]) if scores[judged].finite else {}
        entries["cost"] = self._cost()
        losses = {"judged": scores[judged].columns["nll"]}
        chosen = dict(fitted.chosen)
        if fitted.calibration:
            chosen["temperature"], losses["fit"] = fitted.temperature, fitted.calibration.losses
        if chosen:
            entries["fitted"] = chosen
        result = MethodResult(
            metrics=metrics,
            entries=entries,
            curves=fitted.curves,
            diagnostics=fitted.diagnostics,
            warnings=[*self._warnings, *fitted.caveats],
            keeps_draws=fitted.keeps_draws,
            objective=fitted.calibration.objective if fitted.calibration else None,
            predictor=self._store() if self._method.predicts else None,
        )
        return result, losses

    def _score(self, split: str, extra: _Extra) -> Scores:
        splits, temperature = self._context.splits, self._fitted.temperature
        scores = Scores(self._task, splits.splits[split].examples)
        for rows, averaged, targets in splits.blocks(self._fitted.ensemble, split):
            if temperature != 1:
                averaged = self._task.temper(averaged, temperature)
            # The labels of out-of-domain examples aren't the model's classes.
            scores.add(
                averaged, None if split == "ood" else targets, **extra(rows, averaged, targets)
            )
        return scores

    def _labels(self, targets: Tensor) -> dict[str, Tensor]:
        return {"label": targets} if self._task.spec.classes and targets.ndim == 1 else {}

    def _conformal_columns(
        self, rows: slice, averaged: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        if not self._method.predicts or not len(self._context.held_out_rows):
            return {}
        examples = self._context.splits.splits["validation"].examples
        uniform = tie_breakers(examples, self._settings.seed)[rows]
        found = conformal_scores(self._settings.conformal, self._task, averaged, targets, uniform)
        return {} if found is None else {"conformal_score": found} | self._labels(targets)

    def _fit_conformal(self, validation: Scores) -> None:
        kind, level = self._settings.conformal, self._settings.conformal_level
        if level is None or "conformal_score" not in validation.columns:
            return
        rows = self._context.held_out_rows
        scores = validation.columns["conformal_score"][rows]
        labels = validation.columns["label"][rows] if kind == "per_class" else torch.empty(0)
        if scores.isfinite().all():
            self._conformal = Conformal.fit(kind, level, self._task, scores, labels)
        if kind == "per_class":
            classes = self._task.spec.classes or []
            self._warnings += coverage.rare_classes_warning(
                labels, validation.examples, level, classes
            )

    def _check_temperature(self) -> None:
        fitted, context = self._fitted, self._context
        has_temperature = fitted.calibration and type(self._task).temper is not Task.temper
        if has_temperature and self._method.preference:
            examples = context.fitting_examples(fitted.ensemble)
            ratio = evidence_ratio(self._task, *examples, fitted.temperature)
            size = context.splits.splits["validation"].examples
            self._warnings += coverage.weak_temperature_warning(ratio, size)

    def _uncertainty_column(
        self, rows: slice, averaged: Tensor, targets: Tensor
    ) -> dict[str, Tensor]:
        parts = self._task.uncertainty(averaged) if "ood" in self._context.splits.splits else None
        return {} if parts is None else {"uncertainty": parts[0] + parts[1]}

    def _judging_columns(self, rows: slice, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        columns = self._uncertainty_column(rows, averaged, targets)
        if self._conformal:
            columns |= self._conformal.assess(self._task, averaged, targets) | self._labels(targets)
        return columns

    def _judged_entries(self, scores: Scores) -> dict[str, dict[str, Any]]:
        """Reliability, conformal coverage and out-of-domain detection."""
        entries: dict[str, dict[str, Any]] = {}
        classes, level = self._task.spec.classes, self._settings.conformal_level
        if points := scores.reliability():
            entries["reliability"] = {"stated": points[0].tolist(), "observed": points[1].tolist()}
        if self._conformal and level:
            entries["conformal"] = coverage.coverage_figures(
                self._conformal, level, scores.columns, sets=bool(classes)
            )
            if classes and "label" in scores.columns:
                by_class = coverage.coverage_by_class(
                    scores.columns, scores.columns["label"], classes
                )
                entries["conformal_by_class"] = by_class
                if self._conformal.kind != "per_class":
                    self._warnings += coverage.uncovered_classes_warning(by_class, level)
        if "uncertainty" in scores.columns:
            outside = self._score("ood", self._uncertainty_column).columns["uncertainty"]
            top = math.log(len(classes)) if classes else None
            entries["ood"] = separation(scores.columns["uncertainty"].numpy(), outside.numpy(), top)
        return entries

    def _cost(self) -> dict[str, float]:
        """`epochs` counts passes over the training data, those of all chains and members together."""
        context, ensemble = self._context, self._fitted.ensemble
        config = context.config
        runs = [context.folder_of(training) for training in self._method.trainings()]
        shared_epochs = 0 if config.independent else config.start_epoch
        of_other_chains = (ensemble.chains - 1) * (config.train.epochs - shared_epochs)
        return {
            "epochs": config.train.epochs * max(1, len(runs)) + of_other_chains,
            "training_seconds": sum(
                read_last(r.checkpoints)["seconds"] for r in runs or [context.run]
            ),
            "forward_passes": ensemble.size,
            "prediction_seconds": context.splits.seconds[ensemble],
        }

    def _store(self) -> MethodRecord:
        context, fitted, conformal = self._context, self._fitted, self._conformal
        columns = output_columns(self._task, context.splits.one_example, conformal)
        return MethodRecord(
            ensemble=context.store(fitted.ensemble),
            temperature=fitted.temperature,
            conformal=ConformalRecord(**asdict(conformal)) if conformal else None,
            outputs=[(name, np.asarray(v).dtype.kind in "OU") for name, v in columns.items()],
            caveats=list(fitted.caveats),
        )
