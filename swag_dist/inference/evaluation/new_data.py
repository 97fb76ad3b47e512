"""Scores a run's stored methods on new labelled data, and can calibrate them again on it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from swag_dist.core.store.predictor import MethodRecord, write_predictor
from swag_dist.core.store.results import Results
from swag_dist.inference.calibration.quantiles import Knots
from swag_dist.inference.calibration.temperature import HELD_OUT_SHARE, Temperature, fit_with_slope
from swag_dist.inference.evaluation.advice import IN_A_JOB, IN_OWN_LOOP
from swag_dist.inference.evaluation.coverage import check_calibration, validation_size_warning
from swag_dist.inference.evaluation.results import MethodResult, method_record, write_results
from swag_dist.inference.evaluation.scoring import MethodScoring, temperature_warnings
from swag_dist.inference.methods.context import split_scorer
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.redaction import redact
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.data.module import Split


def write_predictor_with(run: StoredModel, methods: Mapping[str, MethodRecord]) -> None:
    """Copy a run's predictor to its pending folder, with these records of its methods."""
    record, folder = (
        run.record.model_copy(update={"methods": dict(methods)}),
        run.folder.pending.predictor,
    )
    for file in record.files:
        if not (folder / file["path"]).exists():
            (run.files / file["path"]).copy_to(folder / file["path"])
    write_predictor(folder, record)


class Rescoring:
    """Writes an evaluation to the run's pending folder. It recalibrates if `data` has `validation`.

    `before` is the run's present results.
    """

    def __init__(
        self,
        run: StoredModel,
        settings: EvaluateConfig,
        before: Results,
        data: Mapping[str, Split],
        announce: Callable[[str], None],
    ) -> None:
        self._run, self._settings, self._before, self._announce = run, settings, before, announce
        self._out, self._recalibrates = run.folder.pending, "validation" in data
        self._splits = split_scorer(run.task, run.model, data, settings)

    def write(self, source: str, trained_on: int) -> None:
        """Score the methods and write the evaluation.

        `trained_on` counts the examples of `source` that were left out because they trained the run.
        """
        record, default = self._run.record, self._run.record.default
        results, losses = {}, {}
        for name in record.methods:
            self._announce(f"evaluating {name}")
            results[name], losses[name] = self._score(name)
        methods = {name: result.predictor for name, result in results.items() if result.predictor}
        write_predictor_with(self._run, methods)

        before, splits, warnings = self._before, self._splits.splits, []
        if trained_on:
            warnings.append(
                f"{trained_on:,} of the examples have trained this run, and are left out."
            )
        if self._recalibrates:
            warnings += validation_size_warning(
                self._settings, self._run.task, splits["validation"]
            )
        write_results(
            self._out,
            self._splits,
            self._settings,
            results,
            losses,
            default=default,
            sizes={name: split.examples for name, split in splits.items()},
            remedies=IN_OWN_LOOP if record.needs_model else IN_A_JOB,
            warnings=warnings,
            chosen_by=before.validation,
            swag=before.verdict.swag.method if before.verdict.swag else None,
            advice=[],
            failures={},
            posterior=before.posterior,
            diagnostics=before.diagnostics,
            new_data=self._calibration(results[default].metrics["test"]["nll"])
            | {"source": redact(source)},
        )

    def _score(self, name: str) -> tuple[MethodResult, Tensor]:
        record, ensemble, splits = self._run.method(name), self._run.ensemble(name), self._splits
        fitted, temperature, warnings = self._before.fitted.get(name), Temperature.of(record), []
        knots: Knots | None = record.knots
        # `swag` and its like are defined to have no temperature, unless one is all that there is.
        if self._recalibrates and (fitted or name == self._run.record.default):
            splits.sample(ensemble, final=True)
            examples = splits.fitting_examples(ensemble)
            temperature = fit_with_slope(self._run.task, *examples, temperature.slope).applied
            fitted = (fitted or {}) | temperature.figures
            warnings, knots = temperature_warnings(splits, ensemble, temperature), None
        conformal = None if self._recalibrates else self._run.conformal(name)
        scored = MethodScoring(
            splits,
            self._settings,
            ensemble,
            temperature,
            guarantees=True,
            conformal=conformal,
            knots=knots,
        ).run()
        if self._recalibrates:
            record = method_record(
                splits,
                scored,
                self._out.predictor,
                self._settings.conformal_level,
                ensemble=record.ensemble,
                temperature=temperature.value,
                temperature_slope=temperature.slope,
                caveats=record.caveats,
                choice_temperature=record.choice_temperature,
                splits_uncertainty=record.splits_uncertainty,
            )
        entries = scored.entries | {"cost": self._before.cost[name] | scored.entries["cost"]}
        result = MethodResult(
            metrics=scored.metrics,
            entries=entries | ({"fitted": fitted} if fitted else {}),
            warnings=[*warnings, *scored.warnings, *record.caveats],
            predictor=record,
        )
        return result, scored.losses

    def _calibration(self, nll_now: float) -> dict[str, Any]:
        """Test the calibration that the run had, and say what became of it."""
        run, name, splits = self._run, self._run.record.default, self._splits
        ensemble, temperature = run.ensemble(name), Temperature.of(run.method(name))
        sample = splits.sample(ensemble)
        check = check_calibration(
            name,
            run.task,
            temperature.apply(run.task, sample.statistics),
            sample.targets,
            run.conformal(name),
            self._before.settings["conformal_level"],
            int(self._before.data.examples.get("validation", 0) * HELD_OUT_SHARE),
        )
        sentence = check["sentence"]
        if self._recalibrates:
            per_block = [
                run.task.nll(temperature.apply(run.task, averaged), targets)
                for _, averaged, targets in splits.blocks(ensemble, "test")
            ]
            check["nll_before"] = float(torch.cat(per_block).mean())
            sentence += (
                f" Calibrated again on one half, its NLL on the other went from "
                f"{check['nll_before']:.3f} to {nll_now:.3f}."
            )
        elif check["outcome"] not in ("calibrated", "unknown"):
            sentence += " Add --recalibrate to fit it again."
        return check | {"sentence": sentence, "recalibrated": self._recalibrates}
