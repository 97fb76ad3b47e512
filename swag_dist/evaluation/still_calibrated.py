"""Whether a run's calibration still holds on new data.

Two things are tested: whether another temperature would fit clearly better, by a likelihood ratio,
and whether the conformal regions cover clearly less than they should. Each must be both beyond
chance and large enough to matter.
"""

from typing import Any

from scipy.stats import betabinom, chi2
from torch import Tensor

from swag_dist.evaluation.verdict import LEAST_EXAMPLES
from swag_dist.inference.calibration import fit_temperature
from swag_dist.inference.conformal import Conformal
from swag_dist.tasks.base import Task

_CHANCE = 0.01
_LEAST_GAIN, _LEAST_SHORTFALL = 0.01, 0.02  # of NLL, and of coverage


def check_calibration(
    task: Task,
    averaged: Tensor,
    targets: Tensor,
    conformal: Conformal | None,
    level: float | None,
    threshold_examples: int,
) -> dict[str, Any]:
    """`averaged` (n, m) is tempered as `predict` does. The thresholds came from that many examples."""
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
        "calibrated": f"It is still calibrated on this data, as far as {examples:,} examples can show.",
        "undercovers": "It is no longer calibrated on this data: it misses the truth too often.",
    }.get(outcome, f"It is no longer calibrated on this data: it is {outcome}.")
    return figures | {"outcome": outcome, "sentence": " ".join([opening, *details])}
