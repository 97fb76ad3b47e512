"""Classification: draws are averaged as probabilities, never as logits."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from swag_dist.training.data.batch import Batch
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task, wrong_output
from swag_dist.training.tasks.metrics import aurc, auroc, calibration_bins, mean_of

TINY = 1e-300
_TO_JSON = json.JSONEncoder(ensure_ascii=False).encode


def entropy(probabilities: Tensor) -> Tensor:
    """Return the entropy in nats, from (n, classes, …) to (n, …). `torch.special.entr` takes twice as long on a
    CPU.
    """
    return 0 - (probabilities * probabilities.clamp_min(TINY).log()).sum(1)  # never −0


def with_entropy(probabilities: Tensor) -> Tensor:
    """Return one network's statistics: its probabilities (n, classes), and then their entropy."""
    return torch.cat([probabilities, entropy(probabilities)[:, None]], 1)


def data_share(averaged: Tensor) -> Tensor:
    """Return the share of each prediction's entropy that single draws have too: (n,). It is 1 where they agree."""
    return (averaged[:, -1] / entropy(averaged[:, :-1])).nan_to_num(1.0).clamp(0, 1)


def set_column(classes: Sequence[str], inside: NDArray[np.bool_]) -> NDArray[Any]:
    """Each row of `inside` (n, classes) as a JSON list of names."""
    names = np.array(classes, dtype=object)
    packed = np.ascontiguousarray(np.packbits(inside, axis=1))
    keys = packed.view(f"S{packed.shape[1]}")[:, 0]
    _, firsts, groups = np.unique(keys, return_index=True, return_inverse=True)  # sets repeat
    texts = [_TO_JSON(names[inside[row]].tolist()) for row in firsts]
    return np.array(texts, dtype=object)[groups]


def logits_of(output: Any, count: int, what: str) -> Tensor:
    """Return a model's output as logits, or raise unless it is (batch, count)."""
    if not isinstance(output, Tensor) or output.shape[1:] != (count,):
        expected = f"The data has {count} {what}, so the model should return logits of shape (batch, {count})"
        raise wrong_output(expected, output)
    return output.float()


class Classification(Task):
    """The task of predicting one class. Its statistics are each class's probability, then the draw's entropy in
    nats.
    """

    packed_for = "classification"
    reliability_axes = ("confidence", "accuracy")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self.classes = spec.classes or []

    @property
    def base_rate(self) -> list[float]:
        return [math.log(share) for share in self.spec.shares] or super().base_rate

    def _logits(self, output: Any) -> Tensor:
        if len(self.classes) == 2 and isinstance(output, Tensor) and output.shape[1:] in ((), (1,)):
            output = functional.pad(output.reshape(-1, 1), (1, 0))  # one logit, for the second
        return logits_of(output, len(self.classes), "classes")

    def loss(self, output: Any, batch: Batch) -> Tensor:
        return functional.cross_entropy(self._logits(output), batch["y"])

    def statistics(self, output: Any) -> Tensor:
        return with_entropy(self._logits(output).double().softmax(1))

    def mix_outputs(self, outputs: Tensor) -> Tensor:
        """Return the logits of the members' mean probabilities."""
        if not self.takes_logits:
            return super().mix_outputs(outputs)
        return outputs.log_softmax(2).logsumexp(1)

    def constant_statistics(self, targets: Tensor, weights: Tensor) -> Tensor:
        """Return the classes' shares in the training data if they are known, and otherwise among the targets."""
        counts = targets.bincount(weights, len(self.classes)) + 0.5
        shares = counts.new_tensor(self.spec.shares) if self.spec.shares else counts
        return with_entropy((shares / shares.sum())[None])

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        return -averaged.gather(1, targets[:, None])[:, 0].clamp_min(TINY).log()

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        probabilities = averaged[:, :-1]
        confidence, predicted = probabilities.max(1)
        of_target = probabilities.gather(1, targets[:, None])[:, 0]
        scores = super().example_scores(averaged, targets)
        if len(self.classes) == 2:
            positive = self.spec.positive
            scores["of_positive"], scores["is_positive"] = (
                probabilities[:, positive],
                targets == positive,
            )
        return scores | {
            "confidence": confidence,
            "error": predicted != targets,
            "doubt": self.doubt(averaged),
            "brier": torch.linalg.vector_norm(probabilities, dim=1).square() - 2 * of_target + 1,
        }

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        confidence, correct, weights = scores["confidence"], ~scores["error"], scores.get("weight")

        def ece(equal_mass: bool) -> float:
            share, stated, observed = calibration_bins(
                confidence, correct, weights, equal_mass=equal_mass
            )
            return float((share * (stated - observed).abs()).sum())

        metrics = super().metrics_from_scores(scores) | {
            "accuracy": mean_of(correct, weights),
            "ece": ece(equal_mass=False),
            "ece_equal_mass": ece(equal_mass=True),
            "brier": mean_of(scores["brier"], weights),
            "aurc": aurc(scores["doubt"], scores["error"]),
        }
        if "is_positive" in scores:
            chances, truth = scores["of_positive"], scores["is_positive"]
            ordered = (
                None if weights is None else torch.cat([weights[~truth], weights[truth]]).numpy()
            )
            metrics["auroc"] = auroc(chances[~truth].numpy(), chances[truth].numpy(), ordered)
            found = mean_of(truth & correct, weights)
            metrics["precision"] = found and found / mean_of(truth == correct, weights)
            metrics["recall"] = found and found / mean_of(truth, weights)
        return metrics

    def temper(self, averaged: Tensor, temperature: float | Tensor) -> Tensor:
        """softmax(log p / T) of the averaged p, for one T or for one of each example (n, 1).

        The model's share of the entropy stays as it was.
        """
        after = (averaged[:, :-1].clamp_min(TINY).log() / temperature).softmax(1)
        return torch.cat([after, (data_share(averaged) * entropy(after))[:, None]], 1)

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """The draws' mean entropy, and the mutual information between label and weights."""
        data = averaged[:, -1]
        return data, (entropy(averaged[:, :-1]) - data).clamp_min(0)

    def doubt(self, averaged: Tensor) -> Tensor:
        return 1 - averaged[:, :-1].amax(1)

    def predicted_class(self, averaged: Tensor) -> Tensor:
        return averaged[:, :-1].argmax(1)

    def distillation_loss(self, output: Any, taught: Tensor) -> Tensor:
        return functional.cross_entropy(self._logits(output), taught[:, :-1].float())

    def nonconformity(self, averaged: Tensor, targets: Tensor) -> Tensor:
        return 1 - averaged.gather(1, targets[:, None])[:, 0]

    def region_size(self, averaged: Tensor, threshold: float) -> Tensor:
        return (1 - averaged[:, :-1] <= threshold).sum(1).double()

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        bins = calibration_bins(scores["confidence"], ~scores["error"], equal_mass=True)
        return bins[1], bins[2]

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        probabilities, names = averaged[:, :-1].numpy(), np.array(self.classes, dtype=object)
        columns = {"label": names[probabilities.argmax(1)], "confidence": probabilities.max(1)}
        columns |= {f"probability_{n}": p for n, p in zip(names, probabilities.T, strict=True)}
        if threshold is not None:
            columns["conformal_set"] = set_column(self.classes, 1 - probabilities <= threshold)
        return columns

    def exported(self, averaged: Tensor, threshold: float | None) -> dict[str, Tensor]:
        probabilities = averaged[:, :-1]
        outputs = {
            "label": probabilities.argmax(1),
            "confidence": probabilities.amax(1),
            "probabilities": probabilities,
        }
        return (
            outputs
            if threshold is None
            else outputs | {"conformal_set": 1 - probabilities <= threshold}
        )
