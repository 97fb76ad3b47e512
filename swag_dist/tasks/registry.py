"""The task that a config names, or that its data implies."""

from collections.abc import Callable

from swag_dist.data.spec import Spec
from swag_dist.errors import UsageError, suggest
from swag_dist.tasks.base import Task
from swag_dist.tasks.classification import Classification
from swag_dist.tasks.distribution import Distribution
from swag_dist.tasks.language import LanguageModel
from swag_dist.tasks.multilabel import Multilabel
from swag_dist.tasks.regression import MultiTargetRegression, PointRegression, Regression
from swag_dist.tasks.segmentation import Segmentation
from swag_dist.user_code import import_object, wrap_user_errors


def _regression(spec: Spec) -> Task:
    if len(spec.target_shape) == 1:
        return MultiTargetRegression(spec)
    if spec.grid:
        return Distribution(spec)
    return PointRegression(spec) if spec.noise_std else Regression(spec)


BUILT_IN: dict[str, Callable[[Spec], Task]] = {
    "classification": Classification,
    "regression": _regression,
    "multilabel": Multilabel,
    "segmentation": Segmentation,
    "language_model": LanguageModel,
}


def build_task(name: str | None, spec: Spec) -> Task:
    name = name or spec.task
    if name in BUILT_IN:
        return BUILT_IN[name](spec)
    if ":" not in name:
        raise UsageError(
            f"task is {name!r}, but should be {', '.join(BUILT_IN)} or module:Class."
            + suggest(name, BUILT_IN)
        )
    kind = import_object(name)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UsageError(f"The task {name} should be a subclass of swag_dist.Task.")
    with wrap_user_errors(f"The task {name}"):
        return kind(spec)
