"""`ShardDataModule`: a run's WebDataset shards, as one worker reads them."""

import math
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from swag_dist.core.posterior import noise
from swag_dist.core.store.location import Location
from swag_dist.gc_pause import gc_paused
from swag_dist.keys import derive_seed, tag
from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Batch, chosen_rows
from swag_dist.training.data.examples import count, rebatch
from swag_dist.training.data.index import Dataset, fingerprint
from swag_dist.training.data.loader import Loader, Preprocessor, Raw
from swag_dist.training.data.module import CPU, DataModule


@dataclass(frozen=True)
class OrderedSplit:
    """A split in its stored order, without augmentation, and perhaps with noise on its inputs."""

    loader: Loader
    batch_size: int
    noise_std: float = 0.0
    noise_key: int = 0

    @property
    def examples(self) -> int:
        return self.loader.examples

    @property
    def metadata(self) -> Mapping[str, NDArray[Any]]:
        return self.loader.shards.metadata

    @property
    def identity(self) -> list[Any]:
        shards = self.loader.shards
        return [[(record["crc32"], record.get("keep")) for record in shards.records], shards.labels]

    def only(self, chosen: Tensor) -> Callable[[], Iterator[Batch]]:
        """A reader of the examples that the mask (n,) marks, which doesn't read all the others."""
        if not self.loader.streams or self.noise_std:
            return lambda: chosen_rows(self.batches(0, self.examples), chosen)
        return partial(self.loader.only(chosen.numpy()).in_order, self.batch_size)

    def batches(self, start: int, stop: int) -> Iterator[Batch]:
        for batch in self.loader.in_order(self.batch_size, start, stop):
            if self.noise_std:  # keyed by position, so it doesn't depend on the batches
                x = batch["x"]
                first = start * x[0].numel()
                added = noise.normal(self.noise_key, first, first + x.numel()).view(x.shape).to(x)
                batch["x"] = x + self.noise_std * added
            start += len(batch["y"])
            yield batch


class ShardDataModule(DataModule):
    """A data set's shards as a `DataModule`.

    It makes each split's loader on first use.
    """

    shards: Dataset

    def __init__(self, config: Config, shards: Dataset, device: torch.device = CPU) -> None:
        super().__init__(config, shards.spec, device)
        self.shards, self.folds = shards, len(shards.chains)
        self.warnings, self.remarks = shards.warnings, shards.remarks

    @property
    def sizes(self) -> Mapping[str, int]:
        return {name: split.examples for name, split in self.shards.splits.items()}

    @property
    def fingerprint(self) -> str:
        return fingerprint(self.shards)

    @property
    def content_tag(self) -> str:
        splits = {
            name: [
                *((record["crc32"], record.get("keep")) for record in shards.records),
                *shards.weights_tag,
            ]
            for name, shards in self.shards.splits.items()
            if name != "ood"
        }
        return tag(splits, self.spec.meaning)

    @property
    def held_bytes(self) -> int:
        limit = int(self.config.data.memory_mb * 2**20)
        return sum(min(size * self.spec.example_bytes, limit) for size in self.sizes.values())

    def needed_files(self) -> list[Location]:
        return [split.root / split.records[0]["path"] for split in self.shards.splits.values()]

    @property
    def epoch_examples(self) -> int:
        return self.shards.epoch_examples

    def epoch(
        self, seed: int, batch_size: int, replica: int, replicas: int, first_step: int, /
    ) -> Iterator[Batch]:
        return self.loader("train").epoch(seed, batch_size, replica, replicas, first_step)

    def with_config(self, config: Config) -> Self:
        return type(self)(config, self.shards, self.device)

    def loader(self, split: str) -> Loader:
        if split not in self.loaded:
            data, shards = self.config.data, self.shards.splits[split]
            augmentation = data.augment if split == "train" else None
            preprocess = Preprocessor(self.spec, self.device, augmentation, data.loader_threads)
            self.loaded[split] = Loader(shards, preprocess, data.memory_mb * 2**20)
        loader: Loader = self.loaded[split]
        return loader

    def of_chain(self, chain: int) -> "ShardDataModule":
        return (
            ShardDataModule(self.config, self.shards.of_chain(chain), self.device)
            if self.shards.chains
            else self
        )

    def ordered(self, split: str, noise_std: float = 0.0) -> OrderedSplit:
        settings = self.config.evaluate
        key = derive_seed(settings.seed, "shift")
        return OrderedSplit(self.loader(split), settings.batch_size, noise_std, key)

    @property
    def _batchnorm_batch_size(self) -> int:
        return max(4, min(self.config.train.batch_size, 256))

    @cached_property
    def batchnorm_batches(self) -> list[Batch]:
        loader, settings = self.loader("train"), self.config.evaluate
        examples = loader.subset(settings.batchnorm_examples, settings.seed)
        total, largest = len(examples["y"]), self._batchnorm_batch_size
        size = math.ceil(total / math.ceil(total / largest))
        batches = [loader.preprocess(part) for part in rebatch([examples], size)]
        return [batch for batch in batches if len(batch["y"]) > 1] or batches

    def _refresh_batches(self) -> Iterator[Batch]:
        return (
            self._augmented()
            if self.config.evaluate.batchnorm_augment
            else super()._refresh_batches()
        )

    @cached_property
    def _augmented_blocks(self) -> list[Raw]:
        """The start of one fixed training epoch, decoded once into temporary files, as it may be large."""
        settings, loader = self.config.evaluate, self.loader("train")
        size, folder = (
            min(self._batchnorm_batch_size, loader.examples),
            tempfile.mkdtemp(prefix="swag-dist-refresh-"),
        )
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
        kept: list[Raw] = []
        left = math.ceil(settings.batchnorm_examples / self._batchnorm_batch_size) * size
        for examples, uniforms in loader.blocks(
            derive_seed(settings.seed, "batchnorm"), size, 0, size, 0
        ):
            np.save(file := f"{folder}/{len(kept)}.npy", np.asarray(examples["x"][:left]))
            others = {
                name: np.array(values[:left]) for name, values in examples.items() if name != "x"
            }
            with gc_paused():
                mapped = np.load(file, "r")
            kept.append(
                (others | {"x": mapped}, None if uniforms is None else np.array(uniforms[:left]))
            )
            if (left := left - count(examples)) <= 0:
                break
        return kept

    def _augmented(self) -> Iterator[Batch]:
        loader, size = self.loader("train"), self._batchnorm_batch_size
        if self.spec.encoded:
            return loader.batches(self._augmented_blocks, size)
        settings = self.config.evaluate
        epoch = loader.epoch(
            derive_seed(settings.seed, "batchnorm"), min(size, loader.examples), 0, 1
        )
        return islice(epoch, math.ceil(settings.batchnorm_examples / size))
