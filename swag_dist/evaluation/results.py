"""Evaluates a stored run, and writes `results.json` and what `predict` needs."""

import math
import uuid
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from swag_dist.evaluation import coverage
from swag_dist.evaluation.baselines import baseline_methods
from swag_dist.evaluation.diagnostics import warnings_from
from swag_dist.evaluation.geometry import loss_along_directions
from swag_dist.evaluation.inference import SHIFT
from swag_dist.evaluation.methods import Evaluator, Method
from swag_dist.evaluation.out_of_domain import separation
from swag_dist.evaluation.verdict import verdict
from swag_dist.inference.calibration import choose_posterior, evidence_ratio
from swag_dist.inference.columns import output_columns
from swag_dist.inference.conformal import Conformal, conformal_scores, tie_breakers
from swag_dist.models.build import initial_seed
from swag_dist.redaction import redact_tree
from swag_dist.store import predictor
from swag_dist.store.arrow import write_tensors
from swag_dist.store.checkpoint import read_last
from swag_dist.store.documents import write_json
from swag_dist.store.run import RESULTS_VERSION, RunFolder
from swag_dist.tasks.base import Task

CHEAP = ("swa", "swa_temperature", "last_iterate", "sgd", "sgd_temperature")


def evaluate_run(evaluator: Evaluator, out: RunFolder) -> None:
    """Call on every rank. `results.json` is written last, and marks the run as finished."""
    methods = evaluator.swag_methods() | baseline_methods(evaluator)
    # Without validation data nothing is fitted; then the mixture, if there is one, is the default.
    fits = {n: m.fit for n, m in methods.items() if m.fit and n.endswith("_calibrated")}
    drawn = {name: fit for name, fit in fits.items() if methods[name].fitted["scale"]}
    default = "multiswag" if "multiswag" in methods else "swag"
    if fits:
        default = choose_posterior(drawn, {n: fit for n, fit in fits.items() if n not in drawn})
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
        results["warnings"] = _warnings(evaluator, methods[default], results)
        write_json(out.results, _finite({"format_version": RESULTS_VERSION} | results))

    evaluator.world.first(write)


def _warnings(evaluator: Evaluator, default: Method, results: dict[str, Any]) -> list[str]:
    settings, task, name = evaluator.settings, evaluator.bench.task, results["default_method"]
    level, examples = settings.conformal_level, results["data"]["examples"].get("validation", 0)
    found = [*evaluator.bench.dataset.warnings]
    found += [f"{n} is missing from the results. {why}" for n, why in evaluator.failures.items()]
    found += coverage.validation_size_warning(examples, level)
    if default.fit and type(task).temper is not Task.temper:
        rows, targets = evaluator.fit_rows, evaluator.bench.targets("validation")
        averaged = default.averages["validation"][rows]
        ratio = evidence_ratio(task, averaged, targets[rows], default.temperature)
        found += coverage.weak_temperature_warning(ratio, examples)
    if level and name in results["conformal_by_class"]:
        if settings.conformal == "per_class":
            held_out = evaluator.bench.targets("validation")[evaluator.conformal_rows]
            found += coverage.rare_classes_warning(
                held_out, examples, level, task.spec.classes or []
            )
        else:
            found += coverage.uncovered_classes_warning(results["conformal_by_class"][name], level)
    return found + _caveats(name, default) + warnings_from(results["diagnostics"])


def _caveats(name: str, method: Method) -> list[str]:
    if method.fitted.get("scale") != 0:
        return []
    return [
        f"{name} makes no draws (scale 0), as the mean alone was clearly better on validation "
        "data. Far from the training data its predictions can then be confidently wrong. "
        "`predict --method swag` always draws."
    ]


def _finite(value: Any) -> Any:
    """JSON has no NaN or infinity: they become null."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _thresholds(evaluator: Evaluator, methods: Mapping[str, Method]) -> dict[str, Conformal]:
    rows, settings, task = evaluator.conformal_rows, evaluator.settings, evaluator.bench.task
    kind, level, fitted = settings.conformal, settings.conformal_level, {}
    for name, method in methods.items() if level and len(rows) else ():
        averaged, targets = (
            evaluator.predictions(method, "validation"),
            evaluator.bench.targets("validation"),
        )
        uniform = tie_breakers(len(targets), settings.seed)
        scores = conformal_scores(kind, task, averaged[rows], targets[rows], uniform[rows])
        if method.recipe and scores is not None and level and scores.isfinite().all():
            fitted[name] = Conformal.fit(kind, level, task, scores, targets[rows])
    return fitted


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
    thresholds: Mapping[str, Conformal],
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
            "conformal_by_class",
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
        if name in thresholds:
            assessed, classes = thresholds[name].assess(task, averaged, targets), task.spec.classes
            results["conformal"][name] = coverage.coverage_figures(
                thresholds[name], evaluator.settings.conformal_level, assessed, sets=bool(classes)
            )
            if classes:
                results["conformal_by_class"][name] = coverage.coverage_by_class(
                    assessed, targets, classes
                )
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
        "verdict": verdict(
            losses,
            {name: own["nll"] for name, own in results["validation"].items()},
            default=default,
            cheap=[name for name in CHEAP if name in methods],
            split=judged,
        ),
        "failures": evaluator.failures,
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
    thresholds: Mapping[str, Conformal],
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
        "code": evaluator.run.code.files(),
        "methods": {
            name: {
                "recipe": asdict(recipe),
                "temperature": method.temperature,
                "conformal": asdict(thresholds[name]) if name in thresholds else None,
                "caveats": _caveats(name, method),
                "outputs": outputs(name),
                "batchnorm": [own[name] for own in files if name in own],
            }
            for name, (method, recipe) in usable.items()
        },
    }
    world.first(lambda: predictor.FORMAT.write(folder / predictor.FILE, record))
