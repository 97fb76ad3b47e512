"""The folder of a run (docs/formats.md), and the small files through which it reports."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swag_dist.errors import FormatError, UsageError
from swag_dist.keys import tag
from swag_dist.store.documents import read_json, write_json
from swag_dist.store.location import Location

RESULTS_VERSION = 2
PREDICTOR_FILE = "predictor.json"
_BASELINE_SETTINGS = "settings.json"


def read_if_present(file: Location, default: Any = None) -> Any:
    """For files that only report, and so may be missing or unreadable without harm."""
    try:
        return read_json(file)
    except FormatError:
        return default


@dataclass(frozen=True)
class RunFolder:
    """Says where each part of a run is stored."""

    root: Location

    @property
    def config(self) -> Location:
        return self.root / "config.yaml"

    @property
    def posterior(self) -> Location:
        return self.root / "posterior"

    @property
    def checkpoints(self) -> Location:
        return self.root / "checkpoints"

    @property
    def code(self) -> Location:
        return self.root / "code"

    @property
    def predictor(self) -> Location:
        return self.root / "predictor"

    @property
    def results(self) -> Location:
        return self.root / "results.json"

    @property
    def losses(self) -> Location:
        """The default method's NLL of each test example."""
        return self.root / "losses.arrow"

    @property
    def trained(self) -> "RunFolder":
        """The run itself, also if this is the folder of one of its later evaluations."""
        is_evaluation = self.root.parent.name == "evaluations" and not self.posterior.exists()
        return RunFolder(self.root.parent.parent) if is_evaluation else self

    def next_evaluation(self) -> "RunFolder":
        taken = [int(name) for name in (self.root / "evaluations").children() if name.isdigit()]
        return RunFolder(self.root / f"evaluations/{max(taken, default=0) + 1}")

    @property
    def report(self) -> Location:
        return self.root / "report.html"

    @property
    def figures(self) -> Location:
        return self.root / "figures"

    @property
    def history(self) -> Location:
        """One row for each epoch that a checkpoint holds."""
        return self.root / "history.json"

    @property
    def lineage(self) -> Location:
        """What it was trained from, and which examples its weights have seen."""
        return self.root / "lineage.json"

    @property
    def progress(self) -> Location:
        return self.root / "progress.json"

    @property
    def error(self) -> Location:
        return self.root / "error.json"

    @property
    def stop(self) -> Location:
        """While this exists, training ends at its next checkpoint."""
        return self.root / "stop"

    @property
    def pause(self) -> Location:
        """The same, for a job that will go on at once with more workers."""
        return self.root / "pause"

    @property
    def speed(self) -> Location:
        """One row for each epoch: the throughput, the wait for data and the GPU memory."""
        return self.root / "speed.json"

    @property
    def ray(self) -> Location:
        """Ray Train's own record of the last start."""
        return self.root / "ray"

    @property
    def logs(self) -> Location:
        return self.root / "logs"

    def log(self, rank: int) -> Location:
        return self.logs / f"rank-{rank}.log"

    def heartbeat(self, rank: int) -> Location:
        return self.logs / f"rank-{rank}.json"

    @property
    def first_config(self) -> Location:
        """The config that the run was trained with, once `evaluate --replace` has replaced it."""
        return self.root / "config-trained.yaml"

    @property
    def pending(self) -> "RunFolder":
        """Where an evaluation is written, before it is published."""
        return RunFolder(self.root / "pending")

    @property
    def branches(self) -> Location:
        """Checkpoints of the burn-in, by epoch, until the baselines have gone on from them."""
        return self.root / "branches"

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

    def read_results(self) -> dict[str, Any]:
        results = read_json(self.results)
        if not isinstance(results, dict) or "format_version" not in results:
            raise FormatError(f"{self.results} doesn't hold a run's results.")
        if results["format_version"] > RESULTS_VERSION:
            raise UsageError(f"{self.results} is of a newer format. Upgrade swag-dist.")
        return results
