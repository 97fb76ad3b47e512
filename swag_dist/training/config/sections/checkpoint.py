"""The config's section `checkpoint`."""

import warnings
from typing import Annotated

from pydantic import Field

from swag_dist.training.config.sections.base import Count, Section


class CheckpointConfig(Section):
    """How a run protects itself against failures."""

    every_steps: Count | None = None
    """Writes a checkpoint this often, besides the one after each epoch. Set it if epochs are
    long."""
    keep: Annotated[int, Field(ge=2)] = 2
    """Checkpoints to keep. An older one is used if the newest is damaged."""
    background: bool | None = None
    """Writes from a host copy while training goes on. By default it does so on a GPU or an object
    store. Turn it off to save that memory."""


# What it shadows is `ABCMeta.register`, which nothing here uses.
warnings.filterwarnings("ignore", 'Field name "register"')
