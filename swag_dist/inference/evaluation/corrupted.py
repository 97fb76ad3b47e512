"""A method's figures on corrupted test examples."""

from typing import Any

from swag_dist.inference.ensembles.splits import Scores
from swag_dist.training.data.corrupted import STRENGTHS, CorruptedSplit
from swag_dist.training.tasks.metrics import mean_of


def _figures(scores: Scores) -> dict[str, float]:
    figures = scores.metrics()
    if "covered" in scores.columns:
        figures["coverage"] = mean_of(scores.columns["covered"], scores.weights)
    return figures


def corruption_figures(scores: Scores, split: CorruptedSplit) -> dict[str, Any]:
    """Return the metrics and the conformal coverage of all examples, at each strength, and of each corruption."""
    return {
        "all": _figures(scores),
        "by_strength": [
            {"strength": strength} | _figures(scores.of_rows(split.strengths == index))
            for index, strength in enumerate(STRENGTHS)
        ],
        "by_corruption": {
            name: _figures(scores.of_rows(split.kinds == index))
            for index, name in enumerate(split.names)
        },
    }
