"""Scores a run's stored methods on new labelled data, and can calibrate them again on it."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from swag_dist.config.schema import Config
from swag_dist.evaluation.coverage import validation_size_warning
from swag_dist.evaluation.progress import MethodResult
from swag_dist.evaluation.results import (
    cheap_baselines,
    data_figures,
    method_record,
    method_tables,
    without_nan,
    write_losses,
)
from swag_dist.evaluation.scoring import MethodScoring, temperature_warnings
from swag_dist.evaluation.still_calibrated import check_calibration
from swag_dist.evaluation.verdict import verdict
from swag_dist.inference.calibration import HELD_OUT_SHARE, fit_temperature, split_validation
from swag_dist.inference.conformal import least_examples
from swag_dist.inference.scorer import Scorer
from swag_dist.inference.splits import SplitScorer
from swag_dist.methods.registry import methods_for
from swag_dist.prediction.opened import OpenedRun
from swag_dist.prediction.spilled import SpilledSplit
from swag_dist.redaction import redact, redact_tree
from swag_dist.store.documents import write_json
from swag_dist.store.predictor import write_predictor
from swag_dist.store.run import RESULTS_VERSION


class Rescoring:
    """Writes an evaluation to the run's pending folder. It recalibrates if `data` has `validation`.

    `before` is the run's present results.
    """

    def __init__(
        self,
        run: OpenedRun,
        config: Config,
        before: Mapping[str, Any],
        data: Mapping[str, SpilledSplit],
        announce: Callable[[str], None],
    ) -> None:
        self._run, self._config, self._before, self._data = run, config, before, data
        self._announce, self._out, self._settings = announce, run.folder.pending, config.evaluate
        self._recalibrates = "validation" in data
        has_regions = self._recalibrates and not run.spec.has_many_targets
        level = self._settings.conformal_level if has_regions else None
        first, least = next(iter(data.values())), least_examples(level) if level else None
        rows = split_validation(first.examples, least, self._settings.seed, first.groups)
        budget = self._settings.memory_mb * 2**20
        self._splits = SplitScorer(
            Scorer(run.task, None, budget), data, rows, run.model, budget, data["test"].groups
        )

    def write(self, source: str, trained_on: int) -> None:
        """`trained_on` counts the examples of `source` that were left out for that reason."""
        record, default = self._run.record, self._run.record.default
        results, losses = {}, {}
        for name in record.methods:
            self._announce(f"evaluating {name}")
            results[name], losses[name] = self._score(name)
        methods = {name: own.predictor for name, own in results.items() if own.predictor}
        for file in (file for method in methods.values() for file in method.files):
            if not (self._out.predictor / file["path"]).exists():
                (self._run.files / file["path"]).copy_to(self._out.predictor / file["path"])
        write_predictor(self._out.predictor, record.model_copy(update={"methods": methods}))

        tables, warnings = method_tables(results), results[default].warnings
        examples = {name: split.examples for name, split in self._data.items()}
        if trained_on:
            warnings.append(
                f"{trained_on:,} of the examples have trained this run, and are left out."
            )
        if self._recalibrates:
            groups = len(self._splits.rows.spare) + len(self._splits.rows.held_out)
            warnings += validation_size_warning(
                examples["validation"], self._settings.conformal_level, groups
            )
        chosen_by = tables["validation"] or self._before["validation"]
        document = {
            key: self._before[key] for key in ("reliability_axes", "posterior", "diagnostics")
        }
        document |= tables | {
            "default_method": default,
            "new_data": self._calibration(tables["test"][default]["nll"])
            | {"source": redact(source)},
            "verdict": verdict(
                {name: own.numpy() for name, own in losses.items()},
                {
                    name: chosen_by[name]["nll"]
                    for name in results
                    if chosen_by.get(name, {}).get("nll")
                },
                default=default,
                cheap=[
                    name for name in cheap_baselines(methods_for(self._config)) if name in results
                ],
                split="test",
                annealed=any(m.annealed and m.name in results for m in methods_for(self._config)),
                groups=self._splits.groups,
            ),
            "losses": write_losses(
                self._out, losses[default], self._data["test"].tag, self._splits.groups
            ),
            "failures": {},
            "plotted": self._before.get("plotted", []),
            "data": data_figures(examples, self._run.spec),
            "settings": redact_tree(self._settings.model_dump()),
            "warnings": warnings,
        }
        write_json(self._out.results, without_nan({"format_version": RESULTS_VERSION} | document))

    def _score(self, name: str) -> tuple[MethodResult, Tensor]:
        record, ensemble, splits = self._run.method(name), self._run.ensemble(name), self._splits
        fitted, temperature, warnings = self._before["fitted"].get(name), record.temperature, []
        # `swag` and its like are defined to have no temperature, unless one is all that there is.
        if self._recalibrates and (fitted or name == self._run.record.default):
            splits.sample(ensemble, final=True)
            temperature = fit_temperature(
                self._run.task, *splits.fitting_examples(ensemble)
            ).temperature
            fitted = (fitted or {}) | {"temperature": temperature}
            warnings = temperature_warnings(splits, ensemble, temperature)
        conformal = None if self._recalibrates else self._run.conformal(name)
        scored = MethodScoring(
            splits, self._settings, ensemble, temperature, guarantees=True, conformal=conformal
        ).run()
        if self._recalibrates:
            record = method_record(
                splits,
                scored,
                self._out.predictor,
                self._settings.conformal_level,
                ensemble=record.ensemble,
                temperature=temperature,
                caveats=record.caveats,
                splits_uncertainty=record.splits_uncertainty,
            )
        entries = scored.entries | {"cost": self._before["cost"][name] | scored.entries["cost"]}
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
        ensemble, temperature = run.ensemble(name), run.method(name).temperature
        sample = splits.sample(ensemble)
        check = check_calibration(
            run.task,
            run.task.temper(sample.statistics, temperature),
            sample.targets,
            run.conformal(name),
            self._before["settings"]["conformal_level"],
            int(self._before["data"]["examples"].get("validation", 0) * HELD_OUT_SHARE),
        )
        sentence = check["sentence"].replace("It is", f"{name} is", 1)
        if self._recalibrates:
            per_block = [
                run.task.nll(run.task.temper(averaged, temperature), targets)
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
