"""`DatasetModule`: a user's torch Datasets as a `DataModule`."""

import math
import socket
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Self

import numpy as np
import torch

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.vector import share
from swag_dist.errors import UsageError
from swag_dist.keys import derive_seed, tag
from swag_dist.training.config.machine import cpu_count
from swag_dist.training.config.schema import Config
from swag_dist.training.data.batch import Batch
from swag_dist.training.data.datasets.kind import Collate, TorchData
from swag_dist.training.data.datasets.reading import BatchMaker, DatasetSplit
from swag_dist.training.data.datasets.source import UNAUGMENTED, load_datasets
from swag_dist.training.data.datasets.splits import Splits, unaugmented
from swag_dist.training.data.module import CPU, DataModule

WORTH_PROCESSES = 0.25  # the seconds of reading from which starting them pays


class DatasetModule(DataModule):
    """The Datasets that `data.source` returns.

    They never travel: each process calls that function itself. `fingerprints` are those that the driver saw.
    """

    spec: TorchData

    def __init__(
        self,
        config: Config,
        spec: TorchData,
        splits: Splits,
        fingerprints: Mapping[str, str],
        device: torch.device = CPU,
    ) -> None:
        super().__init__(config, spec, device)
        self.splits, self.fingerprints, self.remarks = splits, fingerprints, splits.remarks
        self.folds = 0 if splits.folds is None else int(splits.folds.max()) + 1

    def with_config(self, config: Config) -> Self:
        module = type(self)(config, self.spec, self.splits, self.fingerprints, self.device)
        module.warnings = self.warnings
        return module

    def of_chain(self, chain: int) -> DataModule:
        if not self.folds:
            return self
        return DatasetModule(
            self.config, self.spec, self.splits.of_chain(chain), self.fingerprints, self.device
        )

    @property
    def sizes(self) -> Mapping[str, int]:
        return {name: len(split.rows) for name, split in self.splits.rows.items()}

    @property
    def epoch_examples(self) -> int:
        return min(self.of_chain(chain).sizes["train"] for chain in range(self.folds or 1))

    @cached_property
    def fingerprint(self) -> str:
        return tag(self.fingerprints["train"], self.splits.rows["train"].rows.tolist())

    def check_same_everywhere(self, world: Axis) -> None:
        def found_here() -> tuple[str, dict[str, str]]:
            datasets = load_datasets(self.config.data)
            found = {
                name: datasets[name].survey.fingerprint
                for name in self.fingerprints
                if name in datasets
            }
            return socket.gethostname(), found

        expected = world.all_gather_object(dict(self.fingerprints))[0]
        for rank, (host, found) in enumerate(world.each(found_here)):
            if other := [name for name in expected if found.get(name) != expected[name]]:
                split = "train" if other[0] == UNAUGMENTED else other[0]
                raise UsageError(
                    f"{self.config.data.source} returns another {split} set on rank {rank} ({host}) than where the job "
                    "began. Each worker calls it, so all nodes need the same files in the same order. Sort what you "
                    "list from a folder, and seed any generator of your own."
                )

    def _maker(self, dataset: str, seed: int = 0) -> BatchMaker:
        settings = self.config.data
        collate = Collate(settings.collate, settings.folder)
        return BatchMaker(load_datasets(settings)[dataset], self.spec, collate, self.device, seed)

    def _processes_for(self, dataset: str, examples: int) -> int:
        seconds = examples * load_datasets(self.config.data)[dataset].survey.seconds
        return min(self.config.data.loader_threads, cpu_count()) if seconds > WORTH_PROCESSES else 0

    def epoch(
        self, seed: int, batch_size: int, replica: int, replicas: int, first_step: int, /
    ) -> Iterator[Batch]:
        rows = np.random.default_rng(derive_seed(seed, "order")).permutation(
            self.splits.rows["train"].rows
        )
        start, stop = share(0, batch_size, replica, replicas)
        steps = len(rows) // batch_size
        own_rows = rows[: steps * batch_size].reshape(steps, batch_size)[first_step:, start:stop]
        maker = replace(
            self._maker("train", seed), training=True, passes=self.accumulation.passes(replicas)
        )
        return maker.batches(
            map(np.ndarray.tolist, own_rows), self._processes_for("train", own_rows.size)
        )

    def ordered(self, split: str, noise_std: float = 0.0) -> DatasetSplit:
        """Return a split in a fixed order. Training examples are augmented if the source has them in no other form."""
        dataset, rows = self.splits.rows[split]
        if split == "train":
            dataset = unaugmented(load_datasets(self.config.data)) or dataset
        has_folds = split == "validation" and self.splits.folds is not None
        return DatasetSplit(
            replace(
                self._maker(dataset), any_size=split == "train", ignores_targets=split == "ood"
            ),
            rows,
            min(self.config.evaluate.batch_size, 2 * self.config.train.batch_size),
            self.fingerprints.get(dataset, ""),
            partial(self._processes_for, dataset),
            {"folds": np.asarray(self.splits.folds)} if has_folds else {},
        )

    @cached_property
    def batchnorm_batches(self) -> list[Batch]:
        settings, split = self.config.evaluate, self.ordered("train")
        maker = split.maker
        if settings.batchnorm_augment:
            maker = replace(self._maker("train", settings.seed), any_size=True)
        generator = np.random.default_rng(derive_seed(settings.seed, "subset"))
        rows = generator.permutation(split.rows)[: settings.batchnorm_examples]
        count = math.ceil(len(rows) / max(4, min(self.config.train.batch_size, 256)))
        each_batch = map(np.ndarray.tolist, np.array_split(rows, count))
        return list(maker.batches(each_batch, split.processes_for(len(rows))))
