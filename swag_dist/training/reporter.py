"""What the loop and the evaluation tell the outside, and ask of it."""

from collections.abc import Mapping, Sequence

from swag_dist.core.store.checkpoint import TrainingState
from swag_dist.core.store.run import RunFolder


class Reporter:
    """The interface, which by itself reports nothing."""

    def progress(self, stage: str, done: int, total: int) -> None:
        """Report how far a stage is. It is called at every step, so it must be quick."""

    def warn(self, message: str) -> None:
        """Report something that the user should hear at once."""

    def measured(self, speed: Mapping[str, float]) -> None:
        """Report how fast an `epoch` of the run's own training went."""

    def logged(self, rows: Sequence[Mapping[str, float]]) -> None:
        """Report the figures of some steps of the run's own training, each with its `step` and `time`."""

    def committed(self, run: RunFolder, state: TrainingState) -> None:
        """Called on every rank of a training, once a checkpoint of it is complete."""

    def asks_to_stop(self) -> bool:
        """Whether the user wants a checkpoint now, and then no more training. It must be quick."""
        return False

    def check_ownership(self) -> None:
        """Raise if this job may no longer write the run."""

    def close(self) -> None:
        """Finish reporting."""
