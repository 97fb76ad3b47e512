"""The folder of a run (docs/reference/formats.md), and the small files through which it reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swag_dist.core.store import results as results_format
from swag_dist.core.store.documents import interpreting, read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.results import Results
from swag_dist.errors import FormatError
from swag_dist.keys import tag

PREDICTOR_FILE = "predictor.json"
_BASELINE_SETTINGS = "settings.json"


def read_if_present(file: Location, default: Any = None) -> Any:
    """For files that only report, and so may be missing or unreadable without harm."""
    try:
        return read_json(file)
    except FormatError:
        return default


class _Part:
    """A file or folder inside a run's."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __get__(self, run: "RunFolder", owner: type) -> Location:
        return run.root / self._path


@dataclass(frozen=True)
class RunFolder:
    """Says where each part of a run is stored."""

    root: Location

    config = _Part("config.yaml")
    first_config = _Part("config-trained.yaml")  # once `evaluate --replace` has replaced that
    code = _Part("code")
    lineage = _Part("lineage.json")  # what it was trained from, and which examples it has seen
    checkpoints = _Part("checkpoints")
    branches = _Part("branches")  # checkpoints of the burn-in, until baselines go on from them
    posterior = _Part("posterior")
    predictor = _Part("predictor")
    results = _Part("results.json")
    losses = _Part("losses.arrow")  # the default method's NLL of each test example
    report = _Part("report.html")
    figures = _Part("figures")
    history = _Part("history.json")  # a row for each epoch that a checkpoint holds
    speed = _Part("speed.json")  # each epoch's throughput, wait for data and GPU memory
    steps = _Part("steps")  # a journal of every so many steps' loss, gradient norm and throughput
    system = _Part("system")  # a journal for each node, of its load
    traces = _Part("traces")  # from torch.profiler
    sources = _Part("sources.json")  # its git commit and its data set, for MLflow
    accumulation = _Part("accumulation.json")  # what `train.accumulate=auto` has found to fit
    progress = _Part("progress.json")
    error = _Part("error.json")
    mlflow = _Part("mlflow.json")  # its run there, and any version in the registry
    stop = _Part("stop")  # while this exists, training ends at its next checkpoint
    pause = _Part("pause")  # the same, for a job that will go on at once with more workers
    halt = _Part(
        "halt"
    )  # while this exists, training writes a checkpoint within a few steps, and ends
    ray = _Part("ray")  # Ray Train's own record of the last start
    logs = _Part("logs")

    @property
    def trained(self) -> "RunFolder":
        """The run itself, also if this is the folder of one of its later evaluations."""
        is_evaluation = self.root.parent.name == "evaluations" and not self.posterior.exists()
        return RunFolder(self.root.parent.parent) if is_evaluation else self

    @property
    def pending(self) -> "RunFolder":
        """Where an evaluation is written, before it is published."""
        return RunFolder(self.root / "pending")

    def next_evaluation(self) -> "RunFolder":
        taken = [int(name) for name in (self.root / "evaluations").children() if name.isdigit()]
        return RunFolder(self.root / f"evaluations/{max(taken, default=0) + 1}")

    def log(self, rank: int) -> Location:
        return self.logs / f"rank-{rank}.log"

    def heartbeat(self, rank: int) -> Location:
        return self.logs / f"rank-{rank}.json"

    def failure(self, training: str) -> Location:
        """Why a baseline's training failed, if it did."""
        return self.root / "failures" / f"{training}.json"

    def baseline(self, name: str, changes: Mapping[str, Any] | None = None) -> "RunFolder":
        """The folder of an extra training. With other `changes` to the config it gets another."""
        folder = self.root / "baselines" / name
        if changes and read_if_present(folder / _BASELINE_SETTINGS, changes) != changes:
            folder = self.root / "baselines" / f"{name}-{tag(changes)}"
        return RunFolder(folder)

    def claim_baseline(self, name: str, changes: Mapping[str, Any]) -> None:
        file = self.root / "baselines" / name / _BASELINE_SETTINGS
        if not file.exists():
            write_json(file, changes)

    def read_results(self) -> Results:
        body = results_format.FORMAT.read(self.results)
        with interpreting(self.results):
            return Results.model_validate(body)
