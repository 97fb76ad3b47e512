"""Joins the methods' results into `results.json` and `predictor.json` (docs/formats.md)."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from swag_dist.evaluation.coverage import validation_size_warning
from swag_dist.evaluation.health import warnings_from
from swag_dist.evaluation.progress import MethodResult, read_result
from swag_dist.evaluation.verdict import verdict
from swag_dist.inference.calibration import TemperatureFit, choose_posterior
from swag_dist.methods.base import Method
from swag_dist.methods.context import SHIFT, FitContext
from swag_dist.models.build import initial_seed
from swag_dist.redaction import redact_tree
from swag_dist.store.checkpoint import read_last
from swag_dist.store.documents import write_json
from swag_dist.store.predictor import PredictorRecord, posterior_tag, write_predictor
from swag_dist.store.run import RESULTS_VERSION

# These have an entry for each method, except `shift`, which has such a table for each noise level.
_TABLES = (
    "test",
    "validation",
    "fitted",
    "cost",
    "conformal",
    "conformal_by_class",
    "ood",
    "shift",
    "reliability",
)


def write_results(
    context: FitContext,
    methods: Sequence[Method],
    failures: Mapping[str, str],
    experiments: Mapping[str, Any],
) -> None:
    """Call on one rank. `failures` says why a method has no results."""
    run, snapshot, task = context.run, context.posterior.snapshot, context.task
    results, losses = {}, {}
    for method in methods:
        results[method.name], losses[method.name] = read_result(run, method.name)
    default = _choose_default(methods, results, losses)
    write_predictor(run.pending.predictor, _predictor_record(context, results, default))

    document = _tables(results)
    diagnostics = dict(read_last(run.checkpoints)["diagnostics"] or {})
    for result in results.values():
        diagnostics |= result.diagnostics
    examples = {name: shards.examples for name, shards in context.data.dataset.splits.items()}
    # With no validation data to choose by, the verdict takes the first that `predict` could use.
    cheap = sorted((m for m in methods if m.cheap_baseline), key=lambda m: not m.predicts)
    document |= {
        "default_method": default,
        "verdict": verdict(
            {name: own["judged"].numpy() for name, own in losses.items()},
            {name: own["nll"] for name, own in document["validation"].items()},
            default=default,
            cheap=[method.name for method in cheap],
            split=context.judged_split,
        ),
        "failures": failures,
        "plotted": [method.name for method in methods if method.plotted],
        "reliability_axes": task.reliability_axes,
        "data": {"examples": examples, "classes": task.spec.classes},
        "posterior": {
            "weights": snapshot.layout.size,
            "collections": snapshot.counts,
            "rank": snapshot.held,
        },
        "settings": redact_tree(context.settings.model_dump()),
        "diagnostics": diagnostics,
        **experiments,
        "warnings": [
            *context.data.dataset.warnings,
            *(f"{name} is missing from the results. {why}" for name, why in failures.items()),
            *validation_size_warning(
                examples.get("validation", 0), context.settings.conformal_level
            ),
            *results[default].warnings,
            *warnings_from(diagnostics),
        ],
    }
    write_json(run.pending.results, without_nan({"format_version": RESULTS_VERSION} | document))


def _choose_default(
    methods: Sequence[Method],
    results: Mapping[str, MethodResult],
    losses: Mapping[str, Mapping[str, Tensor]],
) -> str:
    """The method with the highest preference. Among several, the best on validation data."""
    highest = max(method.preference for method in methods if method.predicts)
    names = [method.name for method in methods if method.predicts and method.preference == highest]
    with_draws: dict[str, TemperatureFit] = {}
    without_draws: dict[str, TemperatureFit] = {}
    for name in names:
        result = results[name]
        if result.objective is not None and result.predictor:
            fit = TemperatureFit(
                result.predictor.temperature, losses[name]["fit"], result.objective
            )
            (with_draws if result.keeps_draws else without_draws)[name] = fit
    return choose_posterior(with_draws, without_draws) if with_draws or without_draws else names[0]


def _tables(results: Mapping[str, MethodResult]) -> dict[str, Any]:
    tables: dict[str, Any] = {table: {} for table in (*_TABLES, "curves")}
    for name, result in results.items():
        for split, metrics in result.metrics.items():
            if split.startswith(SHIFT):
                tables["shift"].setdefault(split.removeprefix(SHIFT), {})[name] = metrics
            else:
                tables[split][name] = metrics
        for table, entry in result.entries.items():
            tables[table][name] = entry
        for setting, lines in result.curves.items():
            tables["curves"].setdefault(setting, {}).update(lines)
    return tables


def _predictor_record(
    context: FitContext, results: Mapping[str, MethodResult], default: str
) -> PredictorRecord:
    config = context.config
    return PredictorRecord(
        model=redact_tree(config.model.model_dump()) | {"weights": None},
        seed=initial_seed(config),
        task=config.task,
        spec=context.data.dataset.spec.model_dump(),
        batch_size=config.evaluate.batch_size,
        posterior=posterior_tag(context.posterior.snapshot.manifest),
        default=default,
        methods={name: own.predictor for name, own in results.items() if own.predictor},
        code=context.run.code.files(),
    )


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
