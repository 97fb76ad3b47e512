"""The config's section `run`."""

import re
from typing import Annotated, Any

from pydantic import Field, field_validator

from swag_dist.training.config.sections.base import Natural, Section


class RunConfig(Section):
    """Where a run is kept, and what makes it repeatable."""

    name: str = "run"
    """The run's folder, inside `run.storage`. By default it is the config file's name. Give each
    experiment its own, because the same name resumes the same run."""
    storage: Annotated[str, Field(min_length=1)] = "runs"
    """The folder or `s3://` URI that holds runs. On a cluster, every node must be able to reach
    it."""
    seed: Natural = 0
    """Seeds the initial weights, the data order and dropout. Change it to see how much results vary
    by chance."""
    code: str | None = None
    """The folder with your model's or task's module. Set it if that is neither in the working
    directory nor beside the config."""

    @field_validator("name", mode="before")
    @classmethod
    def _folder_name(cls, name: Any) -> str:
        if isinstance(name, bool | None) or not re.fullmatch(r"[^\W_][\w.+ -]{0,127}", str(name)):
            raise ValueError(
                "it names a folder: start with a letter or digit, and go on with those or . _ - +"
            )
        return str(name)
