"""Finds the methods, by looking at the files of this package."""

import inspect
import pkgutil
from importlib import import_module

from swag_dist import methods
from swag_dist.config.schema import Config
from swag_dist.methods.base import Method, Training


def _defined_in(name: str) -> list[type[Method]]:
    module = import_module(f"{methods.__name__}.{name}")
    return [
        kind
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if issubclass(kind, Method) and kind.__module__ == module.__name__ and "name" in vars(kind)
    ]


def methods_for(config: Config, *, has_validation: bool = True) -> list[Method]:
    """The methods of a run, in the order of their rows."""
    always = [file.name for file in pkgutil.iter_modules(methods.__path__) if not file.ispkg]
    kinds = {kind for name in always for kind in _defined_in(name)}
    asked = {kind for name in config.baselines.methods for kind in _defined_in(f"baselines.{name}")}
    brought = {name for kind in asked for name in kind.also_runs}
    kinds |= asked | {kind for name in brought for kind in _defined_in(f"baselines.{name}")}
    ordered = [kind(config) for kind in sorted(kinds, key=lambda kind: (kind.position, kind.name))]
    return [m for m in ordered if m.applies() and (has_validation or not m.needs_validation)]


def trainings_for(config: Config) -> list[Training]:
    """The extra trainings that a run's methods need, each once."""
    needed = (training for method in methods_for(config) for training in method.trainings())
    return list({training.name: training for training in needed}.values())
