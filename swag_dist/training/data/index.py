"""The index of a data set (docs/reference/formats.md): what an example is, and which shards hold them."""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.core.store.documents import (
    FileRecord,
    Format,
    check_content,
    interpreting,
    locate,
    write_recorded,
)
from swag_dist.core.store.location import Location
from swag_dist.errors import FormatError
from swag_dist.gc_pause import gc_paused
from swag_dist.keys import tag
from swag_dist.training.data.examples import Keys
from swag_dist.training.data.kinds import read_spec
from swag_dist.training.data.samples import SampleFields
from swag_dist.training.data.shards import METADATA, Shards, fetch
from swag_dist.training.data.spec import Spec

FORMAT = Format("data", 4)
INDEX = "index.json"


def write_keys(folder: Location, name: str, keys: NDArray[Any]) -> FileRecord:
    """Write an array of keys or metadata beside an index, and return its record."""
    return write_recorded(folder, name, partial(np.save, arr=keys), durable=False)


def _read(folder: Location, record: FileRecord) -> bytes:
    file = locate(folder, record["path"])
    check_content(file, record["bytes"], record["crc32"], content := fetch(file))
    return content


def read_keys(folder: Location, record: FileRecord) -> Keys:
    """Read and verify an array that `write_keys` wrote."""
    content = _read(folder, record)
    with gc_paused():
        keys: Keys = np.load(io.BytesIO(content))
    return keys


def _read_files(folder: Location, record: FileRecord) -> list[tuple[str, int]]:
    return [(name, examples) for name, examples in json.loads(_read(folder, record))]


class Inheritance(BaseModel):
    """What a run's data takes over from the weights that it starts from."""

    validates_on_test: bool = False  # they may have seen the validation set, so it is replaced
    preparation: dict[str, Any] = {}  # the fields of the spec that they were trained with


@dataclass(frozen=True)
class Dataset:
    """A data set's shards by split, with its spec.

    The splits are `train`, and where there are any examples `validation`, `test` and `ood`.
    """

    spec: Spec
    splits: dict[str, Shards]
    warnings: Sequence[str] = ()  # what looked wrong when the data was packed or indexed
    remarks: Sequence[str] = ()  # how it was split, where that wasn't at random
    seen: Callable[[], Keys] | None = None  # reads the keys of the training examples and groups
    inherited: Keys | None = field(default=None, compare=False)  # those of the starting weights
    inheritance: Inheritance = field(default_factory=Inheritance)
    allows_folds: bool = True  # False if its examples' groups and times aren't recorded
    finds_duplicates: bool = True  # False with --random-split, so that folds don't look for them
    given: Sequence[str] = ()  # the held-out splits that came apart from the training data
    # With folds, the examples that each chain trains on. `validation` then has all that are scored.
    chains: Sequence[Shards] = ()
    # With a backbone: where its weights are, and the same examples in their other form.
    backbone_folder: Location | None = None
    raw: "Dataset | None" = None
    features: "Dataset | None" = None
    # Reads the user's files, each with its number of examples. The note `rows` counts through them.
    files: Callable[[], Sequence[tuple[str, int]]] | None = field(default=None, compare=False)

    @property
    def epoch_examples(self) -> int:
        """The examples of an epoch. All chains take the same steps, so the one with the fewest decides."""
        return min(split.examples for split in self.chains or [self.splits["train"]])

    def of_chain(self, chain: int) -> "Dataset":
        """What a chain trains on, and the examples, if any, that it is scored on."""
        if not self.chains:
            return self
        splits, scored = {"train": self.chains[chain]}, self.splits["validation"]
        if (in_fold := scored.metadata["folds"] == chain).any():
            splits["validation"] = scored.only(in_fold)
        return replace(self, splits=splits, chains=())

    @classmethod
    def open(cls, folder: Location, roots: dict[str, Location] | None = None) -> "Dataset":
        """Open a data set by its index. `roots` says where each split's shards are, if not beside that."""
        file = folder / INDEX
        body = FORMAT.read(file)
        with interpreting(file):
            return cls(
                read_spec(body["spec"]),
                {
                    name: Shards(
                        roots[name] if roots else folder,
                        split["shards"],
                        split["labels"],
                        SampleFields.model_validate(split["fields"]),
                        {key: read_keys(folder, split[key]) for key in METADATA if key in split},
                    )
                    for name, split in body["splits"].items()
                },
                body["warnings"],
                body["remarks"],
                partial(read_keys, folder, body["seen"]) if "seen" in body else None,
                allows_folds=body.get("allows_folds", True),
                finds_duplicates=body["finds_duplicates"],
                given=body["given"],
                files=partial(_read_files, folder, body["files"]) if "files" in body else None,
            )

    def write_index(self, folder: Location) -> None:
        splits = {name: shards.described() for name, shards in self.splits.items()}
        for name, shards in self.splits.items():
            for key, values in shards.metadata.items():
                splits[name][key] = write_keys(folder, f"{name}-{key}.npy", values)
        body: dict[str, Any] = {"spec": self.spec.model_dump(), "splits": splits}
        body |= {"warnings": list(self.warnings), "remarks": list(self.remarks)}
        body |= {"finds_duplicates": self.finds_duplicates, "given": list(self.given)}
        body["allows_folds"] = self.allows_folds
        if self.seen:
            body["seen"] = write_keys(folder, "seen.npy", self.seen())
        if self.files:
            content = json.dumps(self.files()).encode()
            body["files"] = write_recorded(
                folder, "files.json", lambda sink: sink.write(content), durable=False
            )
        FORMAT.write(folder / INDEX, body)

    def check_present(self) -> None:
        """Name a missing or cut shard now. Checksums are compared whenever a shard is read."""
        for shards in self.splits.values():
            for record in shards.records:
                file = shards.root / record["path"]
                size = file.size()
                if size is None:
                    raise FormatError(f"{file} is missing.")
                if size != record["bytes"]:
                    raise FormatError(
                        f"{file} is cut or altered: it has {size:,} of {record['bytes']:,} bytes."
                    )


def fingerprint(dataset: Dataset) -> str:
    """Return a tag that changes when the training examples do. Features round differently, so what made them
    counts.
    """
    train, backbone = (dataset.raw or dataset).splits["train"], dataset.spec.raw.backbone
    return tag(
        train.records, *train.weights_tag, *([backbone.weights["crc32"]] if backbone else [])
    )
