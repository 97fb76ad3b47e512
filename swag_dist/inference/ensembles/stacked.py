"""Members that are made once and kept on the device, so that predicting costs only forward passes.

Only the tensors that differ between members are kept, each stacked as (members, …). There are two
ways to run them:

    loop    Point the model's tensors at each member's in turn. Nothing is copied.
    map     All members in one call, where that is faster (`mapped.py`).

Models can hold state that neither reaches, such as weights cached in a plain attribute. So on the
first examples both are checked against loading the members in the ordinary way.
"""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from swag_dist.core.posterior.packed import is_dense
from swag_dist.core.posterior.state import is_writable, model_state, stamp
from swag_dist.core.posterior.vector import chunks
from swag_dist.inference.ensembles.ensemble import Ensemble
from swag_dist.inference.ensembles.mapped import MappedModel
from swag_dist.inference.ensembles.scorer import Block, Scorer, SelfAveraging
from swag_dist.training.data.batch import Batch, Collated, batch_length, joined_rows, select_rows
from swag_dist.user_code import wrap_user_errors

STREAMS = "so they are made again for each block of examples, which is slow for small inputs."

_PROBE_EXAMPLES = 2


class NotKeptError(Exception):
    """Says why members can't be kept."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause}, {STREAMS}")
        self.cause = cause


def keep_members(
    ensembles: Sequence[Ensemble], memory_bytes: float, batch_size: int
) -> list["KeptMembers"]:
    """Return a faster equal of each ensemble. They must share one model, in this process alone.

    `batch_size` is the most examples whose activations are known to fit in memory.
    """
    stacks, kept, first = _Stacks(ensembles, memory_bytes, batch_size), [], 0
    for ensemble in ensembles:
        kept.append(KeptMembers(ensemble, stacks, range(first, first := first + ensemble.size)))
    return kept


class KeptMembers(SelfAveraging):
    """An ensemble whose members are rows of the stacks."""

    def __init__(self, source: Ensemble, stacks: "_Stacks", rows: range) -> None:
        super().__init__(source.model, source.size, source.world)
        self._source, self._stacks, self._rows = source, stacks, rows

    @property
    def varying(self) -> dict[str, Tensor]:
        """The model's tensors that differ between the members, each as (members, …)."""
        return {
            name: stack[self._rows.start : self._rows.stop]
            for name, stack in self._stacks.tensors.items()
        }

    def average(self, scorer: Scorer, block: Block) -> Tensor:
        with wrap_user_errors("The model"):
            if self._stacks.check(scorer, block):
                means = [
                    scorer.task.condense(
                        self._stacks.sum(scorer, batch, self._rows) / self.size, batch
                    )
                    for batch in scorer.small_batches(self.model, block)
                ]
                return (joined_rows(means) if len(means) > 1 else means[0]).cpu()
        return scorer.average(self._source, [block])[0]


def _dense_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Buffers that aren't persistent are among them, as they may be derived from the weights."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers())}
    return {name: tensor for name, tensor in tensors.items() if is_dense(tensor)}


def _other_state(model: nn.Module) -> dict[str, bytes]:
    return {key: value.numpy().tobytes() for key, value in model_state(model).items() if "#" in key}


class _Stacks:
    """The tensors that differ among some members of one model."""

    @torch.no_grad()
    def __init__(self, ensembles: Sequence[Ensemble], memory_bytes: float, batch_size: int) -> None:
        self._model, self._batch_size = ensembles[0].model, batch_size
        self._members = [(ensemble, i) for ensemble in ensembles for i in range(ensemble.size)]
        self.tensors: dict[str, Tensor] = {}
        self._works: bool | None = None  # unknown until there are examples to try
        self._mapped: MappedModel | None = None
        self._load(0)
        if len(self._members) == 1:
            self._works = True
        else:
            self._fill(memory_bytes)
        self._rows = [
            [stack[row] for stack in self.tensors.values()] for row in range(len(self._members))
        ]

    def _load(self, row: int) -> None:
        ensemble, member = self._members[row]
        ensemble.load([member], refresh=None)

    def _fill(self, memory_bytes: float) -> None:
        model, count = self._model, len(self._members)
        first = {name: t.to("cpu", copy=True) for name, t in _dense_tensors(model).items()}
        forms, other_state = {name: t.shape for name, t in first.items()}, _other_state(model)
        # A module that overrides `train` may write through `.data`, as merging an adapter does.
        stamps = {
            name: stamp(parameter)
            for prefix, module in model.named_modules()
            for name, parameter in module.named_parameters(prefix, recurse=False)
            if type(module).train is nn.Module.train and not parameter.is_inference()
        }
        for row in range(1, count):
            self._load(row)
            tensors = _dense_tensors(model)
            same_forms = {name: t.shape for name, t in tensors.items()} == forms
            if not same_forms or _other_state(model) != other_state:
                raise NotKeptError("The members differ in more than their tensors' values")
            touched = [n for n in first if n not in stamps or stamps[n] != stamp(tensors[n])]
            new = [n for n in touched if not torch.equal(tensors[n].cpu(), first[n])]
            needed = count * sum(tensors[name].nbytes for name in (*self.tensors, *new))
            if needed > memory_bytes:
                raise NotKeptError(
                    f"Keeping the {count} networks that are averaged needs {needed / 2**20:,.1f} MB, "
                    f"over the memory budget of {memory_bytes / 2**20:,.1f} MB"
                )
            for name in new:
                self.tensors[name] = _stack_like(tensors[name], count)
                self.tensors[name][:row] = first.pop(name)
            for name, stack in self.tensors.items():
                stack[row] = tensors[name]

    def check(self, scorer: Scorer, block: Block) -> bool:
        """Whether the stacks give this model's right answers. The first call finds out."""
        if self._works is None:
            probe = next(iter(block))
            if not isinstance(probe, Collated):
                probe = select_rows(probe, slice(_PROBE_EXAMPLES))
            ends, expected = (0, len(self._members) - 1), []
            for row in ends:
                self._load(row)
                expected.append(scorer.statistics(self._model, probe))
            if not all(statistics.isfinite().all() for statistics in expected):
                return False  # bad examples prove nothing, so the next ones are tried
            tensors = _dense_tensors(self._model)
            self._targets = [tensors[name] for name in self.tensors]
            looped = [self._loop(scorer, probe, range(row, row + 1)) for row in ends]
            self._works = all(map(_agree, looped, expected))
            if not self._works:
                self.tensors, self._rows = {}, []
                message = f"The model has state that can't be kept with the draws, {STREAMS}"
                warnings.warn(message, stacklevel=2)
            elif self.tensors and not scorer.task.wide_bytes:
                self._mapped = self._try_mapping(scorer, probe)
        return self._works

    def sum(self, scorer: Scorer, batch: Batch, rows: range) -> Tensor:
        """The statistics of a batch, summed over these members: (n, m)."""
        if not self.tensors:
            return scorer.statistics(self._model, batch) * len(rows)
        mapped, size = self._mapped, batch_length(batch)
        step = mapped.examples_at_once(size, len(rows), self._batch_size) if mapped else 0
        if isinstance(batch, Collated) and step < size:  # which is slow to cut
            step = 0
        if mapped and step and len(rows) > 1:
            try:
                if step >= size:
                    return mapped.sum(scorer, batch, rows)
                parts = [select_rows(batch, slice(*span)) for span in chunks(0, size, step)]
                return torch.cat([mapped.sum(scorer, part, rows) for part in parts])
            except RuntimeError:  # these examples take a path that can't be mapped
                self._mapped = None
        return self._loop(scorer, batch, rows)

    def _loop(self, scorer: Scorer, batch: Batch, rows: range) -> Tensor:
        originals, total = [target.data for target in self._targets], None
        try:
            for row in rows:
                for target, values in zip(self._targets, self._rows[row], strict=True):
                    target.data = values
                statistics = scorer.statistics(self._model, batch)
                total = statistics if total is None else total + statistics
        finally:
            for target, values in zip(self._targets, originals, strict=True):
                target.data = values
        assert total is not None
        return total

    def _try_mapping(self, scorer: Scorer, probe: Batch) -> MappedModel | None:
        stacks, rows = list(self.tensors.values()), range(2)
        try:
            mapped = MappedModel(self._model, self._targets, stacks, scorer, probe)
        except Exception:  # whatever the cause, the loop has been seen to work
            return None
        agrees = _agree(mapped.sum(scorer, probe, rows), self._loop(scorer, probe, rows))
        return mapped if agrees else None


def _stack_like(tensor: Tensor, count: int) -> Tensor:
    """(count, …), each row of which has the tensor's memory format."""
    strides = (torch.empty_like(tensor) if is_writable(tensor) else tensor.contiguous()).stride()
    return tensor.new_empty_strided((count, *tensor.shape), (tensor.numel(), *strides))


def _agree(ours: Tensor, expected: Tensor) -> bool:
    return torch.allclose(ours, expected, rtol=1e-3, atol=1e-5)
