"""What a user asks first: how good the model is, against what, and what SWAG added.

The terminal, the report and MLflow all lead with this.
"""

import math
from collections.abc import Callable
from typing import Any

from swag_dist.core.store.results import BASE_RATE, ByMethod, Results
from swag_dist.inference.methods.registry import kinds_named
from swag_dist.service.report.tables import DisplayTable, number

FOR_EXPERTS = {"ece_equal_mass", "brier", "aurc", "coverage_95"}
_LIKE_THE_ERROR = {"accuracy", "precision", "recall", "rmse"}  # which get its digits
_LEARNED = {
    "nothing": "It found nothing to learn from the inputs, so it predicts about the base rate.",
    "unclear": "That is not clearly better than the base rate, which ignores the inputs.",
    "worse": "Its NLL is worse than that of the base rate, which ignores the inputs.",
}


def _error_of(results: Results, method: str | None = None) -> dict[str, Any]:
    """A method's error and its interval, or nothing if it has none that is finite."""
    error = results.error.get(method or results.default_method, {})
    return {} if None in (error.get("value"), *(error.get("interval") or ())) else error


def _error_format(results: Results) -> Callable[[float], str]:
    """Return a function that rounds an accuracy or an RMSE to the digits that its 95% interval deserves."""
    error = _error_of(results)
    metric = "accuracy" if error.get("metric") == "error_rate" else "rmse"
    low, high = error.get("interval") or (0, 0)
    if not high > low:
        return lambda value: number(value, metric)
    digits = -math.floor(math.log10((high - low) / 3))
    if metric == "rmse":
        return lambda value: f"{round(value, digits):,.{max(0, digits)}f}"
    digits = max(0, digits - 2)
    if 0 < error["value"] < 0.5 * 10 ** -(digits + 2):  # it would be rounded to 100%
        digits += 1
    return lambda value: f"{value:.{digits}%}"


def _examples(results: Results) -> str:
    count = f"{results.data.examples[results.split]:,}"
    return {
        "test": f"{count} test examples",
        "out-of-fold": f"{count} examples, each predicted by a model that didn't train on it",
        "validation": f"{count} validation examples, which also calibrated it",
    }[results.split_name]


def _quality(results: Results) -> str:
    method, scores = results.default_method, results.scores
    if not (error := _error_of(results)):
        return f"The NLL is {number(scores[method]['nll'], 'nll')}."
    shown, is_rate = _error_format(results), error["metric"] == "error_rate"

    def figure(value: float) -> str:
        return shown(1 - value if is_rate else value)

    value, interval = figure(error["value"]), ""
    if error["interval"]:
        low, high = map(figure, sorted(error["interval"], reverse=is_rate))
        interval = f" ({low.removesuffix('%')} to {high.removesuffix('%')})"
    if is_rate:
        sentence, guess = f"Right for {value} of new examples{interval}", "the commonest class"
    else:
        sentence, guess = f"Off by {value} on new examples{interval}, as an RMSE", "the mean"
    if base := _error_of(results, BASE_RATE):
        sentence += f", against {figure(base['value'])} by always guessing {guess}"
    return f"{sentence}."


def headline(results: Results) -> str:
    """Say how good the default method is, against the base rate, and whether its regions hold."""
    sentences = [_quality(results)]
    if results.verdict.learned in _LEARNED:
        sentences.append(_LEARNED[results.verdict.learned])
    if region := results.conformal.get(results.default_method):
        kind = "sets" if results.data.classes else "intervals"
        sentences.append(
            f"The {100 * region['level']:g}% {kind} hold the truth for {region['coverage']:.0%}."
        )
    return " ".join(sentences)


def basis(results: Results) -> str:
    """Say what the headline was measured on."""
    sentence = f"Measured on {_examples(results)}."
    if _error_of(results).get("interval"):
        sentence += " The range is a 95% confidence interval."
    if "precision" in results.scores[results.default_method] and results.data.positive:
        sentence += f" Precision and recall are those of the class {results.data.positive}."
    return sentence


def _roles(results: Results) -> dict[str, str]:
    """The few methods that a user weighs against each other, and what each one is."""
    scores, default, verdict = results.scores, results.default_method, results.verdict
    rival = verdict.over_rival and verdict.over_rival.method
    others = {
        name: role
        for name, role in ((verdict.cheap_baseline, "the best single network"), (rival, "trees"))
        if name and name != "initial" and scores[name] != scores[default]
    }

    def validation_nll(name: str) -> float:
        nll = results.validation.get(name, {}).get("nll")
        return math.inf if nll is None else float(nll)

    roles = {default: "what predict uses"}
    if others:
        best = min(others, key=validation_nll)
        roles[best] = others[best]
    roles.setdefault("initial", "the starting weights")
    roles[BASE_RATE] = "ignores the inputs"
    return {name: role for name, role in roles.items() if name in scores}


def main_metrics(results: Results, method: str | None = None) -> dict[str, Any]:
    """Return a method's metrics, less those that only experts want. By default it is the one that `predict` uses."""
    metrics = results.scores[method or results.default_method]
    return {name: value for name, value in metrics.items() if name not in FOR_EXPERTS}


def short_table(results: Results) -> DisplayTable:
    """Make the table of what ships, the best cheap alternative, any starting weights, and the base rate."""
    shown, has_error = _error_format(results), bool(_error_of(results))

    def cell(metric: str, value: Any) -> str:
        is_error = has_error and metric in _LIKE_THE_ERROR and value is not None
        return shown(value) if is_error else number(value, metric)

    rows = [
        [f"{name} ({role})", *(cell(*item) for item in main_metrics(results, name).items())]
        for name, role in _roles(results).items()
    ]
    return ["method", *main_metrics(results)], rows


def _steps(results: Results, scores: ByMethod) -> list[tuple[str, float]]:
    """Return what each step from the last iterate to the default method is, and how it changed the NLL."""
    nll = {name: metrics["nll"] for name, metrics in scores.items()}
    kinds = {kind.name: kind for kind in kinds_named(nll) if nll[kind.name] is not None}
    steps, default = list[tuple[str, float]](), results.default_method
    kind = kinds.get(results.verdict.swag.method if results.verdict.swag else default)
    if kind and default in kinds and kinds[default].uses_trees:
        step = "using trees instead" if kinds[default].rival else "blending with trees"
        steps.append((step, round(nll[default], 3) - round(nll[kind.name], 3)))
    while kind and kind.builds_on and (earlier := kinds.get(kind.builds_on[0])):
        # Out of fold, each example is predicted by one chain.
        if results.split_name != "out-of-fold" or kind.mixture == earlier.mixture:
            change = round(nll[kind.name], 3) - round(nll[earlier.name], 3)
            has_slope = "temperature_slope" in results.fitted.get(kind.name, {})
            steps.insert(0, (kind.builds_on[1] + " with a rising temperature" * has_slope, change))
        kind = earlier
    return steps


def contributions(results: Results) -> str:
    """Say by how much averaging, the temperature, the chains, the draws and any trees each changed the NLL."""
    parts, nll = [], "the NLL"
    for step, change in _steps(results, results.scores):
        if change:
            parts.append(
                f"{step} {'lowered' if change < 0 else 'raised'} {nll} by {abs(change):.3f}"
            )
            nll = "it"
        else:
            parts.append(f"{step} changed nothing")
    if not parts:
        return ""
    sentence = ", ".join([*parts[:-1], f"{'and ' * (len(parts) > 1)}{parts[-1]}."])
    corrupted = {name: figures["all"] for name, figures in results.corrupted.items()}
    for step, change in _steps(results, corrupted)[-1:]:
        if change:
            sentence += f" On corrupted inputs, {step} {'lowered' if change < 0 else 'raised'} it by {abs(change):.3f}."
    if results.split_name == "out-of-fold":
        sentence += " Folds can't show what mixing their chains adds."
    return sentence[0].upper() + sentence[1:]


def swag_in_words(results: Results) -> str:
    """Say whether SWAG helped, and what each of its parts added."""
    return f"{results.verdict.brief or results.verdict.sentence} {contributions(results)}".strip()
