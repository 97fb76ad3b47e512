"""The task that a config names, or that its data implies."""

from swag_dist.errors import UsageError, suggest
from swag_dist.plugins import TASKS, load
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.distribution import Distribution
from swag_dist.training.tasks.regression import MultiTargetRegression, PointRegression, Regression
from swag_dist.user_code import import_object, wrap_user_errors


def regression_for(spec: Spec) -> Task:
    """The form of regression that suits the target and the model's outputs."""
    if len(spec.target_shape) == 1:
        return MultiTargetRegression(spec)
    if spec.grid:
        return Distribution(spec)
    return PointRegression(spec) if spec.noise_std else Regression(spec)


def build_task(name: str | None, spec: Spec) -> Task:
    """Make the task that the config names, or else the one that suits the data's target."""
    name = name or spec.task
    if name in TASKS:
        task: Task = load(TASKS[name])(spec)
        return task
    if ":" not in name:
        raise UsageError(
            f"task is {name!r}, but should be {', '.join(TASKS)} or module:Class."
            + suggest(name, TASKS)
        )
    kind = import_object(name)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UsageError(f"The task {name} should be a subclass of swag_dist.Task.")
    with wrap_user_errors(f"The task {name}"):
        return kind(spec)
