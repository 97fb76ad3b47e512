"""The tables that the terminal and the page share, as text."""

from collections.abc import Collection
from typing import Any

from swag_dist.core.store.results import Results

DisplayTable = tuple[list[str], list[list[str]]]
_SHARES = (
    "accuracy",
    "precision",
    "recall",
    "coverage_95",
    "coverage",
    "fpr_at_95_tpr",
    "level",
    "empty_share",
)
_SCORES = ("nll", "ece", "ece_equal_mass", "brier", "auroc")


def number(value: float | str | None, metric: str = "") -> str:
    """Format a metric's value for a table."""
    if isinstance(value, str):
        return value
    if value is None:
        return "n/a"
    if isinstance(value, int):
        return f"{value:,}"
    if metric in _SHARES:
        return f"{value:.1%}"
    if metric in _SCORES and abs(value) < 1e4:
        return f"{value:.3f}"
    if 10 <= abs(value) < 1e9:
        return f"{value:,.{max(0, 4 - len(str(int(abs(value)))))}f}"
    return f"{value:.4f}" if 1e-4 <= abs(value) < 1e4 or not value else f"{value:.3g}"


def passes(cost: dict[str, Any]) -> str:
    """Format a number of forward passes. A cascade's are an average, and so needn't be whole."""
    return f"{round(cost['forward_passes'], 1):g}"


def training_cost(cost: dict[str, Any]) -> tuple[str, str]:
    """The epochs and the seconds. Those of a user's own loop aren't known."""
    seconds = cost["training_seconds"]
    return number(cost["epochs"]), number(None) if seconds is None else f"{seconds:,.1f}"


def without_repeats(results: Results) -> tuple[dict[str, dict[str, Any]], list[str]]:
    """Return the metrics of each method that scores unlike the others, and sentences that name those left out."""
    groups: dict[str, list[str]] = {}
    for name, metrics in results.scores.items():
        groups.setdefault(repr(metrics), []).append(name)
    kept, sentences = {}, []
    for names in groups.values():
        first = results.default_method if results.default_method in names else names[0]
        kept[first] = results.scores[first]
        if others := [name for name in names if name != first]:
            sentences.append(f"The same as {first}: {', '.join(others)}.")
    return kept, sentences


def details(results: Results) -> list[str]:
    """Return the whole verdict, and what else stands below the table of all methods."""
    sentences = [results.verdict.sentence]
    error = results.error.get(results.default_method)
    if error and error["groups"] < error["examples"]:
        sentences.append(f"The intervals count the examples as {error['groups']:,} groups.")
    if results.kept_epochs and results.kept_epochs[1]:
        first, last = results.kept_epochs
        epochs = f"epoch {last}" if first == last else f"epochs {first} to {last}"
        sentences.append(f"The posterior has the iterates of {epochs}.")
    return sentences


def metrics_table(scores: dict[str, dict[str, Any]], skip: Collection[str] = ()) -> DisplayTable:
    """Make the table of each method's metrics."""
    metrics = [metric for metric in next(iter(scores.values())) if metric not in skip]
    rows = [
        [name, *(number(method_scores[metric], metric) for metric in metrics)]
        for name, method_scores in scores.items()
    ]
    return ["method", *metrics], rows


def cost_table(results: Results) -> DisplayTable:
    """Make the table of what each method costs to train and to predict with."""
    rows = [
        [
            name,
            *training_cost(cost),
            passes(cost),
            f"{cost['prediction_seconds']:.2f}",
            ", ".join(f"{key} {value:.3g}" for key, value in results.fitted.get(name, {}).items()),
        ]
        for name, cost in results.cost.items()
    ]
    return [
        "method",
        "epochs",
        "training s",
        "passes",
        "predicting s",
        "fitted on validation",
    ], rows


def predictions_table(results: Results) -> DisplayTable:
    """Make the table of example predictions, with the surest first."""
    rows = []
    for prediction in results.predictions:
        likeliest = [
            f"{n} ({p:.1%})"
            for n, p in zip(prediction["labels"], prediction["probabilities"], strict=True)
        ]
        rows.append(
            [
                str(prediction["row"]),
                prediction["target"],
                *likeliest,
                number(prediction["model_uncertainty"]),
            ]
        )
    return [
        f"{results.split} example",
        "truth",
        "prediction",
        "runner-up",
        "model uncertainty",
    ], rows
