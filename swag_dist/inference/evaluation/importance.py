"""What a run learns of a table's columns: how much each matters, and how its training values are spread."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from swag_dist.core.posterior.vector import chunks
from swag_dist.core.store.predictor import ColumnsRecord
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.features import has_flat_inputs
from swag_dist.inference.ensembles.scorer import Block
from swag_dist.inference.ensembles.trees import Blend, Trees
from swag_dist.inference.evaluation.progress import default_name
from swag_dist.inference.methods.context import FitContext
from swag_dist.inference.methods.registry import shipped_method
from swag_dist.keys import derive_seed
from swag_dist.training.data.batch import Batch, batch_length, select_rows
from swag_dist.training.data.examples import effective_count
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.shards import read_shard

_MOST_ROWS, _LEAST_ROWS, _SHUFFLED_ROWS = 1000, 200, 20_000  # the last is of all columns together
_COLUMNS_AT_A_TIME, _COUNTED_SHARDS = 16, 16
_MOST_COLUMNS, _GROUPS = 128, 64


def _shuffled(
    sample: Batch, order: Tensor, columns: Sequence[list[int]], size: int
) -> Iterator[Batch]:
    """The sample once for each of these columns, with that column's values in another `order`."""
    for positions in columns:
        x = sample["x"].clone()
        x[:, positions] = sample["x"][order][:, positions]
        for span in chunks(0, len(x), size):
            yield select_rows(sample | {"x": x}, slice(*span))


def _rises(
    context: FitContext,
    sample: Batch,
    folds: Tensor | None,
    order: Tensor,
    columns: Sequence[list[int]],
) -> list[float]:
    """Return by how much the loss on the `sample` rises when each of these lists of inputs is shuffled.

    The loss is the NLL or, for a number, the CRPS. A sharp density has a vast NLL after any small move.
    """
    cases, losses, ensemble = [[], *columns], list[float](), _judged(context)
    for start, stop in chunks(0, len(cases), _COLUMNS_AT_A_TIME):
        block = Block(
            partial(_shuffled, sample, order, cases[start:stop], context.settings.batch_size),
            keep_bytes=context.scorer.memory_bytes / 4,
        )
        if folds is not None:
            block.folds = folds.repeat(stop - start)
        averaged = context.scorer.average(ensemble, [block])[0]
        for predicted in averaged.chunk(stop - start):
            scores = context.task.example_scores(predicted, sample["y"].cpu())
            losses.append(float(scores.get("crps", scores["nll"]).mean()))
    return [loss - losses[0] for loss in losses[1:]]


def _judged(context: FitContext) -> Ensemble:
    """Return what `predict` uses, with the posterior's mean in place of its draws."""
    fitted = context.fits.get(default_name(context)) or shipped_method(context).fitted(context)
    if isinstance(shipped := fitted.ensemble, Blend):
        return Blend(context.draws(0), shipped.trees, shipped.trees_weight)
    return shipped if isinstance(shipped, Trees) else context.draws(0)


def _importance(context: FitContext) -> dict[str, float]:
    """Return by how much the held-out loss rises when a column is shuffled, highest first.

    A wide table's columns are first shuffled in groups, and only those of the groups that matter most go on.
    """
    columns, split = context.task.spec.column_inputs(), context.splits.splits["validation"]
    generator = np.random.default_rng(derive_seed(context.settings.seed, "importance"))
    most = min(_MOST_ROWS, max(_LEAST_ROWS, _SHUFFLED_ROWS // len(columns)))
    chosen = torch.from_numpy(generator.permutation(split.examples) < most)
    batches = list(split.only(chosen)())
    if not has_flat_inputs(batches[0]):
        return {}
    sample = {name: torch.cat([batch[name] for batch in batches]) for name in batches[0]}
    order = torch.from_numpy(generator.permutation(batch_length(sample)))
    folds = torch.from_numpy(split.metadata["folds"])[chosen] if "folds" in split.metadata else None
    rises, names = partial(_rises, context, sample, folds, order), list(columns)
    while len(names) > _MOST_COLUMNS:
        groups = [names[start::_GROUPS] for start in range(_GROUPS)]
        by_group = rises([[i for name in group for i in columns[name]] for group in groups])
        kept = context.agree(np.argsort(by_group)[-_GROUPS // 4 :].tolist())
        names = [name for index in kept for name in groups[index]]
    found = zip(names, rises([columns[name] for name in names]), strict=True)
    return dict(sorted((item for item in found if math.isfinite(item[1])), key=lambda i: -i[1]))


def _counts(dataset: Dataset) -> tuple[dict[str, list[int]], float]:
    """And as how many independent rows they count. Rows that `select` chose don't count."""
    spec, train = dataset.spec, dataset.splits["train"]
    sizes = [record["examples"] for record in train.records]
    step = math.ceil(len(sizes) / _COUNTED_SHARDS)
    counted = np.repeat(np.arange(len(sizes)) % step == 0, sizes)
    train = train.only(counted & ~train.metadata.get("train_only", np.zeros(len(counted), bool)))
    counts = {
        histogram.name: np.zeros(len(histogram.labels), int) for histogram in spec.histograms()
    }
    for record in train.records:
        for column_counts, bins in zip(
            counts.values(), spec.bins(read_shard(train, record, spec)), strict=True
        ):
            column_counts += np.bincount(bins, minlength=len(column_counts))
    independent = train.examples if train.groups is None else effective_count(train.groups)
    return {name: bin_counts.tolist() for name, bin_counts in counts.items()}, independent


def describe_columns(context: FitContext) -> ColumnsRecord | None:
    """Measure each column's importance, and count its training values.

    It returns None unless a job has trained on a table. Call on every rank.
    """
    dataset = context.job and context.job.data.shards
    if not dataset or not context.task.spec.column_inputs():
        return None
    context.announce("weighing the columns")
    counts, independent = context.world.first(partial(_counts, dataset.raw or dataset))
    importance = _importance(context) if context.has_validation else {}
    return ColumnsRecord(counts=counts, independent=independent, importance=importance)
