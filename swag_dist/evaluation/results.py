"""Evaluates a stored run, and writes `results.json` and what `predict` needs."""

import math
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from swag_dist.evaluation.baselines import baseline_methods
from swag_dist.evaluation.calibration import conformal_threshold
from swag_dist.evaluation.diagnostics import warnings_from
from swag_dist.evaluation.geometry import loss_along_directions
from swag_dist.evaluation.inference import SHIFT
from swag_dist.evaluation.methods import Evaluator, Method
from swag_dist.evaluation.out_of_domain import separation
from swag_dist.evaluation.verdict import verdict
from swag_dist.models.build import initial_seed
from swag_dist.redaction import redact_tree
from swag_dist.store import predictor
from swag_dist.store.arrow import write_tensors
from swag_dist.store.checkpoint import read_last
from swag_dist.store.documents import write_json
from swag_dist.store.run import RESULTS_VERSION, RunFolder
from swag_dist.tasks.base import output_columns


def evaluate_run(evaluator: Evaluator, out: RunFolder) -> None:
    """Call on every rank. `results.json` is written last, and marks the run as finished."""
    methods = evaluator.swag_methods() | baseline_methods(evaluator)
    # Without validation data nothing is fitted; then the mixture, if there is one, is the default.
    candidates = [name for name in methods if name.endswith("_calibrated")]
    candidates = candidates or ["multiswag" if "multiswag" in methods else "swag"]
    default = min(candidates, key=lambda name: methods[name].fit_nll)
    thresholds = _thresholds(evaluator, methods)
    experiments: dict[str, Any] = {
        "diagnostics": _diagnostics(evaluator, methods),
        "curves": _curves(evaluator, methods),
    }
    if evaluator.settings.geometry:
        experiments["geometry"] = loss_along_directions(evaluator, evaluator.settings.geometry)
    evaluator.progress("writing results", 0, 1)
    _write_predictor(evaluator, methods, default, thresholds, out)

    def write() -> None:
        results = _scores(evaluator, methods, default, thresholds) | experiments
        results["warnings"] = warnings_from(experiments["diagnostics"])
        write_json(out.results, _finite({"format_version": RESULTS_VERSION} | results))

    evaluator.world.first(write)


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _thresholds(evaluator: Evaluator, methods: Mapping[str, Method]) -> dict[str, float]:
    rows, level, thresholds = evaluator.conformal_rows, evaluator.settings.conformal_level, {}
    for name, method in methods.items() if level and len(rows) else ():
        averaged, targets = (
            evaluator.predictions(method, "validation"),
            evaluator.bench.targets("validation"),
        )
        scores = evaluator.bench.task.nonconformity(averaged[rows], targets[rows])
        if method.recipe and scores is not None and level and scores.isfinite().all():
            thresholds[name] = conformal_threshold(scores, level)
    return thresholds


def _diagnostics(evaluator: Evaluator, methods: Mapping[str, Method]) -> dict[str, Any]:
    posterior, figures = evaluator.posterior, read_last(evaluator.run.checkpoints)["diagnostics"]
    assert figures is not None
    parts = evaluator.bench.task.uncertainty(methods["swag"].averages[evaluator.splits[0]])
    if parts is not None and methods["swag"].averages.members > 1:
        figures["model_uncertainty_share"] = float(parts[1].sum() / (parts[0] + parts[1]).sum())
    if evaluator.validates and posterior.chains > 1 and not posterior.snapshot.independent:
        means = [posterior.draws(evaluator.recipe(0), chain) for chain in range(posterior.chains)]
        own = [evaluator.average("each chain's mean", mean, ["validation"]) for mean in means]
        figures["chains_swa_nll"] = sum(
            evaluator.validation_nll(a["validation"]) for a in own
        ) / len(own)
        figures["pooled_swa_nll"] = evaluator.validation_nll(methods["swa"].averages["validation"])
    return figures


def _curves(evaluator: Evaluator, methods: Mapping[str, Method]) -> dict[str, Any]:
    """The validation NLL against the number of draws, the scale and the rank."""
    if not evaluator.validates:
        return {}
    draws = {
        name: [
            {"draws": count, "nll": evaluator.validation_nll(averaged["validation"])}
            for count, averaged in methods[name].averages.by_count.items()
        ]
        for name in ("swag_diag", "swag", "multiswag")
        if name in methods
    }
    ranks = []
    for rank in evaluator.settings.ranks:
        recipe = evaluator.recipe(evaluator.settings.scale, rank=rank)
        averages = evaluator.drawn(f"rank {rank}", recipe, ["validation"])
        ranks.append({"rank": rank, "nll": evaluator.validation_nll(averages["validation"])})
    return evaluator.curves | {"draws": draws} | ({"rank": {"swag": ranks}} if ranks else {})


def _scores(
    evaluator: Evaluator,
    methods: Mapping[str, Method],
    default: str,
    thresholds: Mapping[str, float],
) -> dict[str, Any]:
    bench, task, snapshot = evaluator.bench, evaluator.bench.task, evaluator.posterior.snapshot
    judged = "test" if "test" in evaluator.splits else "validation"
    targets, losses = bench.targets(judged), {}
    results: dict[str, Any] = {
        key: {}
        for key in (
            "test",
            "validation",
            "fitted",
            "cost",
            "conformal",
            "ood",
            "shift",
            "reliability",
        )
    }
    for name, method in methods.items():
        for split in (split for split in evaluator.splits if split != "ood"):
            size = split.removeprefix(SHIFT)
            table = results[split] if size == split else results["shift"].setdefault(size, {})
            table[name] = task.metrics(evaluator.predictions(method, split), bench.targets(split))
        averaged = evaluator.predictions(method, judged)
        losses[name] = task.nll(averaged, targets).numpy()
        if method.fitted:
            results["fitted"][name] = method.fitted
        results["cost"][name] = _cost(evaluator, method)
        if not averaged.isfinite().all():
            continue
        if points := task.reliability(averaged, targets):
            results["reliability"][name] = {
                "stated": points[0].tolist(),
                "observed": points[1].tolist(),
            }
        if name in thresholds and (scores := task.nonconformity(averaged, targets)) is not None:
            sizes = task.region_size(averaged, thresholds[name])
            results["conformal"][name] = {
                "level": evaluator.settings.conformal_level,
                "threshold": thresholds[name],
                "coverage": float((scores <= thresholds[name]).double().mean()),
                "mean_size": None if sizes is None else float(sizes.mean()),
            }
        if "ood" in evaluator.splits:
            inside, outside = (
                task.uncertainty(evaluator.predictions(method, s)) for s in (judged, "ood")
            )
            if inside and outside:
                top = math.log(len(task.spec.classes)) if task.spec.classes else None
                seen, unseen = ((data + model).numpy() for data, model in (inside, outside))
                results["ood"][name] = separation(seen, unseen, top)
    return results | {
        "default_method": default,
        "verdict": verdict(losses, default, judged),
        "reliability_axes": task.reliability_axes,
        "data": {
            "examples": {name: shards.examples for name, shards in bench.dataset.splits.items()},
            "classes": task.spec.classes,
        },
        "posterior": {
            "weights": snapshot.layout.size,
            "collections": snapshot.counts,
            "rank": snapshot.held,
        },
        "settings": redact_tree(evaluator.settings.model_dump()),
    }


def _cost(evaluator: Evaluator, method: Method) -> dict[str, float]:
    """`epochs` counts passes over the training data, those of all chains and members together."""
    config, lasts = evaluator.bench.config, [read_last(run.checkpoints) for run in method.trained]
    epochs = config.train.epochs * len(lasts)
    if list(method.trained) == [evaluator.run]:
        alone = config.train.epochs - (0 if config.independent else config.start_epoch)
        mixes = method.recipe is None or method.recipe.mixture
        first_only = method.averages.members == 1 and method.recipe is None  # the last iterate
        if not first_only and (mixes or not config.independent):
            epochs += (config.swag.chains - 1) * alone
    return {
        "epochs": epochs,
        "training_seconds": sum(last["seconds"] for last in lasts),
        "forward_passes": method.averages.members,
        "prediction_seconds": method.averages.seconds,
    }


def _write_predictor(
    evaluator: Evaluator,
    methods: Mapping[str, Method],
    default: str,
    thresholds: Mapping[str, float],
    out: RunFolder,
) -> None:
    world, config, folder = evaluator.world, evaluator.bench.config, out.predictor
    usable = {name: (method, method.recipe) for name, method in methods.items() if method.recipe}
    suffix = f"rank{world.rank}-{uuid.uuid4().hex[:8]}.arrow"
    files = world.each(
        lambda: {
            name: write_tensors(folder, f"batchnorm-{name}-{suffix}", method.averages.batchnorm)
            for name, (method, _) in usable.items()
            if method.averages.batchnorm
        }
    )

    def outputs(name: str) -> list[tuple[str, bool]]:
        """Each column's name, and whether it is text."""
        one = methods[name].averages[evaluator.splits[0]][:1]
        columns = output_columns(evaluator.bench.task, one, thresholds.get(name))
        return [
            (column, np.asarray(values).dtype.kind in "OU") for column, values in columns.items()
        ]

    record = {
        "model": redact_tree(config.model.model_dump()) | {"weights": None},
        "seed": initial_seed(config),
        "task": config.task,
        "spec": evaluator.bench.dataset.spec.model_dump(),
        "batch_size": evaluator.settings.batch_size,
        "posterior": predictor.posterior_tag(evaluator.posterior.snapshot.manifest),
        "default": default,
        "methods": {
            name: {
                "recipe": asdict(recipe),
                "temperature": method.temperature,
                "conformal_threshold": thresholds.get(name),
                "outputs": outputs(name),
                "batchnorm": [own[name] for own in files if name in own],
            }
            for name, (method, recipe) in usable.items()
        },
    }
    world.first(lambda: predictor.write_predictor(folder, record))
