"""The training loss along the posterior's principal directions (section 4 of the paper)."""

from typing import Any

import torch
from torch import Tensor

from swag_dist.evaluation.methods import Evaluator
from swag_dist.posterior.summary import Summary
from swag_dist.posterior.vector import chunks

STEPS = [step / 2 for step in range(-12, 13)]  # in standard deviations
_CHUNK = 1 << 15


def loss_along_directions(evaluator: Evaluator, directions: int) -> list[dict[str, Any]]:
    """The directions are the leading eigenvectors of L Lᵀ. Call on every rank.

    A standard deviation is that of the whole posterior, at `evaluate.scale`, along the direction.
    The loss is the NLL of the training examples that refresh BatchNorm.
    """
    bench, world, posterior = evaluator.bench, evaluator.world, evaluator.posterior
    gaussian, (first, end) = posterior.gaussian(evaluator.settings.rank), posterior.span
    summary = Summary.zero(gaussian.columns, gaussian.device)
    for start, stop in chunks(first, end, _CHUNK):
        summary.add(gaussian, gaussian.block(start, stop))
    values, vectors = torch.linalg.eigh(world.sum(summary.gram))
    targets = torch.cat([batch["y"] for batch in bench.subset]).cpu()

    def walk(value: float, vector: Tensor) -> dict[str, Any]:
        mean, unit = torch.empty(2, end - first, dtype=gaussian.dtype)
        diagonal = torch.zeros((), dtype=torch.float64)
        for start, stop in chunks(first, end, _CHUNK):
            block, here = gaussian.block(start, stop), slice(start - first, stop - first)
            mean[here], unit[here] = block.mean, vector @ gaussian.factor(block) / value**0.5
            diagonal += (block.variance * unit[here].square()).sum()
        sigma = (evaluator.settings.scale * (value + float(world.sum(diagonal)))) ** 0.5

        def fill(indices: range, rows: Tensor) -> None:
            for index, row in zip(indices, rows, strict=True):
                row.copy_(mean + STEPS[index] * sigma * unit)

        members, losses = posterior.members(len(STEPS), fill), torch.zeros(len(STEPS))
        for low, high in chunks(0, len(STEPS), world.size):
            evaluator.progress("geometry", low, len(STEPS))
            members.load(range(low, high))
            if low + world.rank < high:
                bench.refresh(members.model)
                statistics = bench.statistics(members.model.eval(), bench.subset)
                losses[low + world.rank] = bench.task.nll(statistics, targets).mean()
        return {"sigma": sigma, "steps": STEPS, "loss": world.sum(losses).tolist()}

    leading = [i for i in reversed(range(len(values))) if values[i] > 1e-12 * values[-1]]
    return [walk(float(values[i]), vectors[:, i]) for i in leading[:directions]]
