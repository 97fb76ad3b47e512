"""Opens the `DataModule` that a config names."""

from swag_dist.core.store.run import RunFolder
from swag_dist.training.config.schema import Config
from swag_dist.training.data.module import DataModule
from swag_dist.training.data.options import ProgressCallback
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.data.shards import Spread, in_threads


def open_data(
    config: Config,
    progress: ProgressCallback = lambda done, total: None,
    spread: Spread = in_threads,
    run: RunFolder | None = None,
    embedding: tuple[Spread | None, ProgressCallback] | None = None,
) -> DataModule:
    """Open a job's data, on the CPU. The arguments are those of `prepare_data`."""
    return ShardDataModule(config, prepare_data(config, progress, spread, run, embedding))
