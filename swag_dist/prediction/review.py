"""Turns `--max-error` into a threshold on doubt, and says in words what it promises."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.data.index import Spec
from swag_dist.errors import UsageError, listing
from swag_dist.inference.review import (
    CONFIDENCE,
    Outcomes,
    class_threshold,
    least_examples,
    safe_threshold,
)


@dataclass(frozen=True)
class ReviewRule:
    """Predictions whose doubt is above the threshold are flagged for review."""

    threshold: float
    promise: str
    by_class: Sequence[float] = ()  # that of each predicted class, where they are known

    def flags(self, doubt: Tensor, predicted: Tensor | None) -> NDArray[np.bool_]:
        """From (n,) each."""
        if predicted is None or not self.by_class:
            return doubt.numpy() > self.threshold
        flagged: NDArray[np.bool_] = doubt.numpy() > np.take(self.by_class, predicted.numpy())
        return flagged


def review_rule(
    validation: Mapping[str, Tensor], max_error: float, share_within: float | None, spec: Spec
) -> ReviewRule:
    """Raise UsageError if the validation data can't support it.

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

    def rate_for(limit: float) -> float:
        return limit if share_within is None else 1 - share_within

    def threshold_for(limit: float) -> float | None:
        wrong = error > (0 if share_within is None else limit)
        guide, tested = (Outcomes(doubt[rows], wrong[rows]) for rows in (~held_out, held_out))
        return safe_threshold(guide, tested, rate_for(limit))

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
        if strict := [classes[label] for label, own in enumerate(by_class) if own < threshold]:
            promise.append(
                f"Predictions of {listing(strict)} would exceed that, so more of them are."
            )
        if spec.table and spec.table.time:
            promise.append(f"Rows that are later by {spec.table.time} may have drifted from those.")
        return ReviewRule(threshold, " ".join(promise), by_class)

    advice = ["Use more validation data."]
    if (needed := least_examples(rate_for(max_error))) > held_out.sum():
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
