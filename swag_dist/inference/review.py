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
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import bdtr, bdtrc

CONFIDENCE = 0.95
_THRESHOLDS = 100
_CLEARLY = 1.25  # times the rate, from which a class's mean doubt counts as exceeding it


@dataclass(frozen=True)
class Outcomes:
    """Some examples' doubts, and whether each was wrong: (n,) each."""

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


def class_threshold(own: Outcomes, overall: float, rate: float) -> float:
    """The threshold of one predicted class. `own` are all validation examples predicted to be in it.

    A rare class has too few of them for its mistakes to show much. Their doubt, which is calibrated as
    the chance of a mistake, then says what to expect.
    """
    thresholds = np.unique(own.doubt[own.doubt <= overall])
    if not len(thresholds):
        return min(overall, rate)
    accepted, wrong = own.counts(thresholds)
    expected = np.sort(own.doubt).cumsum()[accepted - 1]
    is_within = expected <= rate * accepted
    if bdtrc(wrong[-1] - 1, accepted[-1], rate) <= 1 - CONFIDENCE:
        is_within &= (wrong <= rate * accepted) & (accepted >= 1 / rate)
        return float(thresholds[is_within].max(initial=-np.inf))
    is_shown_safe = bdtr(wrong[-1], accepted[-1], rate) <= 1 - CONFIDENCE
    if is_shown_safe or expected[-1] <= _CLEARLY * rate * accepted[-1]:
        return overall
    return float(thresholds[is_within].max(initial=min(overall, rate)))
