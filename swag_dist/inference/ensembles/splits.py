"""Scores ensembles on whole splits under a memory budget, however many examples they have.

The budget is divided like this:

    1/8   the statistics of one block, of which reducing it makes a few temporary copies
    1/4   the inputs of one block, so that they are read once and not once a member
    1/4   averages of small splits, so that methods with the same members don't repeat them
"""

import time
from collections import OrderedDict
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar, cast

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.vector import chunks
from swag_dist.inference.calibration.temperature import ValidationRows
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block, Scorer
from swag_dist.inference.ensembles.trees import Blend
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.module import Split
from swag_dist.training.tasks.base import Task
from swag_dist.user_code import wrap_user_errors

T = TypeVar("T")

_AVERAGED, _TARGETS = "whole:averaged", "whole:targets"
CURVE_COUNTS = (1, 2, 3, 5, 10, 15, 20, 30, 50, 100, 200, 500)
# A fit sees whole predictions, of at most this many numbers. It is fixed so that results don't
# depend on the budget.
SAMPLE_VALUES, _LEAST_SAMPLE = 1 << 23, 16
_SAMPLE = "sample"
_MAIN_CATEGORIES, _MOST_VALUES, _LEAST_IN_CATEGORY = 8, 30, 10


def needs_whole_predictions(task: Task) -> bool:
    """Whether the task computes metrics from all predictions at once, which must then be kept."""
    kind = type(task)
    return kind.metrics is not Task.metrics or kind.reliability is not Task.reliability


class Scores:
    """Columns of one value an example, filled block by block, and the metrics that follow."""

    def __init__(self, task: Task, examples: int, weights: NDArray[Any] | None = None) -> None:
        self.task, self.examples = task, examples
        self.weights = None if weights is None else torch.from_numpy(weights / weights.mean())
        self.columns: dict[str, Tensor] = {}
        self.finite = True  # whether every prediction was
        self._filled = 0

    def add(self, averaged: Tensor, targets: Tensor | None, **more: Tensor) -> None:
        """Reduce the next block, whose statistics are `averaged` (n, m). `more` are kept too."""
        columns = dict(more)
        if targets is not None:
            columns |= self.task.example_scores(averaged, targets)
            if needs_whole_predictions(self.task):
                columns |= {_AVERAGED: averaged, _TARGETS: targets}
        self.finite &= bool(averaged.sum().isfinite())
        for name, values in columns.items():
            if name not in self.columns:
                self.columns[name] = values.new_empty((self.examples, *values.shape[1:]))
            self.columns[name][self._filled : self._filled + len(averaged)] = values
        self._filled += len(averaged)

    @property
    def losses(self) -> Tensor:
        """Each example's NLL, times any weight: (n,)."""
        return self.columns["nll"] * (1 if self.weights is None else self.weights)

    def of_rows(self, chosen: Tensor) -> "Scores":
        """Return the scores of the examples that the mask (n,) marks."""
        weights = None if self.weights is None else self.weights[chosen].numpy()
        part = Scores(self.task, int(chosen.sum()), weights)
        part.columns = {name: values[chosen] for name, values in self.columns.items()}
        return part

    def join(self, ranks: Axis) -> None:
        """Append the ranks' scores to one another, in rank order. Call on every rank."""
        if ranks.size == 1:
            return
        parts = [part for part in ranks.all_gather_tensors(self.columns) if part]
        self.columns = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def metrics(self) -> dict[str, float]:
        if _AVERAGED in self.columns:
            return self.task.metrics(self.columns[_AVERAGED], self.columns[_TARGETS])
        weights = {} if self.weights is None else {"weight": self.weights}
        return self.task.metrics_from_scores(self.columns | weights)

    def reliability(self) -> tuple[Tensor, Tensor] | None:
        if _AVERAGED in self.columns:
            return self.task.reliability(self.columns[_AVERAGED], self.columns[_TARGETS])
        return self.task.reliability_from_scores(self.columns)


@dataclass(frozen=True)
class Averaged:
    """An ensemble's predictions for some examples."""

    statistics: Tensor  # (n, m)
    targets: Tensor  # (n, …)
    nll_by_count: dict[int, float]  # of the first so many members, for the sample only


class SplitScorer:
    """Scores ensembles on whole splits, block by block. Call every method on every rank.

    Args:
        scorer: what runs the models.
        splits: by name. The first, which is the validation set if there is one, gives the sample.
        rows: what that split's rows are used for.
        model: any model of the right form, to learn how wide the statistics are.
        memory_bytes: the budget.
    """

    def __init__(
        self,
        scorer: Scorer,
        splits: Mapping[str, Split],
        rows: ValidationRows,
        model: nn.Module,
        memory_bytes: float,
    ) -> None:
        self.scorer, self.splits, self._memory_bytes = scorer, splits, memory_bytes
        self.progress: Callable[[float], None] = lambda share_done: None
        self.seconds: dict[Ensemble, float] = {}  # spent on each ensemble so far
        self._cache: OrderedDict[tuple[object, str], Averaged] = OrderedDict()
        self._computed: dict[object, Any] = {}
        self._first = next(iter(splits))
        self.rows, fit_rows = rows, rows.fitting
        self.has_validation = "validation" in splits
        self.judged = "test" if "test" in splits else "validation"  # the split that is reported on
        with wrap_user_errors("The model"):
            self.one_example = scorer.predict(
                model.eval(), next(splits[self._first].batches(0, 1))
            ).cpu()
        width = self.one_example.shape[1]
        self._block_examples = max(1, int(memory_bytes / 8 / (8 * width)))
        sample_size = max(_LEAST_SAMPLE, SAMPLE_VALUES // width)
        self._sampled_rows: Tensor | None = None  # None if the sample is the whole split
        self.fit_rows = fit_rows  # as rows of the sample
        if splits[self._first].examples > sample_size:
            self._sampled_rows = fit_rows[:sample_size]
            self.fit_rows = torch.arange(len(self._sampled_rows))

    @cached_property
    def _sample_name(self) -> str:
        return self._first if self._sampled_rows is None else _SAMPLE

    @cached_property
    def categories(self) -> dict[str, Tensor]:
        """Which judged examples have each common value of the main categories, by `column = value`."""
        split, found = self.splits[self.judged], dict[str, list[Tensor]]()
        main = sorted(
            self.scorer.task.spec.categories(), key=lambda category: len(category.values)
        )[:_MAIN_CATEGORIES]
        for batch in split.batches(0, split.examples) if main else ():
            for column in main:
                for value, position in islice(
                    zip(column.values, column.span, strict=True), _MOST_VALUES
                ):
                    found.setdefault(f"{column.name} = {value}", []).append(
                        batch["x"][:, position].cpu() > 0
                    )
        marks = {name: torch.cat(parts) for name, parts in found.items()}
        return {name: mask for name, mask in marks.items() if mask.sum() >= _LEAST_IN_CATEGORY}

    def _note(self, name: str, note: str) -> NDArray[Any] | None:
        if name != _SAMPLE:
            return self.splits[name].metadata.get(note)
        values = self.splits[self._first].metadata.get(note)
        return None if values is None else values[self._rows().sort().values.numpy()]

    @cached_property
    def fitting_weights(self) -> Tensor | float:
        """The sample weights of the `fitting_examples`, with a mean of 1."""
        if (weights := self._note(self._sample_name, "weights")) is None:
            return 1.0
        fitting_weights = torch.from_numpy(weights)[self.fit_rows]
        return fitting_weights / fitting_weights.mean()

    def once(self, ensemble: Ensemble, name: str, what: Hashable, compute: Callable[[], T]) -> T:
        """Compute something of an ensemble's predictions for a split.

        Out of fold, the pooled and the mixed forms of a method predict alike, and so share the result.
        """
        if "folds" not in self.splits[name].metadata:
            return compute()
        if (key := (self._key(ensemble, name), what)) not in self._computed:
            self._computed[key] = compute()
        return cast(T, self._computed[key])

    def _key(self, ensemble: Ensemble, name: str) -> tuple[object, str]:
        is_crossed = "folds" in self.splits[self._first if name == _SAMPLE else name].metadata
        return (is_crossed and ensemble.alike_out_of_fold) or ensemble, name

    def _block(self, name: str, start: int, stop: int, share: float = 1.0) -> Block:
        read = (
            self._read_sample
            if name == _SAMPLE
            else partial(self.splits[name].batches, start, stop)
        )
        block = Block(read, (name, start) if start else (name,), share * self._memory_bytes / 4)
        if (folds := self._note(name, "folds")) is not None:
            block.folds = torch.from_numpy(folds[start:stop])
        return block

    @cached_property
    def _read_sample(self) -> Callable[[], Iterator[Batch]]:
        split = self.splits[self._first]
        chosen = torch.zeros(split.examples, dtype=torch.bool).index_fill_(0, self._rows(), True)
        return split.only(chosen)

    def _rows(self) -> Tensor:
        assert self._sampled_rows is not None
        return self._sampled_rows

    def _size(self, name: str) -> int:
        return len(self._rows()) if name == _SAMPLE else self.splits[name].examples

    def _timed_average(
        self,
        ensemble: Ensemble,
        blocks: Sequence[Block],
        counts: Collection[int],
        on_count: Callable[[int, Tensor], None],
    ) -> list[Tensor]:
        started = time.perf_counter()
        averages = self.scorer.average(ensemble, blocks, counts, on_count)
        self.seconds[ensemble] = self.seconds.get(ensemble, 0) + time.perf_counter() - started
        return averages

    def _fill_cache(self, ensemble: Ensemble, names: Sequence[str]) -> None:
        """Average these splits whole and together, so that each member is loaded only once."""
        if isinstance(ensemble, Blend):
            names = [name for name in names if not self._blend_cached_parts(ensemble, name)]
        if not names:
            return
        total = sum(map(self._size, names))
        blocks = [self._block(n, 0, self._size(n), self._size(n) / total) for n in names]
        curve: dict[int, float] = {}

        def note(count: int, statistics: Tensor) -> None:
            curve[count] = float(self.scorer.task.nll(statistics, blocks[0].targets).mean())

        self.scorer.progress = self.progress
        counts = {*CURVE_COUNTS, ensemble.size} if names[0] == self._sample_name else set()
        averages = self._timed_average(ensemble, blocks, counts, note)
        for name, block, statistics in zip(names, blocks, averages, strict=True):
            own_curve = curve if name == self._sample_name else {}
            self._cache[self._key(ensemble, name)] = Averaged(statistics, block.targets, own_curve)
        while len(self._cache) > len(names) and self._cached_bytes() > self._memory_bytes / 4:
            self._cache.popitem(last=False)

    def _blend_cached_parts(self, blend: Blend, name: str) -> bool:
        """Average a split from the averages of the blend's parts, and return whether those were at hand."""
        parts = blend.network, blend.trees
        network, trees = (self._cache.get(self._key(part, name)) for part in parts)
        if not network or not trees:
            return False
        statistics = network.statistics.lerp(trees.statistics, blend.trees_weight)
        self._cache[self._key(blend, name)] = Averaged(statistics, network.targets, {})
        self.seconds[blend] = sum(self.seconds.get(part, 0) for part in parts)
        return True

    def _cached_bytes(self) -> int:
        return sum(
            cached.statistics.nbytes + cached.targets.nbytes for cached in self._cache.values()
        )

    def sample(self, ensemble: Ensemble, *, final: bool = False) -> Averaged:
        """Whole predictions for the first split or, if that is large, for a seeded part of it.

        `final` says that the ensemble will be scored on all splits, so small ones are done now too.
        """
        if final:
            self.prefetch(ensemble, first=[self._sample_name])
        key = self._key(ensemble, self._sample_name)
        if key not in self._cache:
            self._fill_cache(ensemble, [self._sample_name])
        self._cache.move_to_end(key)
        return self._cache[key]

    def fitting_examples(self, ensemble: Ensemble) -> tuple[Tensor, Tensor]:
        """The averaged statistics (n, m) and the targets of the examples that may be fitted on."""
        sample = self.sample(ensemble)
        return sample.statistics[self.fit_rows], sample.targets[self.fit_rows]

    def prefetch(self, ensemble: Ensemble, first: Sequence[str] = ()) -> None:
        """Average as many whole splits as fit in one block."""
        names = [name for name in first if self._key(ensemble, name) not in self._cache]
        for name in self.splits:
            fits = sum(map(self._size, [*names, name])) <= self._block_examples
            if fits and name not in names and self._key(ensemble, name) not in self._cache:
                names.append(name)
        if names:
            self._fill_cache(ensemble, names)

    def _ranges(self, name: str) -> Iterator[tuple[int, int]]:
        examples = self.splits[name].examples
        for start, stop in chunks(0, examples, self._block_examples):
            self.scorer.progress = partial(self._report, start / examples, stop / examples)
            yield start, stop

    def _report(self, low: float, high: float, share_done: float) -> None:
        self.progress(low + share_done * (high - low))

    def blocks(self, ensemble: Ensemble, name: str) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield the rows, the averaged statistics (n, m) and the targets of each block of a split."""
        if cached := self._cache.get(self._key(ensemble, name)):
            yield slice(None), cached.statistics, cached.targets
            return
        for start, stop in self._ranges(name):
            block = self._block(name, start, stop)
            (statistics,) = self._timed_average(ensemble, [block], (), lambda *_: None)
            yield slice(start, stop), statistics, block.targets
