"""`Predictor`: a stored run's calibrated predictions."""

import math
import os
import threading
import warnings
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis, Mesh
from swag_dist.core.posterior.vector import chunks
from swag_dist.core.store.tensors import read_tensors
from swag_dist.errors import UsageError
from swag_dist.inference.calibration.conformal import output_columns
from swag_dist.inference.calibration.review import ReviewRule, review_rule
from swag_dist.inference.calibration.temperature import Temperature
from swag_dist.inference.ensembles.cascade import Cascade
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.scorer import Block, Scorer
from swag_dist.inference.ensembles.stacked import NotKeptError, keep_members
from swag_dist.inference.ensembles.trees import Blend, Trees
from swag_dist.inference.prediction.familiarity import Familiarity
from swag_dist.inference.prediction.stored_model import StoredModel
from swag_dist.training.config.machine import memory_bytes
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.examples import COPIED, CUT, NEW, Examples, count, rebatch, select
from swag_dist.training.data.inputs import (
    read_inputs,
    refuse_non_finite_predictions,
    refuse_overflowing_inputs,
)
from swag_dist.training.data.options import InputOptions

TEXTS_CUT = "{:,} of the texts are longer than the model takes. Only their start was read."
_BLOCK_BYTES, _BLOCK_EXAMPLES = 128 << 20, 8192
_OUTPUT_COPIES = 4  # of a block's predictions, while they are tempered and made into columns
_RULES_KEPT, _KEPT_OF_A_TOKEN = 64, 140


def memory_of(device: str | torch.device) -> int:
    """Return a device's memory, in bytes."""
    if torch.device(device).type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return memory_bytes()


def default_memory_mb(device: str | torch.device) -> float:
    """A quarter of the device's memory."""
    return memory_of(device) / 4 / 2**20


def _frame(columns: Examples) -> pd.DataFrame:
    """A column of arrays, such as masks, gets one in each cell."""
    cells = {
        name: list(values) if np.ndim(values) > 1 else values for name, values in columns.items()
    }
    return pd.DataFrame(cells, copy=False)


class Predictor:
    """Predicts with a stored run.

    It averages the same draws, with the same BatchNorm statistics, as the run's evaluation did.

    Args:
        run: a run's folder or URI, or that of one of its later evaluations. From MLflow it is
            `models:/NAME@alias`, `models:/NAME/3` or `runs:/ID`.
        method: `swag`, `swa`, `swag_cascade` and so on; by default the one that the run chose, which is
            the calibrated SWAG or, for a table, usually its `blend` with trees.
        trust_code: allow a model or task that isn't built in, whose code then runs.
        device: where to compute.
        memory_mb: how much of the device's memory may hold the draws; by default a quarter. If
            they need more, it warns, and makes them again for each block of examples.
        model: for a folder that `calibrate` wrote, the network, or `module:function` that builds it. It
            is copied, and its weights don't matter. Inputs then go to it as they are given.
        quantiles: for regression, levels such as 0.1, each of which adds a column `quantile_0.1`.
    """

    def __init__(
        self,
        run: str | os.PathLike[str],
        *,
        method: str | None = None,
        trust_code: bool = False,
        device: str | torch.device = "cpu",
        memory_mb: float | None = None,
        model: nn.Module | str | None = None,
        quantiles: Sequence[float] = (),
    ) -> None:
        if memory_mb is not None and not memory_mb >= 0:
            raise UsageError(f"The memory for the draws can't be {memory_mb} MB.")
        for level in (level for level in quantiles if not 0 < level < 1):
            raise UsageError(f"A quantile lies between 0 and 1, such as 0.9, and can't be {level}.")
        self._quantiles = list(map(float, quantiles))
        self.stored = opened = StoredModel(
            run, trust_code=trust_code, device=device, ranks=self._ranks(), model=model
        )
        self.method: str = method or opened.record.default
        self._record, self._conformal = opened.method(self.method), opened.conformal(self.method)
        self.spec = spec = opened.spec.for_method(self._record)
        self._task = opened.task_of(self.method)
        outcomes = self._record.outcomes  # read now, as a later evaluation may replace the file
        self._outcomes = outcomes and {
            name: values.clone() for name, values in read_tensors(opened.files, outcomes).items()
        }
        self.columns: list[str] = [name for name, _ in self._record.outputs]  # of every prediction
        self.columns += ["unfamiliarity", "unfamiliar"] if opened.record.familiarity else []
        self._names_columns = bool(opened.record.familiarity and spec.column_inputs())
        self.columns += ["unfamiliar_column"] if self._names_columns else []
        self.caveats: list[str] = list(self._record.caveats)
        self._scorer, self._limits = Scorer(opened.task), spec.limits()
        outputs = len(spec.grid.edges) if spec.grid else opened.task.outputs
        if opened.task.wide_bytes:
            outputs = _KEPT_OF_A_TOKEN
        input_values = max(spec.example_bytes, math.prod(spec.input_shape))
        example_bytes = 4 * input_values + 8 * _OUTPUT_COPIES * outputs * spec.places
        self._block_examples = max(1, min(_BLOCK_EXAMPLES, _BLOCK_BYTES // example_bytes))
        self._familiarity: Familiarity | None = None
        self._rules: dict[float, ReviewRule] = {}
        self._lock = threading.Lock()  # all members go through the one model
        budget = default_memory_mb(device) if memory_mb is None else memory_mb
        self._open_members(budget * 2**20)

    def _ranks(self) -> Axis | None:
        """Those that the model is sharded over."""
        return None

    def _open_members(self, budget: float) -> None:
        self._ensemble = self.stored.ensemble(self.method)
        self.forward_passes: int = self._ensemble.size  # the most that an example takes
        if familiarity := self.stored.record.familiarity:
            self._familiarity = Familiarity(self.stored, familiarity)
        if self.stored.record.backbone:
            _ = self.stored.embedder  # so that one that can't be loaded is found out now
        try:
            self._ensemble = self._kept(self._ensemble, budget)
        except NotKeptError as reason:
            warnings.warn(str(reason), stacklevel=3)

    def _kept(self, ensemble: Ensemble, budget: float) -> Ensemble:
        batch_size = self.stored.record.batch_size
        if isinstance(ensemble, Cascade):
            ensemble.members = keep_members(ensemble.members, budget, batch_size)
        elif isinstance(ensemble, Blend):
            self._kept(ensemble.trees, budget)
            ensemble.network = self._kept(ensemble.network, budget)
        elif isinstance(ensemble, Trees):
            _ = ensemble.boosters  # now, so that the first prediction needn't wait
        else:
            return keep_members([ensemble], budget, batch_size)[0]
        return ensemble

    def predict(self, inputs: Any, *, max_error: float | None = None) -> pd.DataFrame:
        """Return one row for each example. Several threads may call it at once.

        `inputs` is a path as for `swag-dist predict`, a table (DataFrame, dict of columns or list
        of rows), an array or dict of arrays, a list of images (paths, bytes or PIL images), or a
        list of texts. A run that was trained on a torch Dataset takes a Dataset, or a batch as its collate
        function makes it. They need no targets, except for a language model.
        `max_error` adds the column `review`, and `review_rule` says what that promises.
        """
        with self._lock:
            batch = self.stored.ragged_batch(inputs)
        if batch is not None:
            rule = None if max_error is None else self.review_rule(max_error)
            return _frame(self._columns_of([batch], {}, rule))
        frames, cut = [], 0
        for block in self.blocks(inputs):
            frames.append(self.predict_block(block, max_error=max_error))
            cut += int(np.sum(block.get(CUT, 0)))
        if cut:
            warnings.warn(TEXTS_CUT.format(cut), stacklevel=2)
        return frames[0] if len(frames) == 1 else pd.concat(frames, ignore_index=True)

    def review_rule(self, max_error: float) -> ReviewRule:
        """Which rows to flag so that the others keep to `max_error`, or UsageError if none do."""
        if (rule := self._rules.get(max_error)) is not None:
            return rule
        record = self._record
        if not self._outcomes:
            raise UsageError(
                "--max-error needs held-out validation examples and a task that defines `doubt`, "
                "and this run has stored none. With an evaluate.conformal_level, this stores them: "
                "swag-dist evaluate RUN --replace"
            )
        share_within = None
        if not (self.spec.classes or self.spec.labels):
            share_within = (record.conformal and record.conformal.level) or 0.9
        rule = review_rule(self._outcomes, max_error, share_within, self.spec)
        if len(self._rules) < _RULES_KEPT:
            self._rules[max_error] = rule
        return rule

    def blocks(self, inputs: Any, options: InputOptions | None = None) -> Iterator[Examples]:
        """Read the inputs in blocks of bounded size, for `predict_block`."""
        return read_inputs(inputs, self.spec, options or InputOptions(), self._block_examples)

    def unseen(self, block: Examples) -> NDArray[np.bool_] | None:
        """Mark the values (n, features) that are far out of range, a new category or newly missing. None if that
        can't be known.

        A classifier is often surest there, and its draws agree, so its uncertainty wouldn't say so.
        """
        if self._limits is None or (values := self.spec.measured(block)) is None:
            return block.get(NEW)
        far = (values < self._limits[0]) | (values > self._limits[1])
        marks = np.asarray(far.reshape(count(block), -1, far.shape[-1]).any(1))
        return marks | block[NEW] if NEW in block else marks

    @torch.no_grad()
    def predict_block(self, block: Examples, *, max_error: float | None = None) -> pd.DataFrame:
        rule = None if max_error is None else self.review_rule(max_error)
        columns = self.spec.predict(block, partial(self._columns_in_blocks, rule=rule))
        if (unseen := self.unseen(block)) is not None:
            columns["unseen"] = np.asarray(unseen.any(1))
            if "unfamiliar" in columns:
                columns["unfamiliarity"][columns["unseen"]] = 1
            if self._names_columns:
                names = np.array(self.spec.feature_names, object)[unseen.argmax(1)]
                columns["unfamiliar_column"][columns["unseen"]] = names[columns["unseen"]]
            for name in columns.keys() & {"unfamiliar", "review"}:
                columns[name] |= columns["unseen"]
        copied = {
            name.removeprefix(COPIED): v for name, v in block.items() if name.startswith(COPIED)
        }
        return _frame({f"input_{n}" if n in columns else n: v for n, v in copied.items()} | columns)

    def _columns_in_blocks(self, examples: Examples, rule: ReviewRule | None) -> Examples:
        if count(examples) <= self._block_examples:
            return self._columns(examples, rule)
        parts = [self._columns(part, rule) for part in rebatch([examples], self._block_examples)]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _columns(self, block: Examples, rule: ReviewRule | None) -> Examples:
        run = self.stored
        with self._lock:
            examples = run.taken(block, self.spec.predicted_from)
        spans = chunks(0, count(block), run.record.batch_size)
        batches = [run.batch(select(examples, slice(*span))) for span in spans]
        refuse_overflowing_inputs(block, batches, self._task.spec)
        return self._columns_of(batches, block, rule)

    @torch.no_grad()
    def _columns_of(
        self, batches: Sequence[Batch], block: Examples, rule: ReviewRule | None
    ) -> Examples:
        """The output columns of some batches. Messages name an example by the `block` that they came from."""
        task, record = self._task, self._record
        with self._lock:
            averaged, familiarity = self._predicted(batches)
        refuse_non_finite_predictions(block, averaged)
        averaged = Temperature.of(record).apply(task, averaged)
        columns = output_columns(
            task,
            averaged,
            self._conformal,
            splits_uncertainty=record.splits_uncertainty,
            quantiles=self._quantiles,
        )
        if rule and (doubt := task.doubt(averaged)) is not None:
            columns["review"] = rule.flags(doubt, task.predicted_class(averaged))
            columns["review"] |= familiarity.get("unfamiliar", False)
        return columns | familiarity

    def _predicted(self, batches: Sequence[Batch]) -> tuple[Tensor, Examples]:
        """The averaged statistics, and the columns of unfamiliarity."""
        block, columns = Block(lambda: batches), {}
        if self._familiarity:
            (shares, statistics), familiarity = self._familiarity(batches), self._familiarity.record
            block.urgent = shares > familiarity.level
            columns = {"unfamiliarity": shares.numpy(), "unfamiliar": block.urgent.numpy()}
            if self._names_columns:
                columns["unfamiliar_column"] = self._familiarity.columns_to_blame(
                    batches, block.urgent
                )
            if statistics is not None and familiarity.network == self._record.ensemble:
                return statistics, columns  # a method of one pass needs no second
        return self._scorer.average(self._ensemble, [block])[0], columns


class ShardedPredictor(Predictor):
    """One model over all ranks of the process group. Use it on every rank, with the same inputs."""

    def _ranks(self) -> Axis:
        return Mesh.create().world

    def _kept(self, ensemble: Ensemble, budget: float) -> Ensemble:
        return ensemble  # with no room for one whole model, there is none for a stack of them


class InputReader(Predictor):
    """Reads inputs for the workers of a `ShardedPredictor`. It builds no model, and can't predict."""

    def _open_members(self, budget: float) -> None:
        pass
