"""Joins the methods' results into `results.json` and `predictor.json` (docs/formats.md)."""

import math
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import torch
from torch import Tensor

from swag_dist.data.index import Keys, Spec
from swag_dist.evaluation.advice import next_steps
from swag_dist.evaluation.coverage import validation_size_warning
from swag_dist.evaluation.health import warnings_from, without_config_keys
from swag_dist.evaluation.progress import MethodResult, read_result
from swag_dist.evaluation.scoring import Scored
from swag_dist.evaluation.verdict import verdict
from swag_dist.inference.calibration import TemperatureFit, choose_posterior
from swag_dist.inference.columns import output_columns
from swag_dist.inference.splits import SplitScorer
from swag_dist.keys import tag
from swag_dist.methods.base import Method
from swag_dist.methods.context import SHIFT, FitContext
from swag_dist.models.build import initial_seed
from swag_dist.redaction import redact_tree
from swag_dist.store.arrow import write_tensors
from swag_dist.store.documents import write_json
from swag_dist.store.location import Location
from swag_dist.store.predictor import (
    ConformalRecord,
    MethodRecord,
    PredictorRecord,
    posterior_tag,
    write_predictor,
)
from swag_dist.store.run import RESULTS_VERSION, RunFolder, read_if_present

# These have an entry for each method, except `shift`, which has such a table for each noise level.
_TABLES = (
    "test",
    "validation",
    "error",
    "fitted",
    "cost",
    "conformal",
    "conformal_by_class",
    "ood",
    "shift",
    "reliability",
    "risk_coverage",
)


def write_results(
    context: FitContext,
    methods: Sequence[Method],
    failures: Mapping[str, str],
    experiments: Mapping[str, Any],
    health: Mapping[str, Any],
) -> None:
    """Call on one rank. `failures` says why a method has no results."""
    run, snapshot, task = context.run, context.posterior.snapshot, context.task
    results, losses = {}, {}
    for method in methods:
        results[method.name], losses[method.name] = read_result(run, method.name)
    default = _choose_default(methods, results, losses)
    write_predictor(run.pending.predictor, _predictor_record(context, results, default))

    document = method_tables(results)
    diagnostics = dict(health)
    for result in results.values():
        diagnostics |= result.diagnostics
    examples = {name: shards.examples for name, shards in context.data.dataset.splits.items()}
    validation = context.data.dataset.splits.get("validation")
    judged = context.data.dataset.splits[context.splits.judged]
    shards = [(shard["crc32"], shard.get("keep")) for shard in judged.records]
    document |= {
        "default_method": default,
        "verdict": verdict(
            {name: own["judged"].numpy() for name, own in losses.items()},
            {name: own["nll"] for name, own in document["validation"].items()},
            default=default,
            cheap=cheap_baselines(methods),
            annealed=any(method.annealed for method in methods),
            split=context.splits.judged,
            epochs={name: cost.get("epochs") for name, cost in document["cost"].items()},
            groups=judged.groups,
        ),
        "losses": write_losses(
            run.pending,
            losses[default]["judged"],
            tag(shards, judged.labels, task.spec.classes),
            judged.groups,
        ),
        "failures": failures,
        "plotted": [method.name for method in methods if method.plotted],
        "reliability_axes": task.reliability_axes,
        "data": data_figures(examples, task.spec),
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
                examples.get("validation", 0),
                None if task.spec.has_many_targets else context.settings.conformal_level,
                validation.independent if validation else None,
            ),
            *results[default].warnings,
            *warnings_from(diagnostics),
        ],
    }
    document["advice"] = next_steps(
        context.config, snapshot.counts, read_if_present(run.history, [])
    )
    for method in methods:  # of those that compete to be the default, only the winner's
        if method.name == default or not method.preference:
            document["advice"] += results[method.name].advice
    if context.config.own_loop:
        document["verdict"]["sentence"] = without_config_keys(document["verdict"]["sentence"])
        for key in ("warnings", "advice"):
            document[key] = list(map(without_config_keys, document[key]))
    write_json(run.pending.results, without_nan({"format_version": RESULTS_VERSION} | document))


def cheap_baselines(methods: Sequence[Method]) -> list[str]:
    """With no validation data to choose by, the verdict takes the first: one that can predict."""
    cheap = [method for method in methods if method.cheap_baseline]
    return [method.name for method in sorted(cheap, key=lambda method: not method.predicts)]


def data_figures(examples: Mapping[str, int], spec: Spec) -> dict[str, Any]:
    figures: dict[str, Any] = {"examples": examples, "classes": spec.classes or spec.labels}
    if spec.classes and len(spec.classes) == 2 and not spec.has_masks:
        figures["positive"] = spec.classes[spec.positive]
    return figures


def write_losses(
    out: RunFolder, losses: Tensor, examples_tag: str, groups: Keys | None
) -> dict[str, Any]:
    """Keep the default method's NLL of each example, for `compare`. The tag says which they are."""
    tensors = {"nll": losses}
    if groups is not None:
        tensors["group"] = torch.from_numpy(np.unique(groups, return_inverse=True)[1])
    return {
        "examples": examples_tag,
        "file": write_tensors(out.root, out.losses.name, tensors),
    }


def method_record(
    splits: SplitScorer, scored: Scored, folder: Location, level: float | None, **fields: Any
) -> MethodRecord:
    """What `predict` needs of a scored method. `fields` are those that scoring doesn't give."""
    conformal, outcomes = scored.conformal, None
    columns = output_columns(
        splits.scorer.task,
        splits.one_example,
        conformal,
        splits_uncertainty=fields["splits_uncertainty"],
    )
    if scored.outcomes:
        outcomes = write_tensors(folder, f"outcomes-{uuid.uuid4().hex[:12]}.arrow", scored.outcomes)
    return MethodRecord(
        conformal=ConformalRecord(**asdict(conformal), level=level) if conformal else None,
        outputs=[(name, np.asarray(values).dtype.kind in "OU") for name, values in columns.items()],
        outcomes=outcomes,
        **fields,
    )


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


def method_tables(results: Mapping[str, MethodResult]) -> dict[str, Any]:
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
    values = (
        sum(p.numel() for p in context.model.parameters()) + context.posterior.snapshot.layout.size
    )
    return PredictorRecord(
        model={} if config.own_loop else redact_tree(config.model.model_dump()) | {"weights": None},
        seed=initial_seed(config),
        task=config.task,
        spec=context.data.dataset.spec.model_dump(),
        batch_size=config.evaluate.batch_size,
        posterior=posterior_tag(context.posterior.snapshot.manifest),
        default=default,
        methods={name: own.predictor for name, own in results.items() if own.predictor},
        code=context.run.code.files(),
        sharded_bytes=4 * values if config.scaling.sharding == "fsdp" else None,
        blocks=config.scaling.blocks,
        needs_model=config.own_loop,
    )


def without_nan(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: without_nan(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [without_nan(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
