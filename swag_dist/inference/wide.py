"""Averages predictions that are too wide to keep, such as a distribution for every token.

A block is worked through in stretches. For each, every member is loaded in turn and added to one sum,
which the task then condenses to a few numbers a token. So the memory is that of one stretch, however
many tokens and members there are. Under FSDP2 a rank sums only its own rows.
"""

from collections.abc import Collection, Iterable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from swag_dist.data.batch import Batch, batch_length
from swag_dist.inference.ensemble import Ensemble
from swag_dist.posterior.vector import chunks
from swag_dist.user_code import wrap_user_errors

if TYPE_CHECKING:
    from swag_dist.inference.scorer import Block, Scorer


def _stretches(batches: Iterable[Batch], examples: float) -> Iterator[list[Batch]]:
    stretch: list[Batch] = []
    for batch in batches:
        if stretch and sum(map(batch_length, [*stretch, batch])) > examples:
            yield stretch
            stretch = []
        stretch.append(batch)
    yield stretch


def average_wide(
    scorer: "Scorer", ensemble: Ensemble, block: "Block", counts: Collection[int]
) -> dict[int, Tensor]:
    """The condensed average (n, m) of all members, and of the first so many, by their number.

    Of `counts`, only those are given at which a round of the ranks ends. Call on every rank.
    """
    model, world, task = ensemble.model, ensemble.world, scorer.task
    shards, is_loaded = scorer.shards_of(model), False
    condensed: dict[int, list[Tensor]] = {}

    def add_member(members: range, batches: list[Batch], sums: list[Tensor]) -> list[list[int]]:
        if not (is_loaded and ensemble.size <= world.size):
            ensemble.load(members, scorer.refresh)
        if (member := ensemble.own_member(members)) is not None:
            with wrap_user_errors("The model"), ensemble.predicting(member, block.key):
                for index, batch in enumerate(batches):
                    if index == len(sums):
                        sums.append(scorer.statistics(model, batch))
                    else:
                        sums[index] += scorer.statistics(model, batch)
        return [list(own.shape) for own in sums]

    examples = shards.size * scorer.memory_bytes / 2 / task.wide_bytes
    stretches = list(_stretches(scorer.small_batches(model, block), examples))
    for done, stretch in enumerate(stretches):
        batches, sums = [scorer.own_rows(model, batch) for batch in stretch], list[Tensor]()
        for first, end in chunks(0, ensemble.size, world.size):
            scorer.progress((done + first / ensemble.size) / len(stretches))
            shapes = world.each(partial(add_member, range(first, end), batches, sums))[0]
            is_loaded, device = True, next(model.parameters()).device
            sums = sums or [torch.zeros(shape, device=device) for shape in shapes]
            if end in counts or end == ensemble.size:
                for batch, own, total in zip(stretch, batches, sums, strict=True):
                    rows = task.condense(world.sum(total).div_(end), own)
                    condensed.setdefault(end, []).append(scorer.all_rows(model, rows, batch).cpu())
    return {count: torch.cat(parts) for count, parts in condensed.items()}
