"""`swag-dist compare`: runs side by side, each by the method that its `predict` uses."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.results import Results
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.tensors import read_tensors
from swag_dist.errors import UsageError
from swag_dist.inference.evaluation.intervals import LEAST_EXAMPLES, paired_interval
from swag_dist.inference.evaluation.verdict import difference_in_words
from swag_dist.redaction import redact
from swag_dist.service.report.tables import number, passes, training_cost
from swag_dist.terminal import Terminal
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import OPERATIONAL, open_folder, settings_of


@dataclass(frozen=True)
class _Run:
    name: str
    evaluation: RunFolder
    settings: Mapping[str, Any]
    results: Results

    @classmethod
    def open(cls, uri: str, name: str) -> "_Run":
        folder, config = open_folder(uri)
        if isinstance(config, Config) and config.sweep:
            raise UsageError(
                f"{folder.root} is a sweep. Its winner is the run {folder.root / 'best'}."
            )
        evaluation = current_evaluation(folder)
        if not evaluation.results.exists():
            raise UsageError(f"{folder.root} hasn't finished. Its `train` command resumes it.")
        results, settings = evaluation.read_results(), settings_of(config, OPERATIONAL)
        if results.new_data:
            settings["--data"] = results.new_data["source"]
        return cls(name, evaluation, settings, results)

    def figures(self) -> dict[str, str]:
        results, method = self.results, self.results.default_method
        split, cost = results.split, results.cost[method]
        shown = {"method": method, "scored on": f"{results.data.examples[split]:,} {split}"}
        shown |= {metric: number(value, metric) for metric, value in results.scores[method].items()}
        if method in results.conformal:
            shown["conformal coverage"] = number(results.conformal[method]["coverage"], "coverage")
        if method in results.ood:
            shown["out-of-domain auroc"] = number(results.ood[method]["auroc"])
        epochs, seconds = training_cost(cost)
        return shown | {
            "epochs": epochs,
            "training seconds": seconds,
            "forward passes": passes(cost),
        }

    def losses(self) -> dict[str, NDArray[Any]]:
        """Each example's `nll`, and its `group` if any are related."""
        assert self.results.losses is not None
        tensors = read_tensors(self.evaluation.root, self.results.losses.file)
        return {name: tensor.numpy() for name, tensor in tensors.items()}


def _short_names(uris: Sequence[str]) -> list[str]:
    """The fewest last parts of each path that tell the runs apart."""
    paths = [redact(uri).partition("?")[0].rstrip("/").split("/") for uri in uris]

    def shortest(path: list[str]) -> str:
        for length in range(3 if path[-2:-1] == ["evaluations"] else 1, len(path)):
            if all(other == path or other[-length:] != path[-length:] for other in paths):
                return "/".join(path[-length:])
        return "/".join(path)

    return list(map(shortest, paths))


def _against(run: _Run, first: _Run) -> str:
    if run.results.losses is None or first.results.losses is None:
        shown = first if first.results.losses is None else run
        cause = f"{run.name} has no interval against {first.name}, as {shown.name} has stored no losses."
        if not shown.evaluation.trained.posterior.exists():  # its run has trained on since
            return cause
        return f"{cause} To get one, run: swag-dist evaluate {shown.evaluation.root} --replace"
    if run.results.losses.examples != first.results.losses.examples:
        return (
            f"{run.name} and {first.name} were scored on different examples, so their metrics can't "
            "be compared. `evaluate --data` scores both on the same."
        )
    gains = first.losses()["nll"] - run.losses()["nll"]
    if not np.isfinite(gains).all():
        return f"{run.name} can't be compared with {first.name}: some predictions aren't finite."
    if not gains.any():
        return f"{run.name} predicts exactly as {first.name} does."
    interval = paired_interval(gains, first.losses().get("group"))
    if interval is None:
        outcome = f"can't be judged on fewer than {LEAST_EXAMPLES} independent examples"
    elif interval[0] <= 0 <= interval[1]:
        outcome = "isn't clearly different"
    else:
        outcome = "is better" if interval[0] > 0 else "is worse"
    difference = difference_in_words(float(gains.mean()), interval, first.name)
    return f"{run.name} {outcome}: its NLL is {difference}."


def show_comparison(terminal: Terminal, uris: Sequence[str]) -> None:
    """Print runs side by side: the settings that differ, the metrics and the costs."""
    runs = [_Run.open(uri, name) for uri, name in zip(uris, _short_names(uris), strict=True)]
    names = [run.name for run in runs]
    keys = dict.fromkeys(key for run in runs for key in run.settings)
    if "made_by" in keys:  # what `calibrate` wrote has few of the settings
        keys = {key: None for key in keys if all(key in run.settings for run in runs)} | {
            "made_by": None
        }
    rows = [[key, *(_setting(run.settings.get(key)) for run in runs)] for key in keys]
    if differing := [row for row in rows if len(set(row[1:])) > 1]:
        terminal.table(["setting", *names], differing)
    else:
        terminal.say("The runs have the same settings.")
    terminal.say("")
    figures = [run.figures() for run in runs]
    labels = dict.fromkeys(label for run_figures in figures for label in run_figures)
    terminal.table(
        ["result", *names],
        [[label, *(run_figures.get(label, "") for run_figures in figures)] for label in labels],
    )
    terminal.say("")
    for run in runs[1:]:
        terminal.explain(_against(run, runs[0]), "bold")
    terminal.explain(
        "Intervals resample examples. They don't show how much another seed would change."
    )


def _setting(value: Any) -> str:
    return "unset" if value is None else str(value)
