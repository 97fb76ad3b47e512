"""A sweep's page, and its summary in the terminal."""

from collections.abc import Iterator
from typing import Any

from swag_dist.config.schema import Config
from swag_dist.report.page import write_page
from swag_dist.report.summary import show_mlflow
from swag_dist.report.tables import DisplayTable, judged_split, metrics_table, number
from swag_dist.store.documents import read_json
from swag_dist.store.run import RunFolder
from swag_dist.sweep.space import describe
from swag_dist.terminal import Terminal

SweepSummary = dict[str, Any]


def _cell(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


def _ranking(summary: SweepSummary, most: int) -> DisplayTable:
    rows = sorted(
        (row for row in summary["rows"] if row["nll"] is not None), key=lambda row: row["nll"]
    )
    cells = [
        [*(_cell(row[key]) for key in summary["keys"]), number(row["nll"])] for row in rows[:most]
    ]
    return [*summary["keys"], "validation nll"], cells


def sentence(summary: SweepSummary) -> str:
    def words(name: str) -> str:
        row = summary[name]
        return f"{describe({key: row[key] for key in summary['keys']})} (validation NLL {row['nll']:.4f})"

    within = f"the cheapest within {summary['tolerance']:g} of"
    if summary["best"] == summary["recommended"]:
        return f"Best, and also {within} the best: {words('best')}."
    return f"Best: {words('best')}. Recommended, as {within} it: {words('recommended')}."


def _figures(summary: SweepSummary) -> Iterator[tuple[str, str, bytes]]:
    from swag_dist.report.figures import panels, png

    rows = [row for row in summary["rows"] if row["nll"] is not None]
    figure, (axis,) = panels(1)
    figure.set_figwidth(7)
    curve, best, cheap = summary["cost_curve"], summary["best"], summary["recommended"]
    axis.plot(
        [row["forward_passes"] for row in curve],
        [row["nll"] for row in curve],
        "o-",
        label="best at each cost",
    )
    axis.axhspan(
        best["nll"],
        best["nll"] + summary["tolerance"],
        color="0.9",
        zorder=0,
        label="within the tolerance",
    )
    axis.plot(cheap["forward_passes"], cheap["nll"], "*", markersize=14, label="recommended")
    axis.set(xlabel="forward passes for a prediction", ylabel="validation NLL")
    axis.legend()
    yield "cost", "NLL against the cost of predicting.", png(figure)
    for first in range(0, len(summary["keys"]), 4):
        figure, axes = panels(len(keys := summary["keys"][first : first + 4]))
        for axis, key in zip(axes, keys, strict=True):
            numeric = all(type(row[key]) in (int, float) for row in rows)
            values = [row[key] if numeric else str(row[key]).replace("$", r"\$") for row in rows]
            lowest: dict[Any, float] = {}
            for value, row in zip(values, rows, strict=True):
                lowest[value] = min(row["nll"], lowest.get(value, row["nll"]))
            axis.plot(values, [row["nll"] for row in rows], ".", color="0.7")
            axis.plot(*zip(*sorted(lowest.items()), strict=True), "o-" if numeric else "o")
            worst = sorted(row["nll"] for row in rows)[len(rows) * 9 // 10]
            span = max(worst, *lowest.values()) - best["nll"] or 1e-3
            axis.set(xlabel=key, ylim=(best["nll"] - 0.05 * span, best["nll"] + 1.05 * span))
        axes[0].set_ylabel("validation NLL")
        yield (
            f"keys-{first // 4 + 1}",
            "Each key's best result, over the others' in grey.",
            png(figure),
        )


def write_sweep_report(
    folder: RunFolder, config: Config, summary: SweepSummary, winner: dict[str, Any]
) -> None:
    trials = [[describe(t["settings"]), t["status"], str(t["epochs"])] for t in summary["trials"]]
    split = judged_split(winner)
    write_page(
        folder,
        config,
        title=folder.root.name,
        verdict=sentence(summary),
        notes=[
            f"{len(summary['rows'])} combinations from {summary['trainings']} trainings.",
            winner["verdict"]["sentence"],
        ],
        warnings=[
            f"{describe(t['settings'])}: {t['message']}" for t in summary["trials"] if t["message"]
        ],
        tables={
            "The best combinations": _ranking(summary, 10),
            f"The winner on the {split} set": metrics_table(winner[split]),
            "Trainings": (["settings", "status", "epochs"], trials),
        },
        figures=_figures(summary),
        stressed=winner["default_method"],
    )


def show_sweep(terminal: Terminal, folder: RunFolder, config: Config) -> None:
    summary, best = read_json(folder.root / "sweep.json"), RunFolder(folder.root / "best")
    terminal.end_progress()
    terminal.say("")
    terminal.table(*_ranking(summary, 5))
    terminal.say("")
    terminal.explain(sentence(summary), "bold")
    terminal.explain(f"In the winner's run: {best.read_results()['verdict']['sentence']}")
    terminal.say("")
    terminal.say(f"Report     {folder.report}")
    terminal.say(f"Winner     {best.root}")
    terminal.say(f"Configs    {folder.root / 'best.yaml'}, recommended.yaml")
    if config.tracking.enabled:
        show_mlflow(terminal, folder)
