"""How well calibration holds: the coverage of conformal regions, what to warn of, and new data."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scipy.stats import betabinom, binom, chi2
from torch import Tensor

from swag_dist.errors import listing
from swag_dist.inference.calibration.conformal import Conformal, least_examples
from swag_dist.inference.calibration.temperature import (
    HELD_OUT_SHARE,
    can_hold_out,
    fit_temperature,
)
from swag_dist.inference.ensembles.splits import Scores
from swag_dist.inference.evaluation.intervals import LEAST_EXAMPLES
from swag_dist.inference.methods.context import conformal_level
from swag_dist.training.config.sections.evaluate import EvaluateConfig
from swag_dist.training.data.examples import distinct
from swag_dist.training.data.module import Split
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.metrics import mean_of

_SHORTFALL = 0.25  # of a class's coverage below the level, from which it is warned of


def coverage_figures(
    conformal: Conformal, level: float | None, scores: Scores, *, sets: bool
) -> dict[str, Any]:
    """Summarise the coverage and size of conformal regions.

    `scores` have the columns of `Conformal.assess`. `sets` says that regions are sets of classes.
    """
    sizes = scores.columns.get("region_size")
    figures = {
        "kind": conformal.kind,
        "level": level,
        "threshold": conformal.threshold,
        "coverage": mean_of(scores.columns["covered"], scores.weights),
        "mean_size": None if sizes is None else mean_of(sizes, scores.weights),
    }
    if sets and sizes is not None:
        figures["empty_share"] = float((sizes == 0).double().mean())
    return figures


def coverage_by_class(
    assessed: Mapping[str, Tensor], labels: Tensor, classes: Sequence[str]
) -> dict[str, dict[str, Any]]:
    """The figures of each class that has examples."""
    counts = torch.bincount(labels, minlength=len(classes))
    means = {
        figure: (torch.bincount(labels, assessed[key].double(), len(classes)) / counts).tolist()
        for figure, key in (("coverage", "covered"), ("mean_size", "region_size"))
        if key in assessed
    }
    return {
        name: {"examples": count} | {figure: values[label] for figure, values in means.items()}
        for label, (name, count) in enumerate(zip(classes, counts.tolist(), strict=True))
        if count
    }


def by_category(marks: Mapping[str, Tensor], scores: Scores) -> dict[str, dict[str, Any]]:
    """The error and the coverage among the examples that each of the `marks` (n,) selects."""
    errors, found = scores.columns["error"], {}
    for name, chosen in marks.items():
        weights = (
            None
            if scores.weights is None
            else scores.weights[chosen] / scores.weights[chosen].mean()
        )
        error = mean_of(errors[chosen].double().square(), weights)
        found[name] = {"examples": int(chosen.sum())} | (
            {"rmse": error**0.5} if errors.is_floating_point() else {"accuracy": 1 - error}
        )
        if "covered" in scores.columns:
            found[name]["coverage"] = mean_of(scores.columns["covered"][chosen], weights)
    return found


def uncovered_classes_warning(
    by_class: Mapping[str, Mapping[str, Any]], level: float, prefix: str
) -> list[str]:
    """Name the classes that fall far short of the level, beyond what chance explains."""
    short = []
    for name, of_class in sorted(by_class.items(), key=lambda item: item[1]["coverage"]):
        chance = binom.cdf(
            round(of_class["coverage"] * of_class["examples"]), of_class["examples"], level
        )
        if of_class["coverage"] < level - _SHORTFALL and chance < 0.01 / len(by_class):
            short.append(f"{name} ({of_class['coverage']:.1%} of {of_class['examples']:,})")
    if not short:
        return []
    return [
        f"Conformal sets cover {level:.0%} of all examples, but far less of some classes: "
        f"{listing(short, 5)}. {prefix}conformal=auto holds the level within each class."
    ]


def validation_size_warning(
    settings: EvaluateConfig, task: Task, validation: Split | None
) -> list[str]:
    """Say if the validation examples, or their groups, are too few for any conformal threshold."""
    examples, groups = (
        (validation.examples, validation.metadata.get("groups")) if validation else (0, None)
    )
    level, independent = (
        conformal_level(settings, task),
        examples if groups is None else len(distinct(groups)),
    )
    least = 0 if level is None else least_examples(level)
    needed = round(least / HELD_OUT_SHARE)
    if not examples:
        sets = f" Conformal prediction needs at least {needed}." if needed else ""
        return [f"There are no validation examples, so predictions are not calibrated.{sets}"]
    if can_hold_out(examples, independent, least):
        return []
    lack = f"{needed} validation examples, and there are {examples}"
    if examples >= needed:
        lack = f"{math.ceil(needed / 2)} groups among the validation examples, and there are {independent}"
    return [
        f"There are no conformal sets or intervals: {settings.prefix}conformal_level={level:g} needs at least {lack}."
    ]


def rare_classes_warning(conformal: Conformal, level: float, classes: Sequence[str]) -> list[str]:
    """Name the classes that are too rare for any threshold."""
    rare = [
        name
        for name, threshold in zip(classes, conformal.thresholds, strict=True)
        if threshold >= 1
    ]
    if not rare:
        return []
    return [
        f"These classes are in every conformal set, as a threshold takes {least_examples(level)} held-out "
        f"examples of them: {listing(rare)}. More validation data would make the sets smaller."
    ]


def weak_temperature_warning(evidence_ratio: float, examples: int) -> list[str]:
    """Say if the prior weighed more in the temperature than the data did."""
    if not evidence_ratio < 1:
        return []
    needed = examples * 2 / max(evidence_ratio, 0.02)  # for twice the prior's weight
    return [
        f"The {examples:,} validation examples are too few, or too easy, to fit a temperature, so "
        f"calibration stayed close to changing nothing. {'About' if evidence_ratio > 0.02 else 'Over'} "
        f"{int(float(f'{needed:.2g}')):,} would do."
    ]


_CHANCE = 0.01
_LEAST_GAIN, _LEAST_SHORTFALL = 0.01, 0.02  # of NLL, and of coverage


def check_calibration(
    method: str,
    task: Task,
    averaged: Tensor,
    targets: Tensor,
    conformal: Conformal | None,
    level: float | None,
    threshold_examples: int,
) -> dict[str, Any]:
    """Whether the calibration of `method` still holds on new data.

    It tests whether another temperature would fit clearly better, by a likelihood ratio, and whether
    the regions cover clearly less than they should. Each must be beyond chance, and large enough to
    matter. `averaged` (n, m) is tempered as `predict` does. The thresholds came from that many examples.
    """
    examples = len(targets)
    if examples < LEAST_EXAMPLES or not averaged.isfinite().all():
        why = f"That takes {LEAST_EXAMPLES} examples, and there are {examples}."
        why = why if examples < LEAST_EXAMPLES else "Some predictions aren't finite."
        return {
            "outcome": "unknown",
            "sentence": f"It can't be told whether it is still calibrated. {why}",
        }

    fit = fit_temperature(task, averaged, targets)
    gain = max(0.0, float(task.nll(averaged, targets).mean() - fit.losses.mean()))
    figures = {"temperature": fit.temperature, "nll_gain": gain}
    details = [
        f"The best temperature for it, {fit.temperature:.2f}, would lower the NLL by {gain:.3f}."
    ]
    outcome = "calibrated"
    if gain > _LEAST_GAIN and chi2.sf(2 * examples * gain, 1) < _CHANCE:
        outcome = "overconfident" if fit.temperature > 1 else "underconfident"

    if conformal and level:
        covered = int(conformal.assess(task, averaged, targets)["covered"].sum())
        figures["coverage"] = covered / examples
        regions = "sets" if task.spec.classes else "intervals"
        details.append(f"Its {level:.0%} conformal {regions} cover {covered / examples:.1%}.")
        # A threshold from few examples has a true coverage that varies too, as a Beta.
        weight = threshold_examples + 1
        chance = betabinom.cdf(covered, examples, level * weight, (1 - level) * weight)
        if covered / examples < level - _LEAST_SHORTFALL and chance < _CHANCE:
            outcome = "undercovers" if outcome == "calibrated" else outcome

    opening = {
        "calibrated": f"{method} is still calibrated on this data, as far as {examples:,} examples can show.",
        "undercovers": f"{method} is no longer calibrated on this data: it misses the truth too often.",
    }.get(outcome, f"{method} is no longer calibrated on this data: it is {outcome}.")
    return figures | {"outcome": outcome, "sentence": " ".join([opening, *details])}
