"""Bayesian model averaging across the ranks.

In each round every rank takes one whole member, refreshes its BatchNorm and predicts alone. So
there is no collective inside a forward pass, and the result is the same on any number of ranks.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from swag_dist.distributed.mesh import Axis
from swag_dist.evaluation.inference import Workbench, seed_dropout
from swag_dist.keys import derive_seed
from swag_dist.models.build import dropout_layers
from swag_dist.posterior.batchnorm import batchnorm_statistics
from swag_dist.posterior.vector import chunks


@dataclass(frozen=True)
class Members:
    """The networks whose predictions are averaged."""

    model: nn.Module
    count: int
    # Puts member `indices[rank]` into the model, if there is one. Called on every rank.
    load: Callable[[range], None]
    refresh: bool = True
    dropout: bool = False


@dataclass
class Averages:
    members: int
    by_count: dict[int, dict[str, Tensor]]  # the first n members' mean statistics, for each split
    seconds: float
    batchnorm: dict[str, Tensor] = field(default_factory=dict)  # this rank's, as `member/name`

    def __getitem__(self, split: str) -> Tensor:
        return self.by_count[self.members][split]


@contextmanager
def _unfused() -> Iterator[None]:
    """torch's fused transformer layers skip their dropout."""
    before = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(before)


def average(
    bench: Workbench,
    world: Axis,
    members: Members,
    splits: Sequence[str],
    counts: Sequence[int] = (),
    progress: Callable[[int, int], None] = lambda done, total: None,
) -> Averages:
    """Average all members, and on the first split the first n for each of `counts`.

    Call on every rank.
    """
    started, model = time.perf_counter(), members.model
    result = Averages(members.count, {}, 0)
    sums: dict[str, Tensor] = {}
    for first, end in chunks(0, members.count, world.size):
        progress(first, members.count)
        members.load(range(first, end))
        index, own = first + world.rank, {}
        if index < end:
            if members.refresh:
                bench.refresh(model)
                for name, tensor in batchnorm_statistics(model).items():
                    result.batchnorm[f"{index}/{name}"] = tensor.to("cpu", copy=True)
            model.eval()
            for layer in dropout_layers(model) if members.dropout else ():
                layer.train()
            for split in splits:
                seed = derive_seed(bench.config.evaluate.seed, "member", index, split)
                seed_dropout(seed, bench.device)
                with _unfused() if members.dropout else nullcontext():
                    own[split] = bench.statistics(model, bench.batches(split))
        if first == 0:
            shapes = world.gather({split: values.shape for split, values in own.items()})[0]
            sums = {split: torch.zeros(shapes[split], dtype=torch.float64) for split in splits}
        for count in sorted(n for n in {*counts, members.count} if first < n <= end):
            result.by_count[count] = {
                split: world.sum(sums[split] + own[split] if index < count else sums[split]) / count
                for split in (splits if count == members.count else splits[:1])
            }
        for split, values in own.items():
            sums[split] += values
    progress(members.count, members.count)
    result.seconds = time.perf_counter() - started
    return result
