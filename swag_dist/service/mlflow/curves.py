"""Turns what a training has written of its epochs, its steps and its nodes' load into MLflow's metrics."""

from collections.abc import Iterator

from swag_dist.core.store.journal import JournalReader
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.service.mlflow.client import Point


class Curves:
    """Follows one training's folder."""

    def __init__(self, run: RunFolder) -> None:
        self._run, self._steps = run, JournalReader(run.steps)
        self._nodes: dict[str, JournalReader] = {}
        self._first_samples: dict[str, float] = {}  # their times, by node

    def points(self) -> Iterator[Point]:
        """Yield the points that are new since the last call, and some that aren't.

        Only epochs that a checkpoint holds are in the history, so none is ever taken back. Steps come as they are
        made, and those that a resumed run makes again keep their first figures.
        """
        for group, file in (("epoch", self._run.history), ("speed", self._run.speed)):
            for row in read_if_present(file, []):
                for name in row.keys() - {"epoch", "step"}:
                    yield Point(f"{group}/{name}", row[name], row["epoch"])
        for row in self._steps.recent_rows():
            for name in row.keys() - {"step", "time"}:
                yield Point(f"step/{name}", row[name], int(row["step"]), row["time"])
        yield from self._system_points()

    def _system_points(self) -> Iterator[Point]:
        """Their steps are the seconds since the node's first sample."""
        for node in self._run.system.children():
            journal = self._nodes.setdefault(node, JournalReader(self._run.system / node))
            for row in journal.recent_rows():
                second = round(row["time"] - self._first_samples.setdefault(node, row["time"]))
                for name in row.keys() - {"time"}:
                    yield Point(f"system/{node}/{name}", row[name], second, row["time"])
