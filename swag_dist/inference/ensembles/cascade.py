"""A cascade spends draws only on the examples that it is unsure of.

Every example gets the mean. Those whose total uncertainty is above a threshold also get a few draws,
and those on which these members disagree get the rest. The thresholds are fixed, so an example's
answer doesn't depend on the others in its batch. Each stage has its own temperature, because one
network is more overconfident than an average of many.
"""

import math
from collections import Counter
from collections.abc import Sequence
from itertools import pairwise

import torch
from torch import Tensor

from swag_dist.core.store.predictor import StageRecord
from swag_dist.inference.calibration.temperature import fit_temperature
from swag_dist.inference.ensembles.ensemble import Ensemble, SomeMembers
from swag_dist.inference.ensembles.scorer import Block, Scorer, SelfAveraging
from swag_dist.training.tasks.base import Task

# The shares of the examples that may get any draws. Validation data chooses among them.
_SHARES = (0.25, 0.4, 0.6, 1.0)
_STANDARD_ERRORS = 2.0  # by which the fitted cost stays under the budget


def stage_draws(max_passes: float, draws: int) -> list[int]:
    """How many draws an example has had after each stage. The second has a few over the budget."""
    return sorted({0, min(draws, math.ceil(4 / 3 * (max_passes - 1))), draws})


def stage_members(mean: Ensemble, draws: Ensemble, counts: Sequence[int]) -> list[Ensemble]:
    """The members that each stage adds."""
    return [mean, *(SomeMembers(draws, range(*span)) for span in pairwise(counts))]


def _urgency(task: Task, averaged: Tensor, stage: int) -> Tensor:
    """How much each example needs further draws: (n,)."""
    uncertainty = task.uncertainty(averaged)
    assert uncertainty is not None
    data, model = uncertainty
    return model if stage else data + model


def _joined(so_far: Tensor, members: int, added: Tensor, added_members: int) -> Tensor:
    return (so_far * members + added * added_members) / (members + added_members)


class Cascade(SelfAveraging):
    """The mean and the draws, in stages. `members` may be replaced by faster equals."""

    def __init__(self, mean: Ensemble, draws: Ensemble, stages: Sequence[StageRecord]) -> None:
        super().__init__(mean.model, 1 + stages[-1].draws, mean.world)
        self.mean, self.draws, self.stages, self.chains = mean, draws, stages, draws.chains
        self.members: Sequence[Ensemble] = stage_members(mean, draws, [s.draws for s in stages])
        self._passes, self._examples = Counter[object](), Counter[object]()

    def passes_on(self, split: str) -> float:
        return self._passes[split] / self._examples[split]

    def of_fold(self, fold: int) -> Ensemble:
        cascade = Cascade(self.mean.of_fold(fold), self.draws.of_fold(fold), self.stages)
        cascade._passes, cascade._examples = self._passes, self._examples
        return cascade

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        task, split = scorer.task, block.key[0] if block.key else None
        (averaged,) = scorer.average(self.members[0], [block])
        answers, active = torch.empty_like(averaged), torch.ones(len(averaged), dtype=torch.bool)
        self._examples[split] += len(averaged)
        for index, stage in enumerate(self.stages):
            if index:
                members = self.members[index]
                (added,) = scorer.average(members, [block.only(active)])
                averaged = _joined(averaged, 1 + stage.draws - members.size, added, members.size)
            self._passes[split] += len(averaged) * self.members[index].size
            answers[active] = task.temper(averaged, stage.temperature)
            if stage.threshold is None:
                break
            goes_on = _urgency(task, averaged, index) > stage.threshold
            if block.urgent is not None:
                goes_on |= block.urgent[active]
            for ranks in (self.world, scorer.shards_of(self.model)):
                ranks.broadcast(goes_on, 0)  # machines round differently, and must choose alike
            if not goes_on.any():
                break
            averaged, active = averaged[goes_on], active.masked_scatter(active, goes_on)
        return answers


def fit_stages(
    task: Task, added: Sequence[Tensor], counts: Sequence[int], targets: Tensor, max_passes: float
) -> list[StageRecord]:
    """Choose the thresholds and temperatures with the lowest NLL within the budget.

    `added[k]` (n, m) is the average of the members that stage k adds, and `counts[k]` the draws
    that an example has had after it.
    """
    averages = [added[0]]
    for (before, after), sums in zip(pairwise(counts), added[1:], strict=True):
        averages.append(_joined(averages[-1], 1 + before, sums, after - before))
    plans = {_within_budget(share, counts, len(targets), max_passes) for share in _SHARES}
    fits = [_fit_plan(task, averages, counts, targets, plan) for plan in sorted(plans)]
    return min(fits, key=lambda fit: fit[0])[1]


def _within_budget(
    share: float, counts: Sequence[int], examples: int, max_passes: float
) -> tuple[int, ...]:
    """How many examples reach each stage: up to `share` the second, and the later all that fit."""

    def fits(reaching: Sequence[int]) -> bool:
        shares = [reached / examples for reached in reaching]
        pairs = list(zip(shares[1:], pairwise(counts), strict=False))
        mean = sum(share * (after - before) for share, (before, after) in pairs)
        square = sum(share * (after**2 - before**2) for share, (before, after) in pairs)
        standard_error = math.sqrt(max(0, square - mean**2) / examples)
        return 1 + mean + _STANDARD_ERRORS * standard_error <= max_passes

    reaching = [examples]
    for stage in range(1, len(counts)):
        is_last = stage == len(counts) - 1
        most = reaching[-1] if is_last else int(share * examples)
        reaching.append(next((n for n in range(most, 0, -1) if fits([*reaching, n])), 0))
    return tuple(reaching)


def _fit_plan(
    task: Task,
    averages: Sequence[Tensor],
    counts: Sequence[int],
    targets: Tensor,
    reaching: Sequence[int],
) -> tuple[float, list[StageRecord]]:
    """Return the objective of calibration, and the stages."""
    rows, objective, stages = torch.arange(len(targets)), 0.0, []
    for index, (averaged, going_on) in enumerate(zip(averages, [*reaching[1:], 0], strict=True)):
        urgency, threshold = _urgency(task, averaged[rows], index), None
        goes_on = torch.zeros(len(rows), dtype=torch.bool)
        if going_on:
            everyone = going_on >= len(rows)  # and no uncertainty is below 0
            threshold = -1.0 if everyone else float(urgency.sort(descending=True).values[going_on])
            goes_on = urgency > threshold
        staying, temperature = rows[~goes_on], 1.0
        if len(staying):
            fit = fit_temperature(task, averaged[staying], targets[staying])
            objective, temperature = objective + fit.objective, fit.temperature
        rows = rows[goes_on]
        threshold = threshold if len(rows) else None
        stages.append(
            StageRecord(draws=counts[index], threshold=threshold, temperature=temperature)
        )
        if threshold is None:
            break
    return objective, stages
