"""Opens the `DataModule` that a config names."""

from swag_dist.core.store.run import RunFolder
from swag_dist.training.config.schema import Config
from swag_dist.training.data.datasets.checks import check_targets
from swag_dist.training.data.datasets.kind import Collate
from swag_dist.training.data.datasets.module import DatasetModule
from swag_dist.training.data.datasets.source import load_datasets
from swag_dist.training.data.datasets.splits import make_splits
from swag_dist.training.data.module import DataModule
from swag_dist.training.data.options import ProgressCallback
from swag_dist.training.data.prepare import prepare_data
from swag_dist.training.data.shard_module import ShardDataModule
from swag_dist.training.data.shards import Spread, in_threads
from swag_dist.training.describing import describe_datasets


def _open_datasets(config: Config) -> DatasetModule:
    datasets = load_datasets(config.data)
    splits = make_splits(config, datasets)
    scored = next(
        splits.rows[name] for name in ("validation", "test", "train") if name in splits.rows
    )
    spec = describe_datasets(config, datasets[scored.dataset], datasets["train"])
    collate = Collate(config.data.collate, config.data.folder)
    for name in ("validation", "test"):
        if name in splits.rows:
            check_targets(datasets[splits.rows[name].dataset], spec, collate)
    splits.remarks.insert(0, f"{spec.description()}. {spec.layout.in_words()}")
    surveys = {rows.dataset: datasets[rows.dataset].survey for rows in splits.rows.values()}
    module = DatasetModule(
        config, spec, splits, {name: found.fingerprint for name, found in surveys.items()}
    )
    module.warnings = [
        f"{datasets[name].name} draws from a generator of its own, so a resumed run won't equal an unbroken one, and "
        "loader processes may repeat one another. Draw from `random`, `np.random` or torch, which are seeded for you."
        for name, found in surveys.items()
        if not found.is_repeatable
    ]
    module.warnings += [
        f"{datasets[name].name} changes its examples at random. If that is augmentation, the scores and the "
        "calibration won't hold for plain examples, so give it a transform without."
        for name in ("validation", "test")
        if name in surveys and surveys[name].is_random
    ]
    return module


def open_data(
    config: Config,
    progress: ProgressCallback = lambda done, total: None,
    spread: Spread = in_threads,
    run: RunFolder | None = None,
    embedding: tuple[Spread | None, ProgressCallback] | None = None,
) -> DataModule:
    """Open a job's data, on the CPU. The other arguments apply to shards, and are those of `prepare_data`."""
    if config.data.is_function:
        return _open_datasets(config)
    return ShardDataModule(config, prepare_data(config, progress, spread, run, embedding))
