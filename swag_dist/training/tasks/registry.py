"""The task that a config names, or that its data implies."""

from swag_dist.errors import UsageError, suggest
from swag_dist.plugins import TASKS, load
from swag_dist.training.config.sections.task import TaskConfig
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.distribution import Distribution
from swag_dist.training.tasks.regression import MultiTargetRegression, Regression
from swag_dist.user_code import call_with_settings, import_object, wrap_user_errors


def regression_for(spec: Spec) -> Task:
    """The form of regression that suits the target and the model's outputs."""
    if len(spec.target_shape) == 1:
        return MultiTargetRegression(spec)
    if spec.grid:
        return Distribution(spec)
    return Regression(spec)


def user_task_class(name: str | None) -> type[Task] | None:
    """Import the task that a config names as `module:Class`. Return None for a built-in one, or for none."""
    if name is None or name in TASKS:
        return None
    if ":" not in name:
        raise UsageError(
            f"task is {name!r}, but should be {', '.join(TASKS)} or module:Class."
            + suggest(name, TASKS)
        )
    kind = import_object(name)
    if not (isinstance(kind, type) and issubclass(kind, Task)):
        raise UsageError(f"The task {name} should be a subclass of swag_dist.Task.")
    return kind


def build_task(named: TaskConfig | str | None, spec: Spec) -> Task:
    """Make the task that the config names, or else the one that suits the data's target."""
    settings = TaskConfig.model_validate(named)
    kind = user_task_class(settings.name) or load(TASKS[settings.name or spec.task])
    with wrap_user_errors(f"The task {settings.name}"):
        task: Task = call_with_settings(kind, "task.args", settings.args, spec)
    if not hasattr(task, "spec"):
        raise UsageError(f"The __init__ of {settings.name} must call super().__init__(spec).")
    return task
