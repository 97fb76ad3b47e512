"""Ties a run to what it was trained from, so that its name never stands for other data or code."""

import zlib
from contextlib import suppress
from pathlib import Path

import torch

from swag_dist.core.store.checkpoint import is_finished, newest_first, read_last
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import posterior_tag
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import MANIFEST, Snapshot
from swag_dist.errors import FormatError, UsageError
from swag_dist.keys import tag
from swag_dist.redaction import redact
from swag_dist.service.git_state import git_state
from swag_dist.training.config.load import data_module_of, user_modules_of
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import open_run
from swag_dist.training.data.index import Inheritance
from swag_dist.training.data.lineage import stored_inheritance, stored_origin, write_lineage
from swag_dist.training.data.loader import Loader, Preprocessor
from swag_dist.training.data.module import DataModule
from swag_dist.user_code import code_files

_PROBES, _PROBE_BYTES = 32, 1 << 16
_NAMES = {"model.weights": "The content of model.weights", "data.source": "The data"}


def _weights_tag(weights: Location) -> object:
    """A file may be huge, so some stretches of it stand for all."""
    if (size := weights.size()) is not None:
        filesystem, path = weights.filesystem()
        with filesystem.open_input_file(path) as file:
            starts = range(0, size, max(_PROBE_BYTES, size // _PROBES))
            return [zlib.crc32(file.read_at(_PROBE_BYTES, start)) for start in starts]
    if (RunFolder(weights).posterior / MANIFEST).exists():
        return posterior_tag(Snapshot.open(RunFolder(weights).posterior).manifest)
    return [_weights_tag(weights / n) for n in weights.children() if n.endswith(".safetensors")]


def origin_of(config: Config, data: DataModule) -> dict[str, str]:
    """A tag for each thing that a name in the config stands for, by its key."""
    weights = config.model.weights and _weights_tag(Location.of(config.model.weights))
    return {"model.weights": tag(weights), "data.source": data.content_tag}


def _changed(
    config: Config, data: DataModule, run: RunFolder, trainings: list[RunFolder]
) -> str | None:
    if stored := stored_origin(run):
        for key, current in origin_of(config, data).items():
            if stored[key] != current:
                return _NAMES[key]
    for training in () if stored else trainings:  # without a lineage, the checkpoints say
        with suppress(FormatError):  # the workers deal with damaged checkpoints
            if read_last(training.checkpoints)["data"] != data.fingerprint:
                return _NAMES["data.source"]
    if config.run.code and run.report.exists():  # before the end, a mended file should be taken up
        modules = user_modules_of(config.model_copy(update={"tracking": type(config.tracking)()}))
        for file in code_files(Path(config.run.code), modules, data_module_of(config)):
            copy = run.code / file.relative_to(config.run.code).as_posix()
            if copy.exists() and copy.read_bytes() != file.read_bytes():
                return str(file)
    return None


def check_origin(
    config: Config, data: DataModule, run: RunFolder, trainings: list[RunFolder]
) -> None:
    """Raise if the data, weights or code have changed since these `trainings` began.

    They are the run itself, or a sweep's trials on this data.
    """
    begun = [training for training in trainings if newest_first(training.checkpoints)]
    if (begun or run.report.exists()) and (what := _changed(config, data, run, begun)):
        raise UsageError(
            f"{what} has changed since {run.root} was trained. To train anew, set another "
            "run.name, or delete that folder."
        )


def check_same_order(config: Config, data: DataModule, run: RunFolder) -> None:
    """Raise if another `data.memory_mb` would shuffle an unfinished training's batches differently."""
    if not data.shards or not newest_first(run.checkpoints) or is_finished(run.checkpoints):
        return
    before, now = open_run(run.root.uri)[1].data.memory_mb, config.data.memory_mb
    preprocess = Preprocessor(data.spec, torch.device("cpu"), config.data.augment)
    splits = data.shards.chains or [data.shards.splits["train"]]
    if before != now and any(
        Loader(split, preprocess, min(before, now) * 2**20).streams for split in splits
    ):
        raise UsageError(
            f"The training data streams, so data.memory_mb decides the order of its batches. {run.root} "
            f"began with {before:g}: resume with that, or set another run.name."
        )


def record_origin(config: Config, data: DataModule, run: RunFolder) -> None:
    """Store what a run is trained from. Call it after `check_origin`, and before training."""
    origin = origin_of(config, data)
    inheritance = data.shards.inheritance if data.shards else Inheritance()
    if (stored_origin(run), stored_inheritance(run)) != (origin, inheritance):
        write_lineage(run, data.shards, origin)
    described = {
        "source": redact(config.data.source.partition("?")[0]),
        "digest": origin["data.source"],
        "sizes": dict(data.sizes),
    }
    write_json(run.sources, {"git": git_state(config), "data": described}, durable=False)
