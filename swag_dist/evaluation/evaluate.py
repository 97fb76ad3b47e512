"""Evaluates a trained run, method by method, into its pending folder."""

from functools import partial
from typing import Any

from swag_dist.errors import HardwareError, StorageError, SwagError
from swag_dist.evaluation.examples import segmented_examples, sure_and_unsure
from swag_dist.evaluation.geometry import loss_along_directions
from swag_dist.evaluation.progress import MethodResult, has_result, save_result
from swag_dist.evaluation.results import method_record, write_results
from swag_dist.evaluation.scoring import MethodScoring, temperature_warnings
from swag_dist.methods.base import Fitted, Method
from swag_dist.methods.context import FitContext
from swag_dist.methods.registry import methods_for
from swag_dist.store.run import read_if_present


def evaluate_run(context: FitContext) -> None:
    """Call on every rank, after `start_evaluation` and the baselines' trainings."""
    world, failures = context.world, {}
    methods = methods_for(context.config, has_validation=context.has_validation)
    for method in methods:
        if world.first(partial(has_result, context.run, method.name)):
            continue
        if failure := world.first(partial(_failed_training, context, method)):
            failures[method.name] = failure
            continue
        try:
            _evaluate_method(context, method)
        except SwagError as error:
            # A shard that fails alone leaves the others in a collective, so they can't go on.
            ends_job = method.essential or context.posterior.sharded
            if ends_job or isinstance(error, StorageError | HardwareError):
                raise
            failures[method.name] = str(error)
    experiments: dict[str, Any] = {}
    if context.settings.geometry:
        experiments["geometry"] = loss_along_directions(context, context.settings.geometry)
    if context.task.spec.has_masks and context.task.spec.kind == "image":
        experiments["examples"] = segmented_examples(context)
    if context.settings.examples:
        experiments["predictions"] = sure_and_unsure(context, context.settings.examples)
    context.announce("writing results")
    finished = [method for method in methods if method.name not in failures]
    world.first(partial(write_results, context, finished, failures, experiments, context.health()))


def _failed_training(context: FitContext, method: Method) -> str | None:
    found = (read_if_present(context.run.pending.failure(own.name)) for own in method.trainings())
    return next((failure["message"] for failure in found if failure), None)


def _evaluate_method(context: FitContext, method: Method) -> None:
    context.announce(f"evaluating {method.name}")
    fitted, splits = context.fitted(method), context.splits
    context.announce(f"evaluating {method.name}")
    scored = MethodScoring(
        splits, context.settings, fitted.ensemble, fitted.temperature, guarantees=method.predicts
    ).run()

    entries = scored.entries | {
        "cost": _training_cost(context, method, fitted) | scored.entries["cost"]
    }
    chosen, losses, warnings = dict(fitted.chosen), {"judged": scored.losses}, []
    if fitted.calibration:
        chosen["temperature"], losses["fit"] = fitted.temperature, fitted.calibration.losses
        if method.preference:  # only the default method's warnings are shown
            warnings = temperature_warnings(splits, fitted.ensemble, fitted.temperature)
    if chosen:
        entries["fitted"] = chosen
    members = context.store(fitted.ensemble) if method.predicts else None

    def save() -> None:
        context.reporter.check_ownership()
        record = None
        if members:
            record = method_record(
                splits,
                scored,
                context.run.pending.predictor,
                context.settings.conformal_level,
                ensemble=members,
                temperature=fitted.temperature,
                caveats=list(fitted.caveats),
                splits_uncertainty=fitted.splits_uncertainty,
            )
        result = MethodResult(
            metrics=scored.metrics,
            entries=entries,
            curves=fitted.curves,
            diagnostics=fitted.diagnostics,
            warnings=[*warnings, *scored.warnings, *fitted.caveats],
            advice=list(fitted.advice),
            keeps_draws=fitted.keeps_draws,
            objective=fitted.calibration.objective if fitted.calibration else None,
            predictor=record,
        )
        save_result(context.run, method.name, result, losses)

    context.world.first(save)


def _training_cost(context: FitContext, method: Method, fitted: Fitted) -> dict[str, float | None]:
    """`epochs` counts passes over the training data, those of all chains and members together."""
    config = context.config
    runs = [context.folder_of(training) for training in method.trainings()] or [context.run]
    trainings = [training.config(config) for training in method.trainings()] or [config]
    shared_epochs = 0 if config.independent else config.start_epoch
    of_other_chains = (fitted.ensemble.chains - 1) * (config.train.epochs - shared_epochs)
    if (seconds := context.training_seconds(runs)) is None:
        return {"epochs": None, "training_seconds": None}
    return {
        "epochs": sum(own.train.epochs for own in trainings)
        + of_other_chains
        + fitted.extra_epochs,
        "training_seconds": seconds + fitted.extra_seconds,
    }
