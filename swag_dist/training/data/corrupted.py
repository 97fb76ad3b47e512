"""`CorruptedSplit`: a seeded sample of the test set, under the corruptions of `evaluate.shift`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.core.posterior.vector import chunks
from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.config.sections.base import is_import_path
from swag_dist.training.config.sections.evaluate import CORRUPTION_NAMES
from swag_dist.training.data.batch import Batch, batch_length, chosen_rows, copy_batch, select_rows
from swag_dist.training.data.kinds.images import corruptions
from swag_dist.training.data.module import DataModule, Split
from swag_dist.training.data.spec import Spec
from swag_dist.training.seeding import generators_kept, seed_generators
from swag_dist.user_code import import_object, wrap_user_errors

CORRUPTED = "corrupted"  # the split's name
STRENGTHS = (1 / 3, 2 / 3, 1.0)
_MOST_EXAMPLES, _LEAST_EXAMPLES = 200, 10  # of each corruption, unless the user sets them
# By default the corrupted examples number at most this share of the clean ones. It is under a quarter,
# as corrupting them takes time too.
_SHARE_OF_CLEAN = 0.2


def corrupt(name: str, spec: Spec, x: Tensor, strength: float) -> Tensor:
    """Apply a corruption to a model's inputs (n, …).

    It gets images with values from 0 to 1, and any other input as the model does.
    """
    function = import_object(name) if is_import_path(name) else getattr(corruptions, name)
    black, span = x.new_zeros(()), x.new_ones(())
    if pixel_range := spec.pixel_range:
        mean, std = x.new_tensor([spec.mean, [size or 1 for size in spec.std]])[:, :, None, None]
        low, high = pixel_range
        black, span = (low - mean) / std, ((high - low) or 1) / std
    with wrap_user_errors(f"The corruption {name}"):
        changed = function((x - black) / span if pixel_range else x.clone(), strength)
    if not isinstance(changed, Tensor) or changed.shape != x.shape:
        found = tuple(changed.shape) if isinstance(changed, Tensor) else type(changed).__name__
        raise UsageError(
            f"The corruption {name} should return a tensor of the shape that it gets, {tuple(x.shape)}, not {found}."
        )
    return black + span * changed.to(x) if pixel_range else changed.to(x)


def chosen_corruptions(data: DataModule) -> tuple[Sequence[str], int]:
    """Return the corruptions that a run is scored on, and the examples that each gets."""
    settings, spec, tested = data.config.evaluate, data.spec, data.sizes.get("test", 0)
    names, examples = settings.corruptions, settings.shift_examples or _MOST_EXAMPLES
    classifies_images = spec.pixel_range and not spec.has_range and spec.task == "classification"
    # A user's own metrics may fail on a small sample, in which classes are missing.
    has_own_task = is_import_path(data.config.task.name)
    if settings.shift is None and classifies_images and not has_own_task:
        names = list(CORRUPTION_NAMES)
        if settings.shift_examples is None:
            clean = tested + data.sizes.get("validation", 0)
            examples = min(examples, int(_SHARE_OF_CLEAN * clean / len(names) / len(STRENGTHS)))
            names = names if examples >= _LEAST_EXAMPLES else []
    if not names or tested < len(names):
        return [], 0
    return names, min(examples, tested // len(names))


def check_shift(data: DataModule) -> None:
    """Raise unless the data can be changed as `evaluate.shift` says. A user's function is tried on two examples."""
    config, spec = data.config, data.spec
    settings, names = config.evaluate, config.evaluate.corruptions
    if not settings.shift:
        return
    if data.sizes.get("test", 0) < max(1, len(names)):
        raise UsageError("evaluate.shift changes test examples, and the data has too few.")
    built_in = [name for name in names if not is_import_path(name)]
    if config.data.is_function and (built_in or settings.noise_sizes):
        raise UsageError(
            "With your own Datasets, evaluate.shift takes only module:function, as only you know how the "
            "inputs are scaled."
        )
    if settings.noise_sizes and not spec.mean:
        raise UsageError(
            "evaluate.shift adds noise to the test inputs, so it needs some that are numbers."
        )
    if names and spec.raw is not spec:
        raise UsageError(
            "evaluate.shift can't corrupt the inputs of a frozen backbone, whose features are computed once. "
            "Score changed files with: swag-dist evaluate RUN --data FOLDER"
        )
    if built_in and not spec.pixel_range:
        raise UsageError(
            f"The corruption {built_in[0]} needs images, but the data is {spec.title}."
        )
    if (moving := set(names) & set(corruptions.MOVING)) and len(spec.target_shape) > 1:
        raise UsageError(
            f"The corruption {min(moving)} would move the images, but not their masks."
        )
    if names and not spec.input_shape:
        raise UsageError(
            "A corruption changes one input tensor, but this model takes something else."
        )
    for name in set(names) - set(built_in):
        x = next(data.ordered("test").batches(0, 2))["x"]
        with generators_kept():
            corrupt(name, spec, x, STRENGTHS[0])


class CorruptedSplit:
    """A sample of the test set, once at each of the `STRENGTHS`. Its examples take the corruptions in turn.

    Attributes:
        names: the corruptions.
        kinds: each example's position in `names`: (examples,).
        strengths: each example's position in `STRENGTHS`: (examples,).
        metadata: an image's versions are in one of the `groups`.
    """

    def __init__(
        self, test: Split, spec: Spec, names: Sequence[str], examples_each: int, seed: int
    ) -> None:
        self._test, self._spec, self._seed = test, spec, seed
        self._sampled = len(names) * examples_each
        self.names, self.examples = names, self._sampled * len(STRENGTHS)
        generator = np.random.default_rng(derive_seed(self._seed, CORRUPTED))
        self._chosen = generator.permutation(self._test.examples) < self._sampled
        positions = torch.arange(self.examples)
        self.kinds, self.strengths = positions % len(names), positions // self._sampled
        of_test = {"groups": np.arange(self._test.examples), **self._test.metadata}
        self.metadata: Mapping[str, NDArray[Any]] = {
            name: np.tile(of_test[name][self._chosen], len(STRENGTHS))
            for name in of_test.keys() & {"groups", "weights"}
        }

    @property
    def identity(self) -> list[Any]:
        return [self._test.identity, self.names, self.examples, self._seed]

    @cached_property
    def _read_sample(self) -> Callable[[], Iterator[Batch]]:
        return self._test.only(torch.from_numpy(self._chosen))

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        return lambda: chosen_rows(self.batches(0, self.examples), chosen)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        """Yield the examples [start, stop). Whole batches are corrupted, so any range gets the same random numbers."""
        for (first, end), strength in zip(
            chunks(0, self.examples, self._sampled), STRENGTHS, strict=True
        ):
            if end <= start or stop <= first:
                continue
            for batch in self._read_sample():
                if start < first + batch_length(batch) and first < stop:
                    rows = slice(max(0, start - first), stop - first)
                    yield select_rows(self._corrupted(batch, first, strength), rows)
                first += batch_length(batch)

    def _corrupted(self, batch: Batch, first: int, strength: float) -> Batch:
        """Return a corrupted copy of the batch that begins at the example `first`."""
        batch, count = copy_batch(batch), len(self.names)
        x = batch["x"]
        with generators_kept(), torch.random.fork_rng([x.device] if x.is_cuda else []):
            seed_generators(derive_seed(self._seed, CORRUPTED, first), x.device)
            for offset in range(min(count, len(x))):
                name = self.names[(first + offset) % count]
                x[offset::count] = corrupt(name, self._spec, x[offset::count], strength)
        return batch
