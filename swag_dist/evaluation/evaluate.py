"""Evaluates a trained run, method by method, into its pending folder."""

from functools import partial

from swag_dist.errors import StorageError, SwagError
from swag_dist.evaluation.geometry import loss_along_directions
from swag_dist.evaluation.progress import has_result, save_result
from swag_dist.evaluation.results import write_results
from swag_dist.evaluation.scoring import MethodScoring
from swag_dist.methods.base import Method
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
        try:
            _evaluate_method(context, method)
        except SwagError as error:
            if method.essential or isinstance(error, StorageError):
                raise
            failures[method.name] = str(error)
    experiments = {}
    if context.settings.geometry:
        experiments["geometry"] = loss_along_directions(context, context.settings.geometry)
    context.announce("writing results")
    finished = [method for method in methods if method.name not in failures]
    world.first(partial(write_results, context, finished, failures, experiments))


def _evaluate_method(context: FitContext, method: Method) -> None:
    for training in method.trainings():
        if failure := read_if_present(context.run.pending.failure(training.name)):
            raise SwagError(failure["message"])
    context.announce(f"evaluating {method.name}")
    fitted = method.fit(context)
    context.announce(f"evaluating {method.name}")
    result, losses = MethodScoring(context, method, fitted).run()
    context.world.first(context.reporter.check_ownership)
    context.world.first(partial(save_result, context.run, method.name, result, losses))
