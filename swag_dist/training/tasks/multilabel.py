"""Multilabel classification: each label is a yes-or-no question of its own."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from swag_dist.training.data.batch import Batch
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task
from swag_dist.training.tasks.classification import logits_of, set_column
from swag_dist.training.tasks.metrics import aurc, calibration_bins, mean_of

_EDGE = 1e-15  # float64 can't come closer to 1


def _entropy(probabilities: Tensor) -> Tensor:
    return (torch.special.entr(probabilities) + torch.special.entr(1 - probabilities)).sum(1)  # type: ignore[no-any-return]


class Multilabel(Task):
    """The task of predicting a set of labels.

    The model returns a logit for each. The statistics are their probabilities, then the entropy.

    A prediction counts as wrong if any of its labels is. A conformal set holds all true labels.
    """

    packed_for = "multilabel"
    reliability_axes = ("probability of a label", "share that have it")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.labels = spec.labels or []

    def _logits(self, output: Any) -> Tensor:
        return logits_of(output, len(self.labels), "labels")

    def _cross_entropy(self, output: Any, chances: Tensor) -> Tensor:
        summed = functional.binary_cross_entropy_with_logits(
            self._logits(output), chances.float(), reduction="sum"
        )
        return summed / len(chances)

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return self._cross_entropy(output, batch["y"])

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        return self._cross_entropy(output, taught[:, :-1])

    def statistics(self, output: Any) -> Tensor:
        probabilities = self._logits(output).double().sigmoid()
        return torch.cat([probabilities, _entropy(probabilities)[:, None]], 1)

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        of_truth = torch.where(targets.bool(), averaged[:, :-1], 1 - averaged[:, :-1])
        return -of_truth.clamp_min(_EDGE).log().sum(1)

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        probabilities, truth = averaged[:, :-1], targets.bool()
        return super().example_scores(averaged, targets) | {
            "probabilities": probabilities.float(),
            "truth": truth,
            "error": ((probabilities > 0.5) != truth).any(1),
            "doubt": self.doubt(averaged),
        }

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        probabilities, truth = scores["probabilities"].flatten().double(), scores["truth"].flatten()
        share, stated, observed = calibration_bins(probabilities, truth, equal_mass=False)
        said = probabilities > 0.5
        return super().metrics_from_scores(scores) | {
            "accuracy": 1 - mean_of(scores["error"], scores.get("weight")),
            "f1": float(2 * (said & truth).sum() / (said.sum() + truth.sum()).clamp_min(1)),
            "ece": float((share * (stated - observed).abs()).sum()),
            "aurc": aurc(scores["doubt"], scores["error"]),
        }

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        probabilities, truth = scores["probabilities"].flatten().double(), scores["truth"].flatten()
        bins = calibration_bins(probabilities, truth, equal_mass=False)
        return bins[1], bins[2]

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        before = averaged[:, :-1]
        after = (before.logit(_EDGE) / temperature).sigmoid()
        data_share = (averaged[:, -1] / _entropy(before)).nan_to_num(1.0).clamp(0, 1)
        return torch.cat([after, (data_share * _entropy(after))[:, None]], 1)

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        return averaged[:, -1], (_entropy(averaged[:, :-1]) - averaged[:, -1]).clamp_min(0)

    def doubt(self, averaged: Tensor) -> Tensor:
        return 1 - torch.maximum(averaged[:, :-1], 1 - averaged[:, :-1]).prod(1)

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor:
        return ((1 - averaged[:, :-1]) * targets).amax(1)

    def region_size(self, averaged: Tensor, threshold: float) -> Tensor:
        return (1 - averaged[:, :-1] <= threshold).sum(1).double()

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        probabilities = averaged[:, :-1].numpy()
        columns = {"labels": set_column(self.labels, probabilities > 0.5)}
        columns |= {
            f"probability_{n}": p for n, p in zip(self.labels, probabilities.T, strict=True)
        }
        if threshold is not None:
            columns["conformal_set"] = set_column(self.labels, 1 - probabilities <= threshold)
        return columns

    def exported(self, averaged: Tensor, threshold: float | None) -> dict[str, Tensor]:
        probabilities = averaged[:, :-1]
        outputs = {"labels": probabilities > 0.5, "probabilities": probabilities}
        return (
            outputs
            if threshold is None
            else outputs | {"conformal_set": 1 - probabilities <= threshold}
        )
