"""Computes a frozen backbone's features once, as a shard for each shard of the data."""

import math
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property, partial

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
from swag_dist.training.data.examples import Examples, count, join, rebatch
from swag_dist.training.data.index import Dataset
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.loader import Preprocessor, Raw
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
_GROUP_EXAMPLES = 4096
_MEASURED_SHARDS = 16  # for the features' normalisation
_Source = tuple[Shards, ShardRecord, Location]  # a shard, and where to note the one of its features


class Embedder:
    """Computes a frozen backbone's features of stored examples, in training and prediction alike."""

    def __init__(
        self, spec: Spec, folder: Location, device: torch.device, processes: int = 0
    ) -> None:
        assert spec.backbone is not None
        self._spec, self.preprocess = spec, Preprocessor(spec, device, processes=processes)
        with torch.random.fork_rng(devices=[]):
            self.encoder = Encoder(spec.backbone)
        self.encoder.load(folder)
        self.encoder.to(device).eval()

    def blocks_of(self, examples: Examples) -> list[Examples]:
        """Cut image files into batches, for loader processes to decode. Texts stay together, to be sorted by length."""
        return list(rebatch([examples], _IMAGES_AT_A_TIME)) if self._spec.encoded else [examples]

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
                parts.append(self.encoder(**self.preprocess(inputs)).float().cpu().numpy())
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


def _embed_shards(
    sources: Sequence[_Source],
    embedder: Embedder,
    progress: ProgressCallback = lambda done, total: None,
) -> None:
    """Store the features of all rows of these shards, in use or not, so that any split and any fold can share them.

    A shard holds only a few large photos, so the loader's processes decode ahead across shards.
    """
    blocks_left: deque[int] = deque()  # of its shard, after each block that has been read

    def read() -> Iterator[Raw]:
        for shards, record, _ in sources:
            blocks = embedder.blocks_of(read_whole(shards, record))
            blocks_left.extend(reversed(range(len(blocks))))
            yield from ((block, None) for block in blocks)

    notes, parts = (note for _, _, note in sources), []
    done, total = 0, sum(record["examples"] for _, record, _ in sources)
    for block, _ in embedder.preprocess.decoded(read()):
        features = embedder(block, lambda part, _: progress(min(done + part, total), total))  # noqa: B023
        parts.append({"x": features, "y": block["y"]})
        done += len(features)
        if not blocks_left.popleft():
            note, name = next(notes), f"{uuid.uuid4().hex[:12]}.tar"
            write_json(note, write_shard(note.parent, name, [join(parts)], 0))
            parts = []


def _in_groups(sources: Sequence[_Source], at_once: int) -> list[Sequence[_Source]]:
    """Group the shards for so many embedders. Each group starts the loader's processes anew."""
    examples = sum(record["examples"] for _, record, _ in sources)
    rounds = math.ceil(examples / _GROUP_EXAMPLES / at_once)
    groups = min(len(sources), rounds * at_once)
    return [sources[index::groups] for index in range(groups)]


def _devices(scaling: ScalingConfig) -> list[torch.device]:
    """A GPU for each worker, as far as there are any. One CPU device already uses all cores."""
    gpus = 0 if scaling.device == "cpu" else min(scaling.workers, torch.cuda.device_count())
    return [torch.device("cuda", index) for index in range(gpus)] or [torch.device("cpu")]


@dataclass
class _NodeEmbedder:
    """Embeds groups of shards on a cluster's worker, where it loads the backbone once."""

    spec: Spec
    weights: Location
    config: Config

    @cached_property
    def _embedder(self) -> Embedder:
        device = _devices(self.config.scaling)[0]
        return Embedder(self.spec, self.weights, device, self.config.data.loader_threads)

    def __call__(self, sources: Sequence[_Source]) -> None:
        _embed_shards(sources, self._embedder)


def _embed_here(
    due: Sequence[_Source], embedders: Sequence[Embedder], progress: ProgressCallback
) -> None:
    """Each embedder takes a group of shards at a time. The first works in this thread, so that Ctrl-C reaches it."""
    groups = _in_groups(due, len(embedders))
    sizes = [sum(record["examples"] for _, record, _ in group) for group in groups]

    def report(start: int, stop: int, part: int, whole: int) -> None:
        progress(sum(sizes[:start]) + sum(sizes[start:stop]) * part // whole, sum(sizes))

    with ThreadPoolExecutor(len(embedders)) as pool:
        for start, stop in chunks(0, len(groups), len(embedders)):
            others = pool.map(_embed_shards, groups[start + 1 : stop], embedders[1:])
            _embed_shards(groups[start], embedders[0], partial(report, start, stop))
            list(others)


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
        groups = _in_groups(due, config.scaling.workers)
        for done, _ in enumerate(spread(_NodeEmbedder(spec, weights, config), groups), 1):
            progress(done, len(groups))
    elif due:
        processes, devices = config.data.loader_threads, _devices(config.scaling)
        _embed_here(
            due, [Embedder(spec, weights, device, processes) for device in devices], progress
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
