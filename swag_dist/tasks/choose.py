"""The task that a config names, or that its data implies."""

from swag_dist.data.index import Spec
from swag_dist.errors import UsageError, suggest
from swag_dist.tasks.base import Task
from swag_dist.tasks.classification import Classification
from swag_dist.tasks.language import LanguageModel
from swag_dist.tasks.multi_target import MultiTargetRegression
from swag_dist.tasks.multilabel import Multilabel
from swag_dist.tasks.regression import PointRegression, Regression
from swag_dist.tasks.segmentation import Segmentation
from swag_dist.user_code import import_object, wrap_user_errors

BUILT_IN: dict[str, type[Task]] = {
    "classification": Classification,
    "regression": Regression,
    "multilabel": Multilabel,
    "segmentation": Segmentation,
    "language_model": LanguageModel,
}


def _implied(spec: Spec) -> str:
    if spec.is_language:
        return "language_model"
    if spec.labels:
        return "multilabel"
    return "segmentation" if spec.has_masks else "classification" if spec.classes else "regression"


def build_task(name: str | None, spec: Spec) -> Task:
    name = name or _implied(spec)
    if name in BUILT_IN and name != _implied(spec):
        raise UsageError(
            f"task is {name}, but the data was packed for {_implied(spec)}. Set task=null, or pack "
            f"with --task {name}."
        )
    if name == "regression" and len(spec.target_shape) == 1:
        return MultiTargetRegression(spec)
    if name == "regression" and spec.noise_std:
        return PointRegression(spec)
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
