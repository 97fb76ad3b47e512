"""The config's section `task`."""

from typing import Any

from pydantic import model_validator

from swag_dist.training.config.sections.base import Section


class TaskConfig(Section):
    """The loss, the predictive distribution and the metrics. `task: NAME` is short for `task.name`."""

    name: str | None = None
    """`classification`, `regression`, `multilabel`, `segmentation`, `language_model`, or your own
    as `module:Class`. By default it follows from the data."""
    args: dict[str, Any] = {}
    """Keyword arguments for a task of your own."""

    @model_validator(mode="before")
    @classmethod
    def _name_alone(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str | None) else value
