"""Fits a run's `unfamiliarity`, and finds the least familiar examples for the report."""

import math
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from swag_dist.core.posterior.vector import share
from swag_dist.core.store.predictor import FamiliarityRecord
from swag_dist.core.store.results import Unfamiliar
from swag_dist.core.store.tensors import write_tensors
from swag_dist.inference.calibration.unfamiliarity import (
    DISTANCES_ALONE,
    EQUAL_WEIGHTS,
    SCORES,
    Ranking,
    Reference,
    choose_weights,
    joined,
)
from swag_dist.inference.ensembles.draws import PosteriorDraws
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.features import (
    has_flat_inputs,
    input_features,
    predict_with_features,
    scores_of,
    with_width,
)
from swag_dist.inference.evaluation.examples import shown_examples
from swag_dist.inference.methods.context import FitContext
from swag_dist.training.data.batch import Batch, batch_length, select_rows
from swag_dist.training.data.folds import assign_folds
from swag_dist.training.data.module import Split
from swag_dist.training.tasks.classification import Classification, entropy
from swag_dist.training.tasks.metrics import auroc

# A larger split is read in evenly spaced spans, with so many examples in all.
MOST_TRAINING, _MOST_HELD_OUT, _SPANS, _LEAST_SPAN = 32_768, 16_384, 64, 256
_BANK_VALUES, _BANK_ROWS = 1 << 23, 16_384
_LEAST_HELD_OUT, _FOLDS, _LEAST_CLASSES, _SHOWN = 10, 5, 4, 8


@dataclass(frozen=True)
class _Examples:
    """Those of a split that the mask `chosen` marks, or all."""

    split: Split
    chosen: Tensor | None = None


@dataclass(frozen=True)
class _Part:
    """A network, the examples that make its reference, and others that neither has seen."""

    network: Ensemble
    known: _Examples
    held_out: _Examples | None


def _parts(context: FitContext) -> list[_Part]:
    """Held-out examples are scored by each. The last, which with time has seen the latest rows, is stored."""
    validation = context.splits.splits["validation"]
    if (
        context.job is None
    ):  # without training examples, each fifth of the others is held out in turn
        rows = np.arange(validation.examples, dtype=np.uint64)
        folds = torch.from_numpy(
            assign_folds(np.zeros(len(rows)), rows, _FOLDS, context.settings.seed)
        )
        return [
            _Part(
                context.draws(0),
                _Examples(validation, folds != fold),
                _Examples(validation, folds == fold),
            )
            for fold in range(_FOLDS)
        ]
    if not context.out_of_fold:
        return [
            _Part(
                context.draws(0),
                _Examples(context.job.data.ordered("train")),
                _Examples(validation),
            )
        ]
    parts, folds = [], torch.from_numpy(validation.metadata["folds"])
    for chain in range(context.posterior.chains):
        network = PosteriorDraws(context.posterior, context.recipe(0), chain)
        known = _Examples(context.job.data.of_chain(chain).ordered("train"))
        parts.append(
            _Part(network, known, _Examples(validation, folds == chain) if chain in folds else None)
        )
    return parts


class _Fitting:
    """Each rank reads its own share of the examples. Call every method on every rank."""

    def __init__(self, context: FitContext, first: Batch, width: int) -> None:
        self._context, self._world, self._width, spec = (
            context,
            context.world,
            width,
            context.task.spec,
        )
        is_frozen = spec.raw is not spec
        self._are_flat = has_flat_inputs(first)
        # A row of a table that is hard to classify is no less familiar for that.
        self.is_learned = is_frozen or not self._are_flat
        self._classes = len(spec.classes or ()) if isinstance(context.task, Classification) else 0
        # A network's own features can't unlearn a class.
        self.hides_classes = is_frozen and self._classes >= _LEAST_CLASSES

    def _batches(self, examples: _Examples, most: int) -> Iterator[tuple[Tensor, Batch]]:
        """With their rows in the split."""
        size = examples.split.examples
        count = min(_SPANS, math.ceil(size / _LEAST_SPAN))
        of_rank = range(*share(0, count, self._world.rank, self._world.size))
        spans = [share(0, size, span, count) for span in of_rank]
        if size > most:
            spans = [(start, min(stop, start + math.ceil(most / count))) for start, stop in spans]
        elif spans:  # as one, since reading each starts the loader's processes
            spans = [(spans[0][0], spans[-1][1])]
        for start, stop in spans:
            for batch in examples.split.batches(start, stop):
                rows = torch.arange(start, start := start + batch_length(batch))
                if examples.chosen is None:
                    yield rows, batch
                elif (chosen := examples.chosen[rows]).any():
                    yield rows[chosen], select_rows(batch, chosen)

    def _predicted(self, batch: Batch, *, needs_statistics: bool) -> tuple[Tensor | None, Tensor]:
        scorer = self._context.scorer
        if self._are_flat and not needs_statistics:
            return None, input_features(scorer, batch)
        statistics, features = predict_with_features(scorer, self._context.model, batch)
        return statistics, with_width(features, len(statistics), self._width)

    def reference(self, part: _Part) -> Reference:
        """It leaves the part's network in the model."""
        if self.is_learned:
            part.network.load([0] * self._world.size, self._context.scorer.refresh)

        def blocks() -> Iterator[tuple[Tensor, Tensor]]:
            yield torch.zeros(0, self._width), torch.zeros(0, dtype=torch.long)
            for rows, batch in self._batches(part.known, MOST_TRAINING):
                labels = batch["y"].cpu() if self._classes else torch.zeros_like(rows)
                yield self._predicted(batch, needs_statistics=False)[1], labels

        kept = min(_BANK_ROWS, _BANK_VALUES // self._width)
        stride = math.ceil(min(MOST_TRAINING, part.known.split.examples) / kept)
        return Reference.fit(
            blocks(), self._classes or 1, stride, self._world, is_learned=self.is_learned
        )

    def scores(
        self, reference: Reference, examples: _Examples, *, hiding: bool = False
    ) -> tuple[Tensor, Tensor]:
        """The rows (n,), and their scores (n, 1, 3).

        With `hiding` they are (n, 3, 3): also without another class, and without their own.
        """
        found = [
            (
                torch.zeros(0, dtype=torch.long),
                torch.zeros(0, 3 if hiding else 1, 3, dtype=torch.float64),
            )
        ]
        for rows, batch in self._batches(examples, _MOST_HELD_OUT):
            statistics, features = self._predicted(batch, needs_statistics=self.is_learned)
            scores = [scores_of(self._context.scorer, reference, features, statistics)]
            if hiding and statistics is not None:
                targets = batch["y"].cpu()
                for hidden in ((targets + 1 + rows % (self._classes - 1)) % self._classes, targets):
                    others = statistics[:, :-1].clamp_min(1e-300).scatter(1, hidden[:, None], 0)
                    uncertainty = entropy(others / others.sum(1, keepdim=True))[:, None]
                    scores.append(
                        torch.cat([reference.distances(features, hidden), uncertainty], 1)
                    )
            found.append((rows, torch.stack(scores, 1)))
        rows, all_scores = (
            joined(torch.cat(parts), self._world) for parts in zip(*found, strict=True)
        )
        return rows, all_scores


def fit_familiarity(context: FitContext) -> tuple[FamiliarityRecord | None, Unfamiliar | None]:
    """Fit `unfamiliarity`, and return what `predict` needs of it and what the results say. Call on every rank."""
    level, splits, world = context.settings.familiar_level, context.splits, context.world
    is_possible = context.has_validation and not (
        context.task.wide_bytes or context.posterior.sharded
    )
    if level is None or not is_possible or splits.splits["validation"].examples < _LEAST_HELD_OUT:
        return None, None
    context.announce("learning what is familiar")
    first = next(splits.splits["validation"].batches(0, 2))
    if (features := predict_with_features(context.scorer, context.model.eval(), first)[1]) is None:
        return None, None
    fitting, found = _Fitting(context, first, features.shape[1]), []
    for part in _parts(context):
        reference = fitting.reference(part)
        if part.held_out:
            found.append(fitting.scores(reference, part.held_out, hiding=fitting.hides_classes))
    rows, scores = map(torch.cat, zip(*found, strict=True))
    held_out = judged = scores[:, 0]
    weights: Sequence[float] = EQUAL_WEIGHTS if fitting.is_learned else DISTANCES_ALONE
    if fitting.hides_classes:
        weights = choose_weights(scores[:, 1], scores[:, 2])
    ranking, outside = Ranking(held_out, weights := context.agree(weights)), None
    if splits.judged == "test":
        rows, scores = fitting.scores(reference, _Examples(splits.splits["test"]))
        judged = scores[:, 0]
    if "ood" in splits.splits:
        outside = fitting.scores(reference, _Examples(splits.splits["ood"]))[1][:, 0]

    tensors, path = (
        asdict(reference) | {"held_out": held_out},
        f"familiar-{uuid.uuid4().hex[:12]}.arrow",
    )
    record = FamiliarityRecord(
        level=level,
        weights=list(weights),
        file=world.first(lambda: write_tensors(context.run.pending.predictor, path, tensors)),
        network=context.store(part.network) if fitting.is_learned else None,
    )
    shares = ranking.unfamiliarity(judged)
    least = ranking.combined(judged).argsort(descending=True, stable=True)[:_SHOWN]
    shown = shown_examples(context, rows[least].tolist())
    return record, Unfamiliar(
        share=float((shares > level).double().mean()),
        weights=dict(zip(SCORES, weights, strict=True)),
        examples=[
            example | {"unfamiliarity": value}
            for example, value in zip(shown, shares[least].tolist(), strict=True)
        ],
        ood=None if outside is None else _separation(ranking, judged, outside, level),
    )


def _separation(
    ranking: Ranking, inside: Tensor, outside: Tensor, level: float
) -> dict[str, float]:
    shares = [ranking.unfamiliarity(scores).numpy() for scores in (inside, outside)]
    alone = {
        f"auroc_{name}": auroc(inside[:, i].numpy(), outside[:, i].numpy())
        for i, name in enumerate(SCORES)
    }
    return {"share": float((shares[1] > level).mean()), "auroc": auroc(*shares)} | alone
