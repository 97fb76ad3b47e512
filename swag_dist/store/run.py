"""The folder of a run (docs/formats.md), and the small files through which it reports."""

from dataclasses import dataclass
from typing import Any

from swag_dist.errors import FormatError, UsageError
from swag_dist.store.documents import read_json
from swag_dist.store.location import Location

RESULTS_VERSION = 1


def read_if_present(file: Location, default: Any = None) -> Any:
    """For files that only report, and so may be missing or unreadable without harm."""
    try:
        return read_json(file)
    except FormatError:
        return default


@dataclass(frozen=True)
class RunFolder:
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
    def progress(self) -> Location:
        return self.root / "progress.json"

    @property
    def error(self) -> Location:
        return self.root / "error.json"

    @property
    def stop(self) -> Location:
        """While this exists, training ends at its next checkpoint."""
        return self.root / "stop"

    def baseline(self, name: str) -> "RunFolder":
        return RunFolder(self.root / "baselines" / name)

    def read_results(self) -> dict[str, Any]:
        results = read_json(self.results)
        if not isinstance(results, dict) or "format_version" not in results:
            raise FormatError(f"{self.results} doesn't hold a run's results.")
        if results["format_version"] > RESULTS_VERSION:
            raise UsageError(f"{self.results} is of a newer format. Upgrade swag-dist.")
        return results
