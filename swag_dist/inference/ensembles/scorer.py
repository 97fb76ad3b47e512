"""`Scorer`: averages an ensemble's predictions over a block of examples.

Evaluation, sweeps, `predict` and the served model all predict through it. The result is the same on
any number of ranks, up to rounding.
"""

from abc import abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from functools import cache, partial
from typing import ClassVar

import torch
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.vector import chunks, share
from swag_dist.inference.ensembles.ensemble import Ensemble, Refresh
from swag_dist.training.data.batch import (
    Batch,
    Collated,
    batch_bytes,
    batch_length,
    chosen_rows,
    copy_batch,
    joined_rows,
    select_rows,
)
from swag_dist.training.tasks.base import Task
from swag_dist.user_code import wrap_user_errors

_SMALLER_BATCHES = "Lower evaluate.batch_size."


class Block:
    """Some examples that every member passes over.

    They are read once and kept if they fit in `keep_bytes`, and else read again for each member.
    `key` names the block, for ensembles that seed their randomness by it.
    """

    def __init__(
        self,
        read: Callable[[], Iterable[Batch]],
        key: tuple[str | int, ...] = (),
        keep_bytes: float = float("inf"),
    ) -> None:
        self._read, self.key, self._keep_bytes = read, key, keep_bytes
        self.folds: Tensor | None = None  # (n,): if each example is for one chain alone to predict
        self.urgent: Tensor | None = None  # (n,): those that a cascade must give all its draws
        self._kept: list[Batch] | None = None
        self._targets: list[Tensor] | None = None

    def __iter__(self) -> Iterator[Batch]:
        if self._kept is not None:
            yield from self._kept
            return
        kept: list[Batch] = []
        targets, size = [], 0
        for batch in self._read():
            size += batch_bytes(batch)
            kept = [*kept, batch] if size <= self._keep_bytes else []
            if "y" in batch:
                targets.append(batch["y"].clone())
            yield batch
        self._kept, self._targets = kept or None, targets

    def only(self, chosen: Tensor) -> "Block":
        """The examples that the mask `chosen` (n,) marks."""
        return Block(lambda: chosen_rows(self, chosen), self.key, self._keep_bytes)

    @property
    def targets(self) -> Tensor:
        """The block's targets (n, …), on the CPU."""
        if self._targets is None:
            return joined_rows([batch["y"] for batch in self]).cpu()
        return joined_rows(self._targets).cpu()


class SelfAveraging(Ensemble):
    """An ensemble with a way of its own to average, instead of loading its members in turn."""

    @abstractmethod
    def average(self, scorer: "Scorer", block: Block) -> Tensor:
        """The block's statistics: (n, m), float64 on the CPU. Call on every rank."""

    def write_weights(self, members: Sequence[int]) -> None:
        raise TypeError(f"The members of a {type(self).__name__} can't be loaded one by one.")


class Scorer:
    """Runs a task's models. `refresh` gives BatchNorm statistics to members that have none yet.

    The ranks of a sharded model must all be given the same examples, of which each computes some.
    `memory_bytes` bounds the predictions of a task with `wide_bytes`.
    """

    passes: ClassVar[int] = 0  # of all scorers in this process, which shows that it hasn't stalled

    def __init__(
        self, task: Task, refresh: Refresh | None = None, memory_bytes: float = 512 * 2**20
    ) -> None:
        self.task, self.refresh, self.memory_bytes = task, refresh, memory_bytes
        self.shards_of: Callable[[nn.Module], Axis] = cache(Axis.sharing)
        self.progress: Callable[[float], None] = lambda share_done: None
        self._changes_inputs: dict[nn.Module, bool] = {}  # learned from each model's first batch

    @torch.no_grad()
    def statistics(self, model: nn.Module, batch: Batch) -> Tensor:
        """One forward pass on this rank: (n, m) on the model's device, in float64 unless wide."""
        inputs, Scorer.passes = batch, Scorer.passes + 1
        torch.clear_autocast_cache()  # a caller's autocast would keep the last member's weights
        if self._changes_inputs.get(model, True):  # the next member needs them as they are
            inputs = copy_batch(batch)
        statistics = self.task.statistics(self.task.forward(model, inputs))
        if model not in self._changes_inputs and not isinstance(batch, Collated):
            self._changes_inputs[model] = inputs.keys() != batch.keys() or any(
                inputs[name]._version or not torch.equal(inputs[name], batch[name])
                for name in batch
            )
        return statistics if self.task.wide_bytes else statistics.double()

    def predict(self, model: nn.Module, batch: Batch) -> Tensor:
        """One model's prediction for a batch, as an ensemble of it alone would give: (n, m)."""
        local_batch = self.local_rows_of(model, batch)
        return self.all_rows(
            model, self.task.condense(self.statistics(model, local_batch), local_batch), batch
        )

    def local_rows_of(self, model: nn.Module, batch: Batch) -> Batch:
        """Return this shard's rows of a batch. A rank with none takes one anyway, as each forward pass is a
        collective.
        """
        if (shards := self.shards_of(model)).size == 1:
            return batch
        start, stop = share(0, batch_length(batch), shards.rank, shards.size)
        return select_rows(batch, slice(start, max(stop, start + 1)))

    def all_rows(self, model: nn.Module, local_outputs: Tensor, batch: Batch) -> Tensor:
        """Join what the shards made of their `local_rows_of`."""
        if (shards := self.shards_of(model)).size == 1:
            return local_outputs
        spans = [share(0, batch_length(batch), rank, shards.size) for rank in range(shards.size)]
        counts = [stop - start for start, stop in spans]
        return shards.concatenate(local_outputs[: counts[shards.rank]], counts)

    def small_batches(self, model: nn.Module, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Cut batches so that the few copies that a pass makes of a wide prediction fit the memory."""
        if not self.task.wide_bytes:
            yield from batches
            return
        size = (
            max(1, int(self.memory_bytes / 8 / self.task.wide_bytes)) * self.shards_of(model).size
        )
        for batch in batches:
            for start, stop in chunks(0, batch_length(batch), size):
                yield select_rows(batch, slice(start, stop))

    def average(
        self,
        ensemble: Ensemble,
        blocks: Sequence[Block],
        counts: Collection[int] = (),
        on_count: Callable[[int, Tensor], None] = lambda count, averaged: None,
    ) -> list[Tensor]:
        """Return each block's statistics, averaged over the members: (n, m), float64 on the CPU.

        For each of `counts`, `on_count` gets the first block's average over that many members.
        Call on every rank. An error on one rank is raised on all.
        """
        if any(block.folds is not None for block in blocks):
            others = [block for block in blocks if block.folds is None]
            plain = iter(self.average(ensemble, others) if others else ())
            return [
                next(plain) if block.folds is None else self._out_of_fold(ensemble, block)
                for block in blocks
            ]
        if isinstance(ensemble, SelfAveraging):
            return [ensemble.average(self, block) for block in blocks]
        if self.task.wide_bytes:
            wide = [
                average_wide(self, ensemble, b, counts if b is blocks[0] else ()) for b in blocks
            ]
            for count in sorted(wide[0].keys() & set(counts)):
                on_count(count, wide[0][count])
            return [sums[ensemble.size] for sums in wide]
        world = ensemble.world
        sums: list[Tensor] = []  # over this rank's members
        for first, end in chunks(0, ensemble.size, world.size):
            self.progress(first / ensemble.size)
            members = range(first, end)
            due = sorted(count for count in counts if first < count <= end)
            earlier = sums[0].clone() if sums and due and due[0] < end else None
            shapes = world.each(partial(self._add_member, ensemble, members, blocks, sums))[0]
            if not sums:  # there are more ranks than members
                device = next(ensemble.model.parameters()).device  # which decides the backend
                sums = [torch.zeros(shape, dtype=torch.float64, device=device) for shape in shapes]
            for count in due:
                local_sum = sums[0]
                if count <= first + world.rank < end:  # this rank's newest member doesn't count
                    local_sum = torch.zeros_like(local_sum) if earlier is None else earlier
                on_count(count, world.sum_to_host(local_sum).div_(count))
        return [world.sum_to_host(batch_sum).div_(ensemble.size) for batch_sum in sums]

    def _out_of_fold(self, ensemble: Ensemble, block: Block) -> Tensor:
        assert block.folds is not None
        parts = [
            self.average(ensemble.of_fold(fold), [block.only(block.folds == fold)])[0]
            for fold in sorted(set(block.folds.tolist()))
        ]
        return joined_rows(parts)[block.folds.argsort(stable=True).argsort()]

    def _add_member(
        self, ensemble: Ensemble, members: range, blocks: Sequence[Block], sums: list[Tensor]
    ) -> list[Sequence[int]]:
        """Add this rank's member of the round to `sums`, and return their shapes."""
        ensemble.load(members, self.refresh)
        member = ensemble.local_member(members)
        if member is None:
            return []
        for index, block in enumerate(blocks):
            with (
                wrap_user_errors("The model", _SMALLER_BATCHES),
                ensemble.predicting(member, block.key),
            ):
                parts = (self.predict(ensemble.model, batch) for batch in block)
                if index == len(sums):
                    sums.append(torch.cat(list(parts)))
                    continue
                start = 0
                for part in parts:
                    sums[index][start : start + len(part)] += part
                    start += len(part)
        return [batch_sums.shape for batch_sums in sums]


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
        if (member := ensemble.local_member(members)) is not None:
            with (
                wrap_user_errors("The model", _SMALLER_BATCHES),
                ensemble.predicting(member, block.key),
            ):
                for index, batch in enumerate(batches):
                    if index == len(sums):
                        sums.append(scorer.statistics(model, batch))
                    else:
                        sums[index] += scorer.statistics(model, batch)
        return [list(local_sum.shape) for local_sum in sums]

    examples = shards.size * scorer.memory_bytes / 2 / task.wide_bytes
    stretches = list(_stretches(scorer.small_batches(model, block), examples))
    for done, stretch in enumerate(stretches):
        batches, sums = [scorer.local_rows_of(model, batch) for batch in stretch], list[Tensor]()
        for first, end in chunks(0, ensemble.size, world.size):
            scorer.progress((done + first / ensemble.size) / len(stretches))
            shapes = world.each(partial(add_member, range(first, end), batches, sums))[0]
            is_loaded, device = True, next(model.parameters()).device
            sums = sums or [torch.zeros(shape, device=device) for shape in shapes]
            if end in counts or end == ensemble.size:
                for batch, batch_sums, total in zip(stretch, batches, sums, strict=True):
                    rows = task.condense(world.sum(total).div_(end), batch_sums)
                    condensed.setdefault(end, []).append(scorer.all_rows(model, rows, batch).cpu())
    return {count: joined_rows(parts) for count, parts in condensed.items()}
