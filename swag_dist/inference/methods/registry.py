"""Finds the methods, by looking at the files of this package."""

import inspect
import pkgutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from swag_dist.errors import UsageError
from swag_dist.inference import methods
from swag_dist.inference.calibration.temperature import choose_posterior, is_clear_gain
from swag_dist.inference.methods.base import JobMethod, Method, Training
from swag_dist.inference.methods.context import FitContext
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.evaluate import EvaluateConfig

_STANDARD_ERRORS = 2.0  # by which one chain must beat the mixture


def _defined_in(name: str) -> list[type[Method]]:
    module = import_module(f"{methods.__name__}.{name}")
    return [
        kind
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, Method) and kind.__module__ == module.__name__ and "name" in vars(kind)
    ]


def _kinds_in(package: str = "") -> set[type[Method]]:
    files = pkgutil.iter_modules([str(Path(folder, package)) for folder in methods.__path__])
    names = [f"{package}.{file.name}".lstrip(".") for file in files if not file.ispkg]
    return {kind for name in names for kind in _defined_in(name)}


def kinds_named(names: Collection[str]) -> list[type[Method]]:
    """Return the methods' classes with these names, in the order of their rows."""
    kinds = [kind for kind in _kinds_in() | _kinds_in("baselines") if kind.name in names]
    return sorted(kinds, key=lambda kind: (kind.position, kind.name))


def _applying(found: Iterable[Method], has_validation: bool) -> list[Method]:
    ordered = sorted(found, key=lambda method: (method.position, method.name))
    return [
        method
        for method in ordered
        if method.applies() and (has_validation or not method.needs_validation)
    ]


def posterior_methods(
    settings: EvaluateConfig, chains: int, *, has_validation: bool = True
) -> list[Method]:
    """Return the methods that need only a model and its posterior, in the order of their rows."""
    kinds = [kind for kind in _kinds_in() if not issubclass(kind, JobMethod)]
    return _applying((kind(settings, chains) for kind in kinds), has_validation)


def methods_for(config: Config, *, has_validation: bool = True) -> list[Method]:
    """The methods of a job, in the order of their rows."""
    asked = {kind for name in config.baselines.methods for kind in _defined_in(f"baselines.{name}")}
    brought = {name for kind in asked for name in kind.also_runs}
    asked |= {kind for name in brought for kind in _defined_in(f"baselines.{name}")}
    found = (
        kind(config) if issubclass(kind, JobMethod) else kind(config.evaluate, config.swag.chains)
        for kind in _kinds_in() | asked
    )
    return _applying(found, has_validation)


def preferred(context: FitContext) -> dict[str, Method]:
    """The methods that compete to be the default: those with the highest preference."""
    found = posterior_methods(
        context.settings, context.posterior.chains, has_validation=context.has_validation
    )
    if (
        context.out_of_fold
    ):  # each example is scored by one chain, so validation can't show what mixing gains
        found = [method for method in found if method.mixture]
    highest = max(method.preference for method in found if method.predicts)
    return {
        method.name: method for method in found if method.predicts and method.preference == highest
    }


def best_swag_method(context: FitContext) -> Method:
    """Return the form of SWAG with the highest preference. Among several, it is the best on validation data.

    Independent chains disagree on inputs of another kind, which validation can't show. So one of them replaces their
    mixture only if it is clearly better.
    """
    rivals = preferred(context)
    fitted = {name: method.fitted(context) for name, method in rivals.items() if len(rivals) > 1}
    if not (fits := {name: fit.calibration for name, fit in fitted.items() if fit.calibration}):
        return next(iter(rivals.values()))
    with_draws = {name: fit for name, fit in fits.items() if fitted[name].keeps_draws}
    without_draws = {name: fit for name, fit in fits.items() if name not in with_draws}
    best = choose_posterior(with_draws, without_draws)
    for name, fit in fits.items() if context.posterior.snapshot.independent else ():
        gains = fit.losses - fits[best].losses
        if (
            rivals[name].mixture
            and gains.isfinite().all()
            and not is_clear_gain(gains, _STANDARD_ERRORS)
        ):
            best = name
    return rivals[context.agree(best)]


def shipped_method(context: FitContext) -> Method:
    """Return the method that `predict` uses by default.

    It is the `best_swag_method`, unless a fallback replaces it: `initial`, `blend` or `gradient_boosting`, in turn.
    """
    best = best_swag_method(context)
    if context.job is None or not context.has_validation:
        return best
    for method in methods_for(context.job.config):
        if method.is_fallback and method.suits(context.task):
            with suppress(UsageError):  # its own row then says why it failed
                best = method if method.replaces(context, best.fitted(context)) else best
    return best


def trainings_for(config: Config) -> list[Training]:
    """The extra trainings that a run's methods need, each once."""
    needed = (training for method in methods_for(config) for training in method.trainings())
    return list({training.name: training for training in needed}.values())
