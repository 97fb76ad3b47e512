"""The tables and the plot."""

from pathlib import Path
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, ScalarFormatter

from benchmarks.compare import spread
from benchmarks.frontier.cases import Case, Settings
from benchmarks.frontier.runs import Point

Measured = dict[str, list[list[Point]]]  # by family, then by seed
_NAMES = {
    "single": "one annealed network",
    "ensemble": "annealed ensemble",
    "swag": "SWAG",
    "mean": "SWAG's mean",
}
_COLOURS = {"single": "0.35", "ensemble": "tab:orange", "swag": "tab:blue", "mean": "tab:cyan"}


def _in_words(family: str, recipe: Settings) -> str:
    if family == "single":
        return "{} epochs at {}".format(*recipe.values())
    if family == "ensemble":
        return "{} × {} epochs at {}".format(*recipe.values())
    chains, _, epochs, start, _, lr, swag_lr = recipe.values()
    return f"{chains} × {epochs} epochs at {lr}, collecting after {start} at {swag_lr}"


def print_tries(case: Case, nlls: list[dict[str, float]]) -> None:
    print(f"\n{case.title}: validation NLL of each try, with seed 0\n")
    for family, recipes in case.families.items():
        tried = sorted(
            (of_seed[family], _in_words(family, r))
            for of_seed, r in zip(nlls, recipes, strict=True)
        )
        print(f"- {_NAMES[family]}: " + "; ".join(f"{words}: {nll:.4f}" for nll, words in tried))


def print_table(case: Case, measured: Measured) -> None:
    print(f"\n{case.title}: the test set, mean ± standard deviation over seeds\n")
    print(
        "| Method | Epochs | Passes | NLL | Accuracy, % | AUROC, total | AUROC, model | NLL by seed |"
    )
    print("|---" * 8 + "|")
    for seeds in (values for points in measured.values() for values in zip(*points, strict=True)):
        if not seeds[0]["row"]:
            continue
        figures = {key: [point.get(key) for point in seeds] for key in seeds[0]}
        cells = [
            " or ".join(map(str, sorted(set(figures[key]))))
            for key in ("label", "epochs", "passes")
        ]
        cells += [spread(figures["nll"], 4), spread(figures["accuracy"], 1, 100)]
        for key in ("auroc_total", "auroc_model"):
            cells.append(spread(figures[key], 3) if all(figures.get(key, [None])) else "")
        cells.append(", ".join(f"{nll:.4f}" for nll in figures["nll"]))
        print(f"| {' | '.join(cells)} |")


def save_plot(results: list[tuple[Case, Measured]], file: Path) -> None:
    """A row for each case. Dots are the seeds, and lines join the means of comparable points."""
    figure = Figure(figsize=(9.5, 3.4 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, sharey="row", squeeze=False)
    for (case, measured), axes in zip(results, rows, strict=True):
        for family, by_seed in measured.items():
            colour = _COLOURS[family]
            points = [values for values in zip(*by_seed, strict=True) if not values[0].get("aside")]
            for axis, cost in zip(axes, ("epochs", "passes"), strict=True):
                lowest: dict[float, tuple[Point, ...]] = {}
                for seeds in sorted(points, key=_mean_nll):
                    if seeds[0]["epochs"] <= case.budget:
                        lowest.setdefault(seeds[0][cost], seeds)
                    else:
                        axis.plot(
                            seeds[0][cost],
                            _mean_nll(seeds),
                            "*",
                            color=colour,
                            ms=11,
                            label=seeds[0]["label"],
                        )
                costs = sorted(lowest)
                means = [_mean_nll(lowest[cost]) for cost in costs]
                axis.plot(costs, means, "o-", color=colour, label=_NAMES[family])
                dots = [(cost, point["nll"]) for cost in costs for point in lowest[cost]]
                axis.plot(*zip(*dots, strict=True), ".", color=colour, alpha=0.35)
        axes[0].set(xlabel="epochs of training in all", ylabel="test NLL")
        axes[0].set_title(case.title, loc="left")
        axes[1].set(xlabel="forward passes for a prediction", xscale="log")
        axes[1].set_xticks([1, 2, 4, 10, 30])
        axes[1].xaxis.set_major_formatter(ScalarFormatter())
        axes[1].xaxis.set_minor_formatter(NullFormatter())
        for axis in axes:
            axis.spines[["top", "right"]].set_visible(False)
            axis.grid(alpha=0.25)
    handles, labels = rows[0][0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.savefig(file, dpi=110, metadata={"Software": None})


def _mean_nll(seeds: tuple[Point, ...]) -> float:
    return fmean(point["nll"] for point in seeds)
