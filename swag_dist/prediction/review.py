"""Turns `--max-error` into a threshold on doubt, and says in words what it promises."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from swag_dist.errors import UsageError
from swag_dist.inference.review import CONFIDENCE, Outcomes, least_examples, safe_threshold


@dataclass(frozen=True)
class ReviewRule:
    """Predictions whose doubt is above the threshold are flagged for review."""

    threshold: float
    promise: str


def review_rule(
    validation: Mapping[str, Tensor], max_error: float, share_within: float | None
) -> ReviewRule:
    """Raise UsageError if the validation data can't support it.

    Args:
        validation: each example's `doubt` and `error`, and whether it is `held_out`.
        max_error: the share of wrong classes allowed or, for regression, a distance.
        share_within: for regression, the share of predictions that must be within that distance.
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
        return ReviewRule(
            threshold,
            f"With {CONFIDENCE:.0%} confidence, among the rows that aren't flagged for review {claim}. "
            f"That holds for data like the {held_out.sum():,} held-out validation examples, of which "
            f"{(doubt[held_out] > threshold).mean():.0%} are flagged.",
        )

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
