"""The training loss along the posterior's principal directions (section 4 of the paper)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from swag_dist.core.posterior.vector import chunks
from swag_dist.inference.ensembles.draws import PosteriorEnsemble, ShardedPosterior
from swag_dist.inference.methods.context import FitContext

STEPS = [step / 2 for step in range(-12, 13)]  # in standard deviations


class _Line(PosteriorEnsemble):
    """The networks at `STEPS` along a direction. `mean` and `unit` are this rank's part of it."""

    def __init__(self, posterior: ShardedPosterior, mean: Tensor, unit: Tensor, sigma: float):
        super().__init__(posterior, len(STEPS))
        self._mean, self._unit, self.sigma = mean, unit, sigma

    def fill(self, members: Sequence[int], parts: Tensor) -> None:
        for member, part in zip(members, parts, strict=True):
            part.copy_(self._mean + STEPS[member] * self.sigma * self._unit)


def loss_along_directions(context: FitContext, directions: int) -> list[dict[str, Any]]:
    """Measure the training loss along the leading eigenvectors of L Lᵀ. Call on every rank.

    A standard deviation is that of the whole posterior, at `evaluate.scale`, along the direction.
    The loss is the NLL of the training examples that refresh BatchNorm.
    """
    posterior = context.posterior
    gaussian, ownership = posterior.gaussian(context.settings.rank), posterior.ownership
    values, vectors = torch.linalg.eigh(posterior.summary(gaussian).gram)

    def line_along(value: float, vector: Tensor) -> _Line:
        mean, unit = torch.empty(2, ownership.length, dtype=gaussian.dtype)
        diagonal, done = torch.zeros((), dtype=torch.float64), 0
        for start, stop in posterior.spans:
            block, here = gaussian.block(start, stop), slice(done, done := done + stop - start)
            mean[here], unit[here] = block.mean, vector @ gaussian.factor(block) / value**0.5
            diagonal += (block.variance * unit[here].square()).sum()
        sigma = (context.settings.scale * (value + float(posterior.owners.sum(diagonal)))) ** 0.5
        return _Line(posterior, mean, unit, sigma)

    leading = [i for i in reversed(range(len(values))) if values[i] > 1e-12 * values[-1]]
    lines = (line_along(float(values[i]), vectors[:, i]) for i in leading[:directions])
    return [{"sigma": line.sigma, "steps": STEPS, "loss": _losses(context, line)} for line in lines]


def _losses(context: FitContext, line: _Line) -> list[float]:
    losses, scorer, job = torch.zeros(line.size), context.scorer, context.job
    assert job is not None
    for first, end in chunks(0, line.size, line.world.size):
        context.reporter.progress("geometry", first, line.size)
        line.load(range(first, end), scorer.refresh)
        if (member := line.local_member(range(first, end))) is not None:
            per_batch = [
                context.task.nll(scorer.predict(line.model, batch).cpu(), batch["y"].cpu())
                for batch in scorer.small_batches(line.model, job.data.batchnorm_batches)
            ]
            losses[member] = torch.cat(per_batch).mean()
    return line.world.sum(losses).tolist()
