"""Evaluates a trained run, method by method, into its pending folder."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from swag_dist.core.posterior.gaussian import Gaussian
from swag_dist.core.posterior.summary import health_figures
from swag_dist.core.store.checkpoint import read_last
from swag_dist.core.store.predictor import (
    ColumnsRecord,
    FamiliarityRecord,
    PredictorRecord,
    posterior_tag,
    write_predictor,
)
from swag_dist.core.store.results import PosteriorFigures
from swag_dist.core.store.run import read_if_present
from swag_dist.errors import HardwareError, StorageError, SwagError
from swag_dist.inference.evaluation.advice import (
    IN_A_JOB,
    IN_OWN_LOOP,
    iterates_advice,
    stopping_warnings,
    training_advice,
    warnings_from,
)
from swag_dist.inference.evaluation.coverage import validation_size_warning
from swag_dist.inference.evaluation.examples import segmented_examples, sure_and_unsure
from swag_dist.inference.evaluation.familiarity import fit_familiarity
from swag_dist.inference.evaluation.geometry import loss_along_directions
from swag_dist.inference.evaluation.importance import describe_columns
from swag_dist.inference.evaluation.progress import (
    default_name,
    has_result,
    read_result,
    save_result,
)
from swag_dist.inference.evaluation.results import MethodResult, method_record, write_results
from swag_dist.inference.evaluation.scoring import MethodScoring, temperature_warnings
from swag_dist.inference.hooks.early_stopping import kept_epochs, optimism
from swag_dist.inference.methods.base import Method
from swag_dist.inference.methods.context import FitContext, Fitted
from swag_dist.inference.methods.registry import best_swag_method, preferred
from swag_dist.redaction import redact_tree
from swag_dist.training.models.build import initial_seed


def evaluate_run(context: FitContext, methods: Sequence[Method], task: str | None) -> None:
    """Fit and score every method, and write the results and the predictor.

    Call on every rank, once all trainings have finished. `task` is as the user named it.
    """
    world, failures = context.world, {}
    methods = [method for method in methods if method.suits(context.task)]
    for method in methods:
        if world.first(partial(has_result, context.run, method.name)):
            continue
        if failure := world.first(partial(_failed_training, context, method)):
            failures[method.name] = failure
            continue
        try:
            evaluate_method(context, method)
        except SwagError as error:
            # A shard that fails alone leaves the others in a collective, so they can't go on.
            ends_job = method.essential or context.posterior.sharded
            if ends_job or isinstance(error, StorageError | HardwareError):
                raise
            failures[method.name] = str(error)
    experiments: dict[str, Any] = {}
    if context.settings.geometry:
        experiments["geometry"] = loss_along_directions(context, context.settings.geometry)
    if examples := segmented_examples(context):
        experiments["examples"] = examples
    if context.settings.examples:
        experiments["predictions"] = sure_and_unsure(context, context.settings.examples)
    familiarity, experiments["unfamiliar"] = fit_familiarity(context)
    if columns := describe_columns(context):
        experiments["importance"] = columns.importance
    context.announce("writing results")
    finished = [method for method in methods if method.name not in failures]
    default, health = default_name(context), _health(context)
    world.first(partial(_write_predictor, context, finished, default, task, familiarity, columns))
    has_trees = any(method.uses_trees and method.name == default for method in finished)
    swag = best_swag_method(context).name if has_trees else None
    world.first(
        partial(_write_results, context, finished, default, swag, health, failures, experiments)
    )


def _failed_training(context: FitContext, method: Method) -> str | None:
    found = (
        read_if_present(context.run.pending.failure(training.name))
        for training in method.trainings()
    )
    return next((failure["message"] for failure in found if failure), None)


def evaluate_method(context: FitContext, method: Method) -> None:
    """Fit and score one method, and store its result in the pending folder. Call on every rank."""
    context.announce(f"evaluating {method.name}")
    fitted, splits = method.fitted(context), context.splits
    is_stored = method.predicts and (
        fitted.is_worth_storing or method.name == default_name(context)
    )
    context.announce(f"evaluating {method.name}")
    scored = MethodScoring(
        splits,
        context.settings,
        fitted.ensemble,
        fitted.temperature,
        guarantees=is_stored,
        knots=None if fitted.calibration else (),
    ).run()

    entries = scored.entries | {
        "cost": _training_cost(context, method, fitted) | scored.entries["cost"]
    }
    chosen, warnings = dict(fitted.chosen), []
    may_be_default = method.uses_trees or method.name in preferred(context)
    is_default = may_be_default and method.name == default_name(context)
    if fitted.calibration:
        chosen |= fitted.temperature.figures
        if is_default:  # only its warnings are shown
            warnings = temperature_warnings(splits, fitted.ensemble, fitted.temperature)
    if chosen:
        entries["fitted"] = chosen
    members = context.store(fitted.ensemble) if is_stored else None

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
                temperature=fitted.temperature.value,
                temperature_slope=fitted.temperature.slope,
                caveats=list(fitted.caveats),
                splits_uncertainty=fitted.splits_uncertainty,
            )
        result = MethodResult(
            metrics=scored.metrics,
            corrupted_losses=scored.corrupted_losses,
            entries=entries,
            curves=fitted.curves,
            diagnostics=fitted.diagnostics,
            warnings=[*warnings, *scored.warnings, *fitted.caveats],
            predictor=record,
        )
        save_result(context.run, method.name, result, scored.losses)

    context.world.first(save)


def _training_cost(context: FitContext, method: Method, fitted: Fitted) -> dict[str, float | None]:
    """`epochs` counts passes over the training data, those of all chains and members together."""
    if context.job is None or method.rival or not fitted.was_trained:
        return {"epochs": None, "training_seconds": None}
    config = context.job.config
    runs = [training.folder(context.run) for training in method.trainings()] or [context.run]
    trainings = [training.config(config) for training in method.trainings()]
    # The run's own training went on past the window that it keeps, if it stopped early.
    own_epochs = len(read_last(context.run.checkpoints)["history"])
    shared_epochs = 0 if config.independent else config.start_epoch
    of_other_chains = (fitted.ensemble.chains - 1) * (own_epochs - shared_epochs)
    epochs = (sum(training.train.epochs for training in trainings) or own_epochs) + of_other_chains
    seconds = sum(read_last(run.checkpoints)["seconds"] for run in runs)
    return {
        "epochs": epochs + fitted.extra_epochs,
        "training_seconds": seconds + fitted.extra_seconds,
    }


def _health(context: FitContext) -> dict[str, Any]:
    """The posterior's diagnostics, which a job has computed while it trained."""
    if context.job:
        return context.world.first(lambda: read_last(context.run.checkpoints)["diagnostics"] or {})
    posterior = context.posterior
    summary = posterior.summary(Gaussian([posterior.state(c) for c in range(posterior.chains)]))
    return health_figures(summary, posterior.chains, posterior.snapshot.independent)


def _write_predictor(
    context: FitContext,
    methods: Sequence[Method],
    default: str,
    task: str | None,
    familiarity: FamiliarityRecord | None,
    columns: ColumnsRecord | None,
) -> None:
    records = {
        method.name: read_result(context.run, method.name)[0].predictor for method in methods
    }
    building: dict[str, Any] = {"model": {}, "seed": 0, "needs_model": True}
    if context.job:
        config, snapshot = context.job.config, context.posterior.snapshot
        values = (
            sum(parameter.numel() for parameter in context.model.parameters())
            + snapshot.layout.size
        )
        building = {
            "model": redact_tree(config.model.model_dump()) | {"weights": None},
            "task_args": redact_tree(config.task.args),
            "seed": initial_seed(config),
            "sharded_bytes": 4 * values if config.scaling.sharding == "fsdp" else None,
            "blocks": config.scaling.blocks,
        }
        raw = shards.raw if (shards := context.job.data.shards) else None
        if raw and raw.spec.backbone and raw.backbone_folder:
            file = building["backbone"] = raw.spec.backbone.weights
            (raw.backbone_folder / file["path"]).copy_to(
                context.run.pending.predictor / file["path"], durable=True
            )
    record = PredictorRecord(
        task=task,
        spec=context.task.spec.model_dump(),
        batch_size=context.settings.batch_size,
        posterior=posterior_tag(context.posterior.snapshot.manifest),
        default=default,
        methods={name: record for name, record in records.items() if record},
        code=context.run.code.files(),
        familiarity=familiarity,
        columns=columns,
        **building,
    )
    write_predictor(context.run.pending.predictor, record)


def _write_results(
    context: FitContext,
    methods: Sequence[Method],
    default: str,
    swag: str | None,
    diagnostics: dict[str, Any],
    failures: Mapping[str, str],
    experiments: Mapping[str, Any],
) -> None:
    run, snapshot, splits = context.run, context.posterior.snapshot, context.splits.splits
    remedies, data = (IN_A_JOB, context.job.data) if context.job else (IN_OWN_LOOP, None)
    windows = read_last(run.checkpoints).get("windows", []) if context.job else []
    advice = []
    if not windows:
        advice += training_advice(read_if_present(run.history, []))
        advice += iterates_advice(snapshot.counts, remedies)
    results, losses = {}, {}
    for method in methods:
        results[method.name], losses[method.name] = read_result(run, method.name)
        diagnostics |= results[method.name].diagnostics
    write_results(
        run.pending,
        context.splits,
        context.settings,
        results,
        losses,
        default=default,
        swag=swag,
        sizes=dict(data.sizes)
        if data
        else {name: split.examples for name, split in splits.items()},
        remedies=remedies,
        warnings=[
            *(data.warnings if data else ()),
            *(f"{name} is missing from the results. {why}" for name, why in failures.items()),
            *validation_size_warning(context.settings, context.task, splits.get("validation")),
            *(stopping_warnings(windows) if windows else warnings_from(diagnostics, remedies)),
        ],
        optimism=optimism(windows) if windows else 0,
        kept_epochs=kept_epochs(windows),
        advice=advice,
        failures=failures,
        posterior=PosteriorFigures(
            weights=snapshot.layout.size, collections=snapshot.counts, rank=snapshot.held
        ),
        diagnostics=diagnostics,
        **experiments,
    )
