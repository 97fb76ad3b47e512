"""Whether SWAG helped: the method that `predict` uses, against the best cheap baseline.

If that method has trees, its network alone stands for SWAG. Both are chosen on validation data.
The test set only measures the difference between them.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from swag_dist.core.store.results import BASE_RATE, Gain, Learned, Outcome, Verdict
from swag_dist.inference.evaluation.intervals import LEAST_EXAMPLES, paired_interval

LEAST_GAIN = 0.005  # of the baseline's NLL, for a gain to matter
# A model predicts about the base rate if their NLLs differ by less than this, or their RMSEs by less than that share.
_ALIKE, _ALIKE_RMSE = 0.02, 0.01
_SAME = 1e-3  # in each example's NLL, for two methods to count as one


class CorruptedLosses(NamedTuple):
    """Each method's NLL of each corrupted example, and the groups of those that come from one image."""

    by_method: Mapping[str, NDArray[Any]]
    groups: NDArray[Any]

    def gain(self, method: str, baseline: str) -> Gain | None:
        if method == baseline or not {method, baseline} <= self.by_method.keys():
            return None
        gains = self.by_method[baseline] - self.by_method[method]
        return Gain(
            method=method, gain=float(gains.mean()), interval=paired_interval(gains, self.groups)
        )


def difference_in_words(gain: float, interval: tuple[float, float] | None, other: str) -> str:
    """Describe a gain in NLL, as in "0.012 below swa (95% interval 0.008 to 0.016)"."""
    digits = 3 if abs(gain) >= 0.002 else 4 if abs(gain) >= 0.0002 else 5
    words = f"{abs(gain):.{digits}f} {'below' if gain > 0 else 'above'} {other}"
    if interval is None:
        return words
    low, high = interval if gain > 0 else (0.0 - interval[1], 0.0 - interval[0])
    return f"{words} (95% interval {low:z.{digits}f} to {high:z.{digits}f})"


def _against_rival(over_rival: Gain, default: str) -> str:
    outcome = "is about as good"
    if over_rival.interval is None:
        outcome = "can't be told apart"
    elif not over_rival.interval[0] <= 0 <= over_rival.interval[1]:
        outcome = "is worse" if over_rival.gain > 0 else "wins"
    interval = over_rival.interval and (-over_rival.interval[1], -over_rival.interval[0])
    return f"{over_rival.method} {outcome}: its NLL is {difference_in_words(-over_rival.gain, interval, default)}."


def _learned(
    gains: NDArray[Any], allowance: float, groups: NDArray[Any] | None, has_its_rmse: bool
) -> Learned | None:
    """Compare a model with the base rate, by what it gains on each example before its allowance.

    A density's NLL is too noisy to come within `_ALIKE` on a small table, so for a number the RMSE can decide.
    """
    if not np.isfinite(gains).all() or not (interval := paired_interval(gains, groups)):
        return None
    if interval[0] > allowance:
        return "something"
    if max(map(abs, interval)) < _ALIKE:
        return "nothing"
    if interval[1] < 0:
        return "worse"
    return "nothing" if has_its_rmse else "unclear"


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
    how_to_anneal: str = "",
    allowances: Mapping[str, float] | None = None,
    swag: str | None = None,
    rival: str | None = None,
    is_density: bool = False,
    rmse: Mapping[str, float] | None = None,
    corrupted: CorruptedLosses | None = None,
) -> Verdict:
    """Say whether SWAG helped, by comparing the method `default` with the best cheap baseline on `split`.

    Args:
        losses: each method's NLL of each example of the split.
        validation_nll: each method's mean NLL on validation data; empty if there is none.
        default: the method that `predict` uses.
        cheap: the baselines of one forward pass. Without validation data the first is taken.
        split: `test`, or else `validation` or `out-of-fold`.
        annealed: whether one of the cheap baselines was trained with an annealed rate.
        epochs: the training that each method took in all, where it is known.
        groups: the group of each example, if any are related.
        how_to_anneal: a clause on how the user gets an annealed baseline.
        allowances: what to add to each method's NLL, as it has chosen settings on these examples.
        swag: the network's own method, if the default has trees.
        rival: a method of another kind, which the default is compared with too.
        is_density: whether the NLL is of a number. Its units can then put it near 0, so it counts as 1 or more.
        rmse: each method's, if the target is a number.
        corrupted: the losses on corrupted examples, whose gain is given beside that on clean ones.
    """
    allowances, measured, network = dict(allowances or {}), losses, swag or default
    for name in cheap if allowances else ():  # equal predictions get one allowance
        if np.allclose(losses[name], losses[network], rtol=0, atol=_SAME):
            allowances[name] = allowances[network]
    losses = {name: values + allowances.get(name, 0) for name, values in losses.items()}
    ranked = {
        name: nll
        for name, nll in validation_nll.items()
        if math.isfinite(nll) and name != BASE_RATE
    }
    baseline = min(cheap, key=lambda name: ranked.get(name, math.inf))
    best = min(ranked, key=lambda name: (ranked[name], name != default), default=default)
    if not all(np.isfinite(losses[name]).all() for name in (default, network, baseline, best)):
        return Verdict(sentence="There is no verdict: some predictions aren't finite.")

    def against_baseline(name: str) -> Gain:
        gains = losses[baseline] - losses[name]
        return Gain(method=name, gain=float(gains.mean()), interval=paired_interval(gains, groups))

    over_baseline = against_baseline(network)
    interval, examples = over_baseline.interval, len(losses[default])
    size = max(abs(float(losses[baseline].mean())), float(is_density))
    outcome: Outcome
    if network in cheap:
        outcome, opening = "did_not_help", "SWAG did not help"
    elif interval is None:
        outcome, opening = "unknown", "There are too few examples to tell whether SWAG helped"
    elif interval[0] > 0 and over_baseline.gain < LEAST_GAIN * size:
        outcome, opening = "unclear", "SWAG made no clear difference, as it gained under 0.5%"
    elif interval[0] > 0:
        outcome, opening = "helped", "SWAG helped"
    elif interval[1] <= 0:
        outcome, opening = "did_not_help", "SWAG did not help"
    else:
        outcome, opening = "unclear", "SWAG made no clear difference"
    difference = difference_in_words(over_baseline.gain, interval, baseline)
    if np.array_equal(losses[network], losses[baseline]):
        difference = f"the same as {baseline}"
    elif allowances.get(network, 0) != allowances.get(baseline, 0):
        difference += " after allowing for what was chosen on the same examples"
    whose = "the network's" if swag else "its"
    brief = [f"{opening}: {whose} NLL is {difference}."]
    if default == baseline:
        difference = "and nothing that was trained did better on validation data"
        brief = [f"{opening}: nothing that was trained beat {default} on validation data."]
    is_crossed = split == "out-of-fold"
    article = "an" if is_crossed else "a"
    subject = network if swag else f"{default}, which predict uses,"
    sentences = [
        f"{opening}: {subject} has {article} {split} NLL of "
        f"{measured[network].mean():.3f}, {difference}."
    ]
    if when_corrupted := corrupted.gain(network, baseline) if corrupted else None:
        words = difference_in_words(when_corrupted.gain, when_corrupted.interval, baseline)
        sentences.append(f"On corrupted inputs it is {words}.")
        brief.append(sentences[-1])
    if swag:
        sentences.append(f"predict uses {default}, with an NLL of {measured[default].mean():.3f}.")
    over_rival = None  # without allowances, as the choice between the two was made without them
    if (
        rival
        and rival != default
        and np.isfinite(gains := measured[rival] - measured[default]).all()
    ):
        over_rival = Gain(
            method=rival, gain=float(gains.mean()), interval=paired_interval(gains, groups)
        )
        sentences.append(_against_rival(over_rival, default))
        if over_rival.interval and over_rival.interval[1] < 0:
            brief.append(sentences[-1])
    if ranked and not is_crossed and default != baseline:
        sentences.append(f"Of the cheap baselines, {baseline} was best on validation data.")
    if best not in (default, network, baseline, rival) and not is_crossed:
        sentences.append(
            f"Of all methods, {best} was, and has a {split} NLL of {losses[best].mean():.3f}."
        )
    ours, theirs = ((epochs or {}).get(name) for name in (network, baseline))
    if ours and theirs and theirs < ours and not is_crossed:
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
    if not annealed and not rival:
        sentences.append(f"It was not compared with ordinary annealed training{how_to_anneal}.")
        if outcome == "helped":
            brief.append(sentences[-1])
    if is_crossed:
        sentences.append(
            "There is no test set, so this rests on out-of-fold predictions, each from one chain. It shows "
            "what the draws add, but not what mixing the chains does. In comparisons, its NLL is "
            f"raised by {allowances.get(default, 0):.3f} for what was chosen on the same examples."
        )
    if split == "validation":
        sentences.append("There is no test set, so this rests on the data that chose both.")
    learned = None
    if BASE_RATE in measured:
        gains = measured[BASE_RATE] - measured[default]
        errors = [(rmse or {}).get(name, math.nan) for name in (default, BASE_RATE)]
        has_its_rmse = math.isclose(*errors, rel_tol=_ALIKE_RMSE)
        learned = _learned(gains, allowances.get(default, 0), groups, has_its_rmse)
    return Verdict(
        sentence=" ".join(sentences),
        brief=" ".join(brief),
        learned=learned,
        outcome=outcome,
        cheap_baseline=baseline,
        annealed_baseline=annealed,
        best=over_baseline if best == network else against_baseline(best),
        default=against_baseline(default) if swag else over_baseline,
        swag=over_baseline if swag else None,
        over_rival=over_rival,
        corrupted=when_corrupted,
        allowance=allowances.get(default, 0),
    )
