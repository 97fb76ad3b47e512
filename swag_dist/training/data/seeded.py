"""`SeededDataset`: reads a user's Dataset so that its random augmentation can be repeated."""

import os
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, nullcontext
from functools import cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed
from swag_dist.training.seeding import generators_kept, seed_generators
from swag_dist.user_code import wrap_user_errors


@contextmanager
def running_user_code(what: str, folder: str | None) -> Iterator[None]:
    """Run data code in its working directory, if that is on this machine, and keep the generators as they were."""
    with (
        wrap_user_errors(what),
        generators_kept(),
        chdir(folder) if folder and os.path.isdir(folder) else nullcontext(),
    ):
        yield


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.random(), float(torch.rand((), device="cpu"))


@cache
def _first_draws() -> tuple[float, ...]:
    """What the generators give if nothing has drawn from them since they were seeded with 0."""
    seed_generators(0)
    return _next_draws()


def _checked_length(dataset: Any, name: str) -> int:
    kind = type(dataset).__name__
    if isinstance(dataset, DataLoader):
        raise UsageError(
            f"{name} is a DataLoader. Return its Dataset, and name its collate_fn in data.collate."
        )
    # Hugging Face's streaming class isn't always a subclass of torch's.
    if isinstance(dataset, IterableDataset | Iterator) or kind == "IterableDataset":
        raise UsageError(
            f"{name} is an iterable Dataset ({kind}), which can't be shuffled, divided among workers or resumed. "
            "Return a map-style one. If the data must stream, give WebDataset shards as data.source, and your "
            "function for each example as data.transform."
        )
    if not hasattr(dataset, "__getitem__") or isinstance(dataset, str | bytes | Mapping):
        raise UsageError(f"{name} should be a map-style Dataset, not {kind}.")
    if not hasattr(dataset, "__len__"):
        raise UsageError(f"{name} has no length. Give {kind} a __len__.")
    if not (length := len(dataset)):
        raise UsageError(f"{name} has no examples.")
    return length


class SeededDataset:
    """A map-style Dataset, each of whose examples is read with the generators seeded for it alone.

    Args:
        dataset: the user's.
        name: what messages call it, such as "The train set of lab.data:load".
        folder: the working directory in which it is read.
    """

    def __init__(self, dataset: Any, name: str, folder: str | None = None) -> None:
        self.dataset, self.name, self.folder = dataset, name, folder
        with running_user_code(name, folder):
            self._length = _checked_length(dataset, name)
        self._draws = False  # whether it has been seen to use a generator

    def __len__(self) -> int:
        return self._length

    def fetch(self, rows: Sequence[int], seed: int) -> list[Any]:
        """Read these examples. Each depends only on its row and the seed.

        Seeding takes longer than reading a simple example. So a Dataset is read without, until it is seen to draw.
        """
        with running_user_code(self.name, self.folder):
            if not self._draws:
                untouched = _first_draws()
                seed_generators(0)
                examples = self._fetch_together(rows)
                self._draws = _next_draws() != untouched
                if not self._draws:
                    return examples
            examples = []
            for row in rows:
                seed_generators(derive_seed(seed, "example", row))
                examples.append(self.dataset[row])
            return examples

    def _fetch_together(self, rows: Sequence[int]) -> list[Any]:
        if together := getattr(self.dataset, "__getitems__", None):
            return list(together(list(rows)))
        return [self.dataset[row] for row in rows]
