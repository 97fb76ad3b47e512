"""Whether SWAG helped: the method that `predict` uses, against the best cheap baseline.

Both are chosen on validation data. The test set only measures the difference between them.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from swag_dist.evaluation.intervals import group_sums, variance_of_mean

LEAST_EXAMPLES = 30  # for an interval
NO_ANNEALED = (
    "It was not compared with ordinary annealed training, which baselines.methods=[sgd] adds."
)
_RESAMPLES = 2000
_NORMAL_FROM = 20_000  # examples, from which the bootstrap is slow and the normal interval as good


def paired_interval(
    differences: NDArray[Any], groups: NDArray[Any] | None = None
) -> tuple[float, float] | None:
    """The 95% interval of the mean of `differences` (n,), or None if their groups are too few for one."""
    sums, sizes = group_sums(differences, groups)
    count = len(sums)
    if count < LEAST_EXAMPLES:
        return None
    if count >= _NORMAL_FROM:
        mean, margin = differences.mean(), 1.96 * math.sqrt(variance_of_mean(sums, sizes))
        return float(mean - margin), float(mean + margin)
    generator = np.random.default_rng(0)
    draws = (generator.integers(count, size=count) for _ in range(_RESAMPLES))
    means = [sums[drawn].sum() / sizes[drawn].sum() for drawn in draws]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def difference_in_words(gain: float, interval: tuple[float, float] | None, other: str) -> str:
    """Such as "0.012 below swa (95% interval 0.008 to 0.016)"."""
    digits = 3 if abs(gain) >= 0.002 else 4 if abs(gain) >= 0.0002 else 5
    words = f"{abs(gain):.{digits}f} {'below' if gain > 0 else 'above'} {other}"
    if interval is None:
        return words
    low, high = interval if gain > 0 else (0.0 - interval[1], 0.0 - interval[0])
    return f"{words} (95% interval {low:z.{digits}f} to {high:z.{digits}f})"


def verdict(
    losses: Mapping[str, NDArray[Any]],
    validation_nll: Mapping[str, float],
    *,
    default: str,
    cheap: Collection[str],
    split: str,
    annealed: bool = False,
    epochs: Mapping[str, float | None] | None = None,
    groups: NDArray[Any] | None = None,
) -> dict[str, Any]:
    """Judge `default` on `split`.

    Args:
        losses: each method's NLL of each example of the split.
        validation_nll: each method's mean NLL on validation data; empty if there is none.
        default: the method that `predict` uses.
        cheap: the baselines of one forward pass. Without validation data the first is taken.
        split: `test`, or `validation` for a run without a test set.
        annealed: whether one of the cheap baselines was trained with an annealed rate.
        epochs: the training that each method took in all, where it is known.
        groups: the group of each example, if any are related.
    """
    ranked = {name: nll for name, nll in validation_nll.items() if math.isfinite(nll)}
    baseline = min(cheap, key=lambda name: ranked.get(name, math.inf))
    best = min(ranked, key=lambda name: (ranked[name], name != default), default=default)
    if not all(np.isfinite(losses[name]).all() for name in (default, baseline, best)):
        return {"sentence": "There is no verdict: some predictions aren't finite."}

    def against_baseline(name: str) -> dict[str, Any]:
        gains = losses[baseline] - losses[name]
        return {
            "method": name,
            "gain": float(gains.mean()),
            "interval": paired_interval(gains, groups),
        }

    own = against_baseline(default)
    interval, examples = own["interval"], len(losses[default])
    if interval is None:
        outcome, opening = "unknown", "There are too few examples to tell whether SWAG helped"
    elif interval[0] > 0:
        outcome, opening = "helped", "SWAG helped"
    elif interval[1] <= 0:
        outcome, opening = "did_not_help", "SWAG did not help"
    else:
        outcome, opening = "unclear", "SWAG made no clear difference"
    difference = difference_in_words(own["gain"], interval, baseline)
    if np.array_equal(losses[default], losses[baseline]):
        difference = f"the same as {baseline}"
    sentences = [
        f"{opening}: {default}, which predict uses, has a {split} NLL of "
        f"{losses[default].mean():.3f}, {difference}."
    ]
    if ranked:
        sentences.append(f"Of the cheap baselines, {baseline} was best on validation data.")
    if best not in (default, baseline):
        sentences.append(
            f"Of all methods, {best} was, and has a {split} NLL of {losses[best].mean():.3f}."
        )
    ours, theirs = ((epochs or {}).get(name) for name in (default, baseline))
    if ours and theirs and theirs < ours:
        sentences.append(
            f"The baseline had {theirs:g} epochs of training, and SWAG {ours:g} in all."
        )
    if interval is None:
        what, count = (
            ("examples", examples) if groups is None else ("groups", len(np.unique(groups)))
        )
        sentences.append(
            f"An interval needs {LEAST_EXAMPLES} {split} {what}, and the run has {count}."
        )
    if not annealed:
        sentences.append(NO_ANNEALED)
    if split == "validation":
        sentences.append("There is no test set, so this rests on the data that chose both.")
    return {
        "sentence": " ".join(sentences),
        "outcome": outcome,
        "cheap_baseline": baseline,
        "annealed_baseline": annealed,
        "best": own if best == default else against_baseline(best),
        "default": own,
    }
