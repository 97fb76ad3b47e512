"""Causal language modelling: a classification of each next token.

A block of tokens counts as one example, and its NLL is the mean over them.

The members' distributions are averaged whole, and each token's is then condensed. Tempering it, as
softmax(log p / T), still needs the sum of p^(1/T) over the vocabulary. So the words are grouped in
bands of nearly equal log p, of which the mass m and the mean log-probability l are kept:

    Σ p^(1/T) ≈ Σ m · exp((1/T − 1) · l)        entropy = −Σ m · l

Both are exact at T = 1, and the first is within 0.005 nats from T = 0.7 to 1.5.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from swag_dist.training.data.batch import Batch
from swag_dist.training.data.examples import IGNORED
from swag_dist.training.data.spec import Spec
from swag_dist.training.tasks.base import Task, wrong_output
from swag_dist.training.tasks.metrics import accuracy_and_ece, confidence_bins, reliability_points

_BANDS, _BANDS_PER_ROOT = 64, 8  # a word's band is 8 √(nats below the likeliest word)
_TINY = 1e-37


class _Tokens(NamedTuple):
    """The condensed statistics: (n, tokens) each, and the bands (n, tokens, bands)."""

    scored: Tensor  # 1, or 0 for padding
    of_target: Tensor  # log p
    of_likeliest: Tensor
    correct: Tensor
    data_entropy: Tensor  # the members' mean entropy
    masses: Tensor
    levels: Tensor

    @classmethod
    def of(cls, averaged: Tensor) -> "_Tokens":
        tokens = averaged.unflatten(1, (-1, 5 + 2 * _BANDS))
        return cls(*tokens[..., :5].unbind(2), *tokens[..., 5:].chunk(2, 2))

    def flat(self) -> Tensor:
        return torch.cat([torch.stack(self[:5], 2), self.masses, self.levels], 2).flatten(1)

    @property
    def entropy(self) -> Tensor:
        return 0 - (self.masses * self.levels).sum(2)

    def mean(self, values: Tensor) -> Tensor:
        """Over each example's scored tokens: (n,)."""
        return (values * self.scored).sum(1) / self.scored.sum(1).clamp_min(1)


class LanguageModel(Task):
    """The task of predicting each next token.

    The model takes `input_ids` (batch, tokens), and returns logits (batch, tokens, vocabulary).

    `y` holds each position's next token, or −1 where none is scored. A user's `labels` are brought into
    that form: shifted by one, and with −1 for their −100.
    """

    packed_for = "language_model"
    reliability_axes = ("confidence in the next token", "accuracy")

    def __init__(self, spec: Spec) -> None:
        super().__init__(spec)
        self._vocabulary = spec.vocabulary or 0
        self.wide_bytes = 4 * spec.places * (self._vocabulary + 1)

    @property
    def outputs(self) -> int:
        return self._vocabulary

    def forward(self, model: nn.Module, batch: Batch) -> Any:
        """Return the logits. Of packed text, any padding after the last scored token is left out."""
        if self.spec.kind == "language":  # blocks of one length. A user's batches go as they are.
            used = (batch["y"] != IGNORED).any(0).nonzero()
            length = int(used[-1]) + 1 if len(used) else 1
            batch = {"input_ids": batch["input_ids"][:, :length].long()}
        return super().forward(model, batch)

    def _logits(self, logits: Any) -> Tensor:
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[2] < self._vocabulary:
            shape = f"(batch, tokens, {self._vocabulary})"
            raise wrong_output(
                f"The model should return logits of shape {shape}, as `language` does", logits
            )
        return logits

    def loss(self, output: Any, batch: Batch) -> Tensor:
        output = self._logits(output)
        targets = batch["y"][:, : output.shape[1]].flatten().long()
        total = functional.cross_entropy(
            output.flatten(0, 1).float(), targets, ignore_index=IGNORED, reduction="sum"
        )
        return total / (targets != IGNORED).sum().clamp_min(1)

    def statistics(self, output: Any) -> Tensor:
        """Return each token's probabilities and then their entropy: (n, tokens, vocabulary + 1), in float32."""
        logs = (
            self._logits(output).float().log_softmax(2).clamp_min_(-80)
        )  # denormal numbers are slow
        probabilities = logs.exp()
        entropy = 0 - logs.mul_(probabilities).sum(2, keepdim=True)
        del logs
        return torch.cat([probabilities, entropy], 2)

    def condense(self, averaged: Tensor, batch: Batch) -> Tensor:
        rows = [
            self._condense_one(example, y) for example, y in zip(averaged, batch["y"], strict=True)
        ]
        return torch.cat(rows)

    def _condense_one(self, averaged: Tensor, targets: Tensor) -> Tensor:
        """From (tokens, vocabulary + 1), to (1, m)."""
        length = len(targets)
        probabilities, targets = averaged[:, :-1], targets[: len(averaged)].long()
        logs = probabilities.clamp_min(_TINY).log_()
        likeliest, predicted = logs.max(1)
        band = (likeliest[:, None] - logs).sqrt_().mul_(_BANDS_PER_ROOT)
        band = band.nan_to_num_().clamp_max_(_BANDS - 1).long()
        of_target = logs.gather(1, targets.clamp_min(0)[:, None])[:, 0]
        masses, weighted = (
            logs.new_zeros(len(logs), _BANDS).scatter_add_(1, band, values).double()
            for values in (probabilities, logs.mul_(probabilities))
        )
        singles = (targets != IGNORED, of_target, likeliest, predicted == targets, averaged[:, -1])
        levels = weighted / masses.clamp_min(_TINY**2)
        flat = torch.cat(
            [torch.stack([single.double() for single in singles], 1), masses, levels], 1
        )
        return functional.pad(flat, (0, 0, 0, length - len(flat))).view(1, -1)

    def temper(self, averaged: Tensor, temperature: float) -> Tensor:
        """Apply a temperature to each token, as `Classification` does to an example."""
        before, power = _Tokens.of(averaged), 1 / temperature
        log_masses = before.masses.log() + (power - 1) * before.levels
        log_sum = log_masses.logsumexp(2).nan_to_num(torch.nan, neginf=0)  # padding has no mass
        after = before._replace(
            of_target=power * before.of_target - log_sum,
            of_likeliest=(power * before.of_likeliest - log_sum).clamp_max(0),
            masses=(log_masses - log_sum[..., None]).exp(),
            levels=power * before.levels - log_sum[..., None],
        )
        data_share = (before.data_entropy / before.entropy).nan_to_num(1.0).clamp(0, 1)
        return after._replace(data_entropy=data_share * after.entropy).flat()

    def nll(self, averaged: Tensor, targets: Tensor) -> Tensor:
        tokens = _Tokens.of(averaged)
        return 0 - tokens.mean(tokens.of_target)

    def example_scores(self, averaged: Tensor, targets: Tensor) -> dict[str, Tensor]:
        tokens = _Tokens.of(averaged)
        bins = confidence_bins(tokens.of_likeliest.exp(), tokens.correct, tokens.scored)
        return super().example_scores(averaged, targets) | {"bins": bins}

    def metrics_from_scores(self, scores: Mapping[str, Tensor]) -> dict[str, float]:
        counts = scores["bins"][:, 0].sum(1)
        nll = (scores["nll"] * counts).sum() / counts.sum()
        accuracy, ece = accuracy_and_ece(scores["bins"])
        return {"nll": float(nll), "perplexity": float(nll.exp()), "accuracy": accuracy, "ece": ece}

    def reliability_from_scores(self, scores: Mapping[str, Tensor]) -> tuple[Tensor, Tensor]:
        return reliability_points(scores["bins"])

    def uncertainty(self, averaged: Tensor) -> tuple[Tensor, Tensor]:
        """Return the data and the model uncertainty, as means over an example's tokens, in nats."""
        tokens = _Tokens.of(averaged)
        model = (tokens.entropy - tokens.data_entropy).clamp_min(0)
        return tokens.mean(tokens.data_entropy), tokens.mean(model)

    def columns(self, averaged: Tensor, threshold: float | None) -> dict[str, Any]:
        tokens = _Tokens.of(averaged)
        return {
            "log_likelihood": (tokens.of_target * tokens.scored).sum(1).numpy(),
            "tokens": tokens.scored.sum(1).long().numpy(),
            "perplexity": (0 - tokens.mean(tokens.of_target)).exp().numpy(),
        }
