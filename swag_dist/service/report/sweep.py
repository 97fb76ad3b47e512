"""A sweep's page, and its summary in the terminal."""

from collections.abc import Iterator
from typing import Any

from swag_dist.core.store.results import Results
from swag_dist.core.store.run import RunFolder
from swag_dist.service.report.headline import headline, swag_in_words
from swag_dist.service.report.page import write_page
from swag_dist.service.report.summary import show_mlflow
from swag_dist.service.report.tables import DisplayTable, metrics_table, number
from swag_dist.service.sweeps.space import describe
from swag_dist.service.sweeps.winner import SWEEP_FORMAT, objective_of, passes, ranking
from swag_dist.terminal import Terminal
from swag_dist.training.config.schema import Config

SweepSummary = dict[str, Any]


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _winner_in_words(winner: Results) -> str:
    return f"The winner: {headline(winner)} {swag_in_words(winner)}"


def _ranking(summary: SweepSummary, most: int) -> DisplayTable:
    """`calibrated` is the validation metric of what predict would use, and `plain` that of SWAG as it is."""
    metric = summary["metric"]
    columns = {f"calibrated_{metric}": f"calibrated {metric}", metric: f"plain {metric}"}
    figures = {key: title for key, title in columns.items() if key in summary["best"]}
    cells = [
        [*(_cell(row[key]) for key in summary["keys"]), *(number(row.get(key)) for key in figures)]
        for _, row in ranking(summary["rows"], objective_of(summary))[:most]
    ]
    return [*map(_title, summary["keys"]), *figures.values()], cells


def _title(key: str) -> str:
    """Without its section, so that the table fits, unless other sections have the name too."""
    name = key.partition(".")[2]
    return key if name in ("", "lr", "seed", "batch_size") else name


def sentence(summary: SweepSummary) -> str:
    """Say in words which settings a sweep found best."""

    def words(name: str) -> str:
        row = summary[name]
        method = f" of {row['calibrated_method']}" if "calibrated_method" in row else ""
        settings = describe({key: row[key] for key in summary["keys"]})
        objective = objective_of(summary)
        return f"{settings} (validation {objective.title} {objective.value(row):.4f}{method})"

    within = f"the cheapest within {summary['tolerance']:g} of"
    if summary["best"] == summary["recommended"]:
        return f"Best, and also {within} the best: {words('best')}."
    return f"Best: {words('best')}. Recommended, as {within} it: {words('recommended')}."


def _cost_figure(summary: SweepSummary) -> bytes:
    from swag_dist.service.report.figures import panels, png

    figure, (axis,) = panels(1)
    figure.set_figwidth(7)
    objective, cheap = objective_of(summary), summary["recommended"]
    curve = ranking(summary["cost_curve"], objective)
    best = curve[0][0]
    points = sorted((passes(row), value) for value, row in curve)
    axis.plot(*zip(*points, strict=True), "o-", label="best at each cost")
    within = best + objective.loss(summary["tolerance"])
    axis.axhspan(best, within, color="0.9", zorder=0, label="within the tolerance")
    axis.plot(
        passes(cheap), ranking([cheap], objective)[0][0], "*", markersize=14, label="recommended"
    )
    axis.set(xlabel="forward passes for a prediction", ylabel=f"validation {objective.title}")
    axis.legend()
    return png(figure)


def _keys_figure(summary: SweepSummary, keys: list[str]) -> bytes:
    from swag_dist.service.report.figures import panels, png

    objective = objective_of(summary)
    results, rows = zip(*ranking(summary["rows"], objective), strict=True)
    figure, axes = panels(len(keys))
    for axis, key in zip(axes, keys, strict=True):
        numeric = all(type(row[key]) in (int, float) for row in rows)
        values = [row[key] if numeric else str(row[key]).replace("$", r"\$") for row in rows]
        best: dict[Any, float] = {}
        for value, result in zip(values, results, strict=True):
            best.setdefault(value, result)
        axis.plot(values, results, ".", color="0.7")
        axis.plot(*zip(*sorted(best.items()), strict=True), "o-" if numeric else "o")
        worst_shown = max(results[len(results) * 9 // 10], *best.values(), key=objective.loss)
        span = worst_shown - results[0] or 1e-3
        axis.set(xlabel=key, ylim=sorted((results[0] - 0.05 * span, results[0] + 1.05 * span)))
    axes[0].set_ylabel(f"validation {objective.title}")
    return png(figure)


def _figures(summary: SweepSummary) -> Iterator[tuple[str, str, bytes]]:
    if len(summary["cost_curve"]) > 1:
        yield "cost", "The metric against the cost of predicting.", _cost_figure(summary)
    for first in range(0, len(summary["keys"]), 4):
        yield (
            f"keys-{first // 4 + 1}",
            "Each key's best result, over the others' in grey.",
            _keys_figure(summary, summary["keys"][first : first + 4]),
        )


def _advice(summary: SweepSummary, winner: Results) -> list[str]:
    return [*summary["advice"], *winner.advice]


def write_sweep_report(
    folder: RunFolder, config: Config, summary: SweepSummary, winner: Results
) -> None:
    """Write a sweep's `report.html`."""
    named = [(describe(trial["settings"], summary["keys"]), trial) for trial in summary["trials"]]
    trials = [[name, trial["status"], str(trial["epochs"])] for name, trial in named]
    split = winner.split
    write_page(
        folder,
        config,
        title=folder.root.name,
        verdict=sentence(summary),
        notes=[
            f"{len(summary['rows'])} combinations from {summary['trainings']} trainings.",
            _winner_in_words(winner),
        ],
        warnings=[
            *(f"{name}: {trial['message']}" for name, trial in named if trial["message"]),
            *winner.warnings,
        ],
        advice=_advice(summary, winner),
        tables={
            "The best combinations": _ranking(summary, 10),
            f"The winner on the {split} set": metrics_table(winner.scores),
            "Trainings": (["settings", "status", "epochs"], trials),
        },
        figures=_figures(summary),
        stressed=winner.default_method,
    )


def show_sweep(terminal: Terminal, folder: RunFolder, config: Config) -> None:
    """Print a sweep's outcome."""
    summary, best = SWEEP_FORMAT.read(folder.root / "sweep.json"), RunFolder(folder.root / "best")
    terminal.end_progress()
    terminal.say("")
    terminal.table(*_ranking(summary, 5))
    terminal.say("")
    terminal.explain(sentence(summary), "bold")
    winner = best.read_results()
    terminal.explain(_winner_in_words(winner))
    for warning in winner.warnings:
        terminal.warn(warning)
    for advice in _advice(summary, winner):
        terminal.say("")
        terminal.explain(advice)
    terminal.say("")
    terminal.say(f"Report     {folder.report}")
    terminal.say(f"Winner     {best.root}")
    terminal.say(f"Configs    {folder.root / 'best.yaml'}, recommended.yaml")
    if config.tracking.enabled:
        show_mlflow(terminal, folder)
