"""Computes a frozen backbone's features once, as a shard for each shard of the data."""

import math
import uuid
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray

from swag_dist.automl.backbones.encoder import Encoder, fetch_backbone
from swag_dist.automl.backbones.features import Features
from swag_dist.core.posterior.vector import chunks
from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import read_predictor
from swag_dist.core.store.run import PREDICTOR_FILE, RunFolder
from swag_dist.errors import UsageError
from swag_dist.keys import tag
from swag_dist.training.config.load import as_backbone
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.data import AugmentConfig, NormalizeConfig
from swag_dist.training.config.sections.scaling import ScalingConfig
from swag_dist.training.data.examples import Examples, count
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.loader import Preprocessor
from swag_dist.training.data.options import ProgressCallback
from swag_dist.training.data.samples import SampleFields
from swag_dist.training.data.shards import (
    ShardRecord,
    Shards,
    Spread,
    read_shard,
    read_whole,
    write_shard,
)
from swag_dist.training.data.spec import Spec
from swag_dist.user_code import wrap_user_errors

_IMAGES_AT_A_TIME, _TEXTS_AT_A_TIME = 16, 64
_MEASURED_SHARDS = 16  # for the features' normalisation
_Source = tuple[Shards, ShardRecord, Location]  # a shard, and where to note the one of its features


class Embedder:
    """Computes a frozen backbone's features of stored examples, in training and prediction alike."""

    def __init__(self, spec: Spec, folder: Location, device: torch.device) -> None:
        assert spec.backbone is not None
        self._spec, self._preprocess = spec, Preprocessor(spec, device)
        with torch.random.fork_rng(devices=[]):
            self.encoder = Encoder(spec.backbone)
        self.encoder.load(folder)
        self.encoder.to(device).eval()

    @torch.no_grad()
    def __call__(
        self, examples: Examples, progress: ProgressCallback = lambda done, total: None
    ) -> NDArray[np.float32]:
        order, size, parts = np.arange(count(examples)), _IMAGES_AT_A_TIME, []
        if "attention_mask" in examples:  # so that texts of like length share a batch
            order, size = examples["attention_mask"].sum(1).argsort(stable=True), _TEXTS_AT_A_TIME
        for start, stop in chunks(0, len(order), size):
            inputs = {name: examples[name][order[start:stop]] for name in self._spec.inputs}
            with wrap_user_errors("The backbone"):
                parts.append(self.encoder(**self._preprocess(inputs)).float().cpu().numpy())
            progress(stop, len(order))
        return np.concatenate(parts)[order.argsort()]


def _as_the_backbone_wants(config: Config, spec: Spec, folder: Location, run: RunFolder) -> Spec:
    """With the backbone, and its size, crop and normalisation wherever the config sets none."""
    default, data = spec.default_backbone, config.data
    if default is None:
        raise UsageError(
            f"model.backbone needs image files, or text that has a tokenizer, but the data is {spec.title}."
        )
    name = default if config.model.backbone == "auto" else str(config.model.backbone)
    if not spec.encoded and name not in (default, as_backbone(default)):
        raise UsageError(
            f"The text was tokenised for {default}. For {name}, pack it again with that --tokenizer."
        )
    if config.model.tune == "head" and data.augment != AugmentConfig():
        raise UsageError(
            "data.augment needs model.tune=adapters or all, as frozen features are computed once."
        )
    backbone = fetch_backbone(name, folder, for_images=spec.encoded)
    if (run.predictor / PREDICTOR_FILE).exists():  # its head was trained on these very features
        trained = read_spec(read_predictor(run.predictor).spec).raw.backbone or backbone
        backbone = backbone.model_copy(
            update={"picture": trained.picture, "pooling": trained.pooling}
        )
    if picture := backbone.picture:
        wanted = {
            "image_size": data.image_size or picture.size,
            "center_crop": picture.center_crop if data.center_crop == 1 else data.center_crop,
            "normalize": data.normalize or NormalizeConfig(mean=picture.mean, std=picture.std),
        }
        data = data.model_copy(update=wanted)
    return spec.with_settings(data).model_copy(update={"backbone": backbone})


def _embed_shard(
    source: _Source, embedder: Embedder, progress: ProgressCallback = lambda done, total: None
) -> None:
    """All its rows, in use or not, so that any split and any fold can share them."""
    shards, record, note = source
    examples = read_whole(shards, record)
    block = {"x": embedder(examples, progress), "y": examples["y"]}
    write_json(note, write_shard(note.parent, f"{uuid.uuid4().hex[:12]}.tar", [block], 0))


def _devices(scaling: ScalingConfig) -> list[torch.device]:
    """A GPU for each worker, as far as there are any. One CPU device already uses all cores."""
    gpus = 0 if scaling.device == "cpu" else min(scaling.workers, torch.cuda.device_count())
    return [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]


def _embed_on_a_node(
    source: _Source, spec: Spec, weights: Location, scaling: ScalingConfig
) -> None:
    _embed_shard(source, Embedder(spec, weights, _devices(scaling)[0]))


def _embed_here(
    due: Sequence[_Source], embedders: Sequence[Embedder], progress: ProgressCallback
) -> None:
    """Each embedder takes a shard at a time. The first works in this thread, so that Ctrl-C reaches it."""
    total, done = sum(record["examples"] for _, record, _ in due), 0

    def report(round_examples: int, part: int, whole: int) -> None:
        progress(done + round_examples * part // whole, total)

    with ThreadPoolExecutor(len(embedders)) as pool:
        for start, stop in chunks(0, len(due), len(embedders)):
            others = pool.map(_embed_shard, due[start + 1 : stop], embedders[1:])
            examples = sum(record["examples"] for _, record, _ in due[start:stop])
            _embed_shard(due[start], embedders[0], partial(report, examples))
            list(others)
            done += examples


def with_backbone(
    dataset: Dataset,
    config: Config,
    run: RunFolder,
    cache: Location,
    spread: Spread | None,
    progress: ProgressCallback,
) -> Dataset:
    """Put the config's backbone before the data.

    If it is frozen, the result is its features, with the data as their `raw`. For fine-tuning the result is the
    data, with its `features`.

    Without a `spread` over a cluster, this process computes those that are missing.
    """
    weights = cache / "backbones"
    spec = _as_the_backbone_wants(config, dataset.spec, weights, run)
    assert spec.backbone is not None
    # A table's other columns are among the features, so their encoding counts too.
    form = spec.model_dump(include={"inputs", "mean", "std", "center_crop", "levels", "columns"})
    folder = cache / f"features-{tag(spec.backbone.weights['crc32'], spec.backbone.pooling, form)}"
    is_frozen = config.model.tune == "head"
    splits = dataset.splits if is_frozen else {"train": dataset.splits["train"]}

    def note(shards: Shards, record: ShardRecord) -> Location:
        return folder / f"{tag(record['crc32'], record['bytes'], shards.fields.model_dump())}.json"

    sources = {
        note(split, record): (replace(split, records=[], metadata={}), record)
        for split in splits.values()
        for record in split.records
    }
    due = [(*source, file) for file, source in sources.items() if not file.exists()]
    if spread and due:
        embed = partial(_embed_on_a_node, spec=spec, weights=weights, scaling=config.scaling)
        for done, _ in enumerate(spread(embed, due), 1):
            progress(done, len(due))
    elif due:
        _embed_here(
            due, [Embedder(spec, weights, device) for device in _devices(config.scaling)], progress
        )

    def embedded(shards: Shards) -> Shards:
        records = [
            read_json(note(shards, record))
            | {key: value for key, value in record.items() if key in ("examples", "keep")}
            for record in shards.records
        ]
        return replace(
            shards, root=folder, records=records, fields=SampleFields(numeric=shards.fields.numeric)
        )

    features = {name: embedded(split) for name, split in splits.items()}
    spec = _with_normalisation(spec, features["train"])
    raw = replace(dataset, spec=spec, backbone_folder=weights)
    made = replace(
        raw, spec=Features.of(spec), splits=features, chains=list(map(embedded, dataset.chains))
    )
    return replace(made, raw=raw) if is_frozen else replace(raw, features=made)


def _with_normalisation(spec: Spec, train: Shards) -> Spec:
    """One divisor serves all features, as a backbone's small ones are mostly noise."""
    assert spec.backbone is not None
    records = train.records[:: math.ceil(len(train.records) / _MEASURED_SHARDS)]
    parts = [
        read_shard(train, record, Features.of(spec))["x"][:, spec.table_inputs :]
        for record in records
    ]
    x = np.concatenate(parts)
    moments = {
        "mean": x.mean(0, np.float64).tolist(),
        "std": [float(x.var(0, np.float64).mean()) ** 0.5 or 1.0] * x.shape[1],
    }
    return spec.model_copy(update={"backbone": spec.backbone.model_copy(update=moments)})
