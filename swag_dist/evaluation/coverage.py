"""How well conformal regions cover, overall and by class, and what to warn of."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from scipy.stats import binom
from torch import Tensor

from swag_dist.errors import listing
from swag_dist.inference.calibration import HELD_OUT_SHARE, can_hold_out
from swag_dist.inference.conformal import Conformal, least_examples

_SHORTFALL = 0.25  # of a class's coverage below the level, from which it is warned of


def coverage_figures(
    conformal: Conformal, level: float | None, assessed: Mapping[str, Tensor], *, sets: bool
) -> dict[str, Any]:
    """`assessed` is from `Conformal.assess`. `sets` says that regions are sets of classes."""
    sizes = assessed.get("region_size")
    figures = {
        "kind": conformal.kind,
        "level": level,
        "threshold": conformal.threshold,
        "coverage": float(assessed["covered"].double().mean()),
        "mean_size": None if sizes is None else float(sizes.mean()),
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


def uncovered_classes_warning(by_class: Mapping[str, Mapping[str, Any]], level: float) -> list[str]:
    """Name the classes that fall far short of the level, beyond what chance explains."""
    short = []
    for name, own in sorted(by_class.items(), key=lambda item: item[1]["coverage"]):
        chance = binom.cdf(round(own["coverage"] * own["examples"]), own["examples"], level)
        if own["coverage"] < level - _SHORTFALL and chance < 0.01 / len(by_class):
            short.append(f"{name} ({own['coverage']:.1%} of {own['examples']:,})")
    if not short:
        return []
    return [
        f"Conformal sets cover {level:.0%} of all examples, but far less of some classes: "
        f"{listing(short, 5)}. evaluate.conformal=auto holds the level within each class."
    ]


def validation_size_warning(
    examples: int, level: float | None, groups: int | None = None
) -> list[str]:
    """Say if the validation examples, or their `groups`, are too few for any conformal threshold."""
    least = 0 if level is None else least_examples(level)
    needed = round(least / HELD_OUT_SHARE)
    if not examples:
        sets = f" Conformal prediction needs at least {needed}." if needed else ""
        return [f"There are no validation examples, so predictions are not calibrated.{sets}"]
    if can_hold_out(examples, groups or examples, least):
        return []
    lack = f"{needed} validation examples, and there are {examples}"
    if examples >= needed:
        lack = (
            f"{math.ceil(needed / 2)} groups among the validation examples, and there are {groups}"
        )
    return [
        f"There are no conformal sets or intervals: evaluate.conformal_level={level:g} needs at least {lack}."
    ]


def rare_classes_warning(conformal: Conformal, level: float, classes: Sequence[str]) -> list[str]:
    """Name the classes that are too rare for any threshold."""
    rare = [name for name, own in zip(classes, conformal.thresholds, strict=True) if own >= 1]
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
