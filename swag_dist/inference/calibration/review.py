"""Which predictions to hand to a person, so that the rest have a stated error rate at most.

A prediction is accepted if its doubt is at most a threshold. Of n held-out examples that a threshold
accepts, the number that are wrong is binomial, so an exact test can show that its error rate is below
the one asked for. Thresholds are tested in a fixed order, from strict to lenient, until one fails.
That needs no correction for testing many (Angelopoulos et al. 2021, "Learn then Test").

The order comes from the other validation examples, so the held-out ones choose nothing.

A common class that is easy can hide a rare one that is mostly wrong. So a predicted class whose accepted
examples clearly exceed the rate gets a stricter threshold. That takes away predictions that are worse
than the rate, so the bound on all still holds.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, bdtrc
from torch import Tensor

from swag_dist.errors import UsageError, listing
from swag_dist.training.data.spec import Spec

CONFIDENCE = 0.95
_THRESHOLDS = 100
_CLEARLY = 1.25  # times the rate, from which a class's mean doubt counts as exceeding it


@dataclass(frozen=True)
class Outcomes:
    """Some examples' uncertainty scores (`doubt`), and whether each prediction was wrong: (n,) each."""

    doubt: NDArray[Any]
    wrong: NDArray[np.bool_]

    def counts(self, thresholds: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
        """How many each threshold accepts, and how many of those are wrong."""
        accepted = np.sort(self.doubt).searchsorted(thresholds, "right")
        return accepted, np.sort(self.doubt[self.wrong]).searchsorted(thresholds, "right")


def least_examples(rate: float) -> int:
    """The fewest accepted examples that can show this rate, if none of them is wrong."""
    return math.ceil(math.log(1 - CONFIDENCE) / math.log1p(-rate))


def safe_threshold(guide: Outcomes, held_out: Outcomes, rate: float) -> float | None:
    """The most lenient threshold that is shown to keep the error at most `rate`, if any is."""
    shares = np.linspace(0, 1, _THRESHOLDS + 1)[1:-1]
    thresholds = np.append(np.unique(np.quantile(guide.doubt, shares, method="lower")), np.inf)
    # The strictest thresholds accept too few examples to pass, and the first failure ends the
    # search. So it starts where the guide says that a pass is likeliest.
    accepted, wrong = guide.counts(thresholds)
    start = int(np.argmax((rate * accepted - wrong) / np.sqrt(accepted)))
    accepted, wrong = held_out.counts(thresholds[start:])
    passed = np.logical_and.accumulate(bdtr(wrong, accepted, rate) <= 1 - CONFIDENCE).sum()
    return float(thresholds[start + passed - 1]) if passed else None


def class_threshold(of_class: Outcomes, overall: float, rate: float) -> float:
    """Return the review threshold of one predicted class. `of_class` are all validation examples predicted to be
    in it.

    A rare class has too few of them for its mistakes to show much. Their doubt, which is calibrated as
    the chance of a mistake, then says what to expect.
    """
    thresholds = np.unique(of_class.doubt[of_class.doubt <= overall])
    if not len(thresholds):
        return min(overall, rate)
    accepted, wrong = of_class.counts(thresholds)
    expected = np.sort(of_class.doubt).cumsum()[accepted - 1]
    is_within = expected <= rate * accepted
    if bdtrc(wrong[-1] - 1, accepted[-1], rate) <= 1 - CONFIDENCE:
        is_within &= (wrong <= rate * accepted) & (accepted >= 1 / rate)
        return float(thresholds[is_within].max(initial=-np.inf))
    is_shown_safe = bdtr(wrong[-1], accepted[-1], rate) <= 1 - CONFIDENCE
    if is_shown_safe or expected[-1] <= _CLEARLY * rate * accepted[-1]:
        return overall
    return float(thresholds[is_within].max(initial=min(overall, rate)))


@dataclass(frozen=True)
class ReviewRule:
    """A rule that flags the predictions whose uncertainty score is above its threshold."""

    threshold: float
    promise: str
    by_class: Sequence[float] = ()  # that of each predicted class, where they are known

    def flags(self, doubt: Tensor, predicted: Tensor | None) -> NDArray[np.bool_]:
        """Return which predictions to review. The arguments and the result are (n,)."""
        if predicted is None or not self.by_class:
            return doubt.numpy() > self.threshold
        flagged: NDArray[np.bool_] = doubt.numpy() > np.take(self.by_class, predicted.numpy())
        return flagged


def review_rule(
    validation: Mapping[str, Tensor], max_error: float, share_within: float | None, spec: Spec
) -> ReviewRule:
    """Fit the rule that keeps the error within a limit, or raise UsageError if the validation data can't support
    it.

    Args:
        validation: each example's `doubt` and `error`, whether it is `held_out`, and any `predicted` class.
        max_error: the share of wrong classes allowed or, for regression, a distance.
        share_within: for regression, the share of predictions that must be within that distance.
        spec: of the run's data.
    """
    if share_within is None and not 0 < max_error < 1:
        raise UsageError(
            f"--max-error is a share between 0 and 1, such as 0.02, not {max_error:g}."
        )
    if not 0 < max_error < math.inf:
        raise UsageError(
            f"--max-error is a positive distance in the target's units, not {max_error:g}."
        )
    doubt, error, held_out = (validation[name].numpy() for name in ("doubt", "error", "held_out"))

    def learning_rate_for(limit: float) -> float:
        return limit if share_within is None else 1 - share_within

    def threshold_for(limit: float) -> float | None:
        wrong = error > (0 if share_within is None else limit)
        guide, tested = (Outcomes(doubt[rows], wrong[rows]) for rows in (~held_out, held_out))
        return safe_threshold(guide, tested, learning_rate_for(limit))

    claim = f"at most {100 * max_error:g}% are wrong"
    if share_within is not None:
        claim = f"at least {100 * share_within:g}% are within ±{max_error:g} of the truth"
    threshold = threshold_for(max_error)
    if threshold is not None:
        predicted, classes, by_class = validation.get("predicted"), spec.classes or [], []
        for label in range(0 if predicted is None else len(classes)):
            rows = np.asarray(predicted) == label
            by_class.append(
                class_threshold(Outcomes(doubt[rows], error[rows] > 0), threshold, max_error)
            )
        flagged = ReviewRule(threshold, "", by_class).flags(validation["doubt"], predicted)
        promise = [
            f"With {CONFIDENCE:.0%} confidence, among the rows that aren't flagged for review {claim}. "
            f"That holds for data like the {held_out.sum():,} held-out validation examples, of which "
            f"{flagged[held_out].mean():.0%} are flagged."
        ]
        if strict := [
            classes[label] for label, class_limit in enumerate(by_class) if class_limit < threshold
        ]:
            promise.append(
                f"Predictions of {listing(strict)} would exceed that, so more of them are."
            )
        if spec.time_column:
            promise.append(
                f"Rows that are later by {spec.time_column} may have drifted from those."
            )
        return ReviewRule(threshold, " ".join(promise), by_class)

    advice = ["Use more validation data."]
    if (needed := least_examples(learning_rate_for(max_error))) > held_out.sum():
        advice = [f"Even without a mistake among them, that takes {needed:,}."]
    top = 1.0 if share_within is None else 1.1 * float(error.max())
    limit = max_error
    while (limit := _rounded(limit * 1.1)) < top:
        if threshold_for(limit) is not None:
            advice.append(f"These do support --max-error {limit:g}.")
            break
    if share_within is not None:
        advice.insert(0, "For regression, --max-error is a distance in the target's units.")
    raise UsageError(
        f"The {held_out.sum():,} held-out validation examples can't show with {CONFIDENCE:.0%} "
        f"confidence that among any group of rows {claim}. {' '.join(advice)}"
    )


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
