"""What the job's evaluation needs of a run, supplied from a user's model and batches."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.config.schema import Config, ModelConfig
from swag_dist.data.batch import Batch
from swag_dist.data.index import Dataset, Shards, Spec
from swag_dist.data.run_data import RunData
from swag_dist.distributed.diagnostics import health_figures
from swag_dist.distributed.mesh import Axis
from swag_dist.inference.ensemble import Ensemble, TrainedNetworks
from swag_dist.inference.splits import Split
from swag_dist.methods.context import FitContext
from swag_dist.own_loop.loaders import StoredBatches
from swag_dist.posterior.gaussian import Gaussian
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.tasks.base import Task
from swag_dist.terminal import Terminal
from swag_dist.training.reporter import Reporter


class OwnData(RunData):
    """Its splits are the user's batches. Their index only counts them, and tells them from others."""

    def __init__(
        self,
        config: Config,
        spec: Spec,
        device: torch.device,
        splits: Mapping[str, StoredBatches],
        refresh: list[Batch],
    ) -> None:
        def described(name: str, own: StoredBatches) -> Shards:
            crc32 = zlib.crc32(b"".join(own.hashes))
            return Shards(
                Location("."),
                [{"path": name, "bytes": 0, "crc32": crc32, "examples": own.examples}],
            )

        super().__init__(
            config, Dataset(spec, {n: described(n, own) for n, own in splits.items()}), device
        )
        self.splits, self.batchnorm_batches = splits, refresh


class TerminalReporter(Reporter):
    """Shows the progress in this process."""

    def __init__(self, terminal: Terminal) -> None:
        self._terminal = terminal

    def progress(self, stage: str, done: int, total: int) -> None:
        self._terminal.progress(stage, done, total)


class OwnContext(FitContext):
    """There are no checkpoints: `weights` are the last iterate, and the training's cost is unknown."""

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, Tensor],
        data: OwnData,
        task: Task,
        run: RunFolder,
        world: Axis,
        reporter: Reporter,
    ) -> None:
        self._given, self._weights, self._stored_splits = model, weights, data.splits
        super().__init__(data, task, run, world, reporter)

    def build_model(self, settings: ModelConfig) -> nn.Module:
        return self._given

    def split(self, name: str) -> Split:
        return self._stored_splits[name]

    def last_weights(self, runs: Sequence[RunFolder], model: nn.Module | None = None) -> Ensemble:
        return TrainedNetworks(self.model, [lambda: self._weights], self.posterior.world)

    def training_seconds(self, runs: Sequence[RunFolder]) -> float | None:
        return None

    def health(self) -> dict[str, Any]:
        posterior = self.posterior
        own = posterior.summary(Gaussian([posterior.state(c) for c in range(posterior.chains)]))
        return health_figures(own, posterior.chains, posterior.snapshot.independent)
