"""The index of a data set (docs/formats.md): what an example is, and which shards hold them."""

import io
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, Literal, NotRequired

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from swag_dist.errors import FormatError
from swag_dist.keys import tag
from swag_dist.store.data import FORMAT
from swag_dist.store.data import INDEX as INDEX
from swag_dist.store.documents import (
    FileRecord,
    check_content,
    interpreting,
    locate,
    write_recorded,
)
from swag_dist.store.location import Location

IGNORED = -1  # the class of a pixel without a label, or of a token that isn't scored

# Examples by field, as stored: `x` is the input and `y` the target. An encoded image is `bytes`.
Examples = dict[str, NDArray[Any]]
Keys = NDArray[np.uint64]  # hashes, which are equal for the same example or the same group


class Column(BaseModel):
    """One stored input of a table. A column with gaps, or of dates, gives several of one name."""

    name: str
    categories: list[str] | None = None  # the stored value is a position in this list, or −1
    pooled: list[str] | None = None  # the keys of rare categories. If None, new ones are refused.
    part: str = "value"  # or `gap`, which marks gaps, or a date's turn such as `week_sin`
    fill: float | None = None  # the value of a gap. If None, gaps are refused.
    knots: list[float] = []  # some quantiles
    unit: str = ""
    is_date: bool = False
    date_order: str | None = None
    is_time: bool = False  # a number that grows as dates do, such as a year
    latest: float | None = None  # the model gets this for any later time, as no trend goes on

    @cached_property
    def pooled_keys(self) -> frozenset[str]:
        return frozenset(self.pooled or ())


class TableForm(BaseModel):
    """How the packed table was saved, which is the best guess for the tables to predict."""

    encoding: str
    delimiter: str = ""
    decimal: str | None = None  # its mark, if any number showed one
    headerless_columns: int | None
    groups: list[str] = []  # the columns whose rows were kept together
    time: str | None = None  # the column by which the latest rows were held out


class TextInput(BaseModel):
    """A column of text, and all that turning it into a Hugging Face model's inputs needs."""

    column: str
    name: str  # of the model
    tokenizer: str  # its JSON, compressed and in base64
    config: dict[str, Any]
    max_tokens: int
    # For a language model alone:
    vocabulary: int | None = None
    start_token: int | None = None  # what comes before each document
    end_token: int | None = None


class Field(BaseModel):
    """One input array, as it is stored."""

    dtype: str
    shape: list[int]  # of one example


class Spec(BaseModel):
    """What the examples are, and how they become a model's input. It is stored with each run."""

    model_config = ConfigDict(frozen=True)

    # features: a vector `x`. image: `x` with channels and space. fields: named inputs, untouched.
    kind: Literal["features", "image", "fields"]
    inputs: dict[str, Field]
    encoded: bool = False  # `x` is an image file, and decodes to its field's shape
    channels_last: bool = False  # `x` is stored as (height, width, channels)
    image_size: int | None = None  # an array is resized to this square
    levels: tuple[int, int] | None = None  # black and white in 16-bit files, if not 0 and 65,535
    center_crop: float = 1  # the share of an image file's shorter side that is used
    columns: list[Column] | None = None
    mean: list[float] = []  # for each feature or channel, over the training split
    std: list[float] = []  # 0 where it is constant there; the model then always gets 0
    low: list[float] = []  # the least value there, and the greatest
    high: list[float] = []
    repeats_by_chance: bool = False  # inputs have so few values that equal ones aren't copies
    target: str = "y"
    target_shape: list[int] = []
    classes: list[str] | None = None
    positive: int = 1  # of two classes, the one that precision and recall are about
    target_mean: float = 0
    target_std: float = 1
    target_means: list[float] = []  # of each number, where a target has several
    target_stds: list[float] = []
    log_target: bool = False  # the model predicts the logarithm, and those moments are of it
    tempered_mean: bool = (
        False  # a predictor of format 2 let the temperature move the target's mean
    )
    noise_std: float | None = None  # of the target, for a model that predicts no variance
    targets: list[str] | None = None  # a table's target columns
    target_units: list[str] = []
    labels: list[str] | None = None  # for `multilabel`, whose target marks each with 0 or 1
    ignored: int | None = None  # the value of unlabelled pixels in the files of masks
    table: TableForm | None = None
    text: TextInput | None = None

    @property
    def input_names(self) -> list[str]:
        """The columns that a table needs to be predicted from."""
        names = [self.text.column] if self.text else [column.name for column in self.columns or ()]
        return list(dict.fromkeys(names))

    @property
    def target_names(self) -> list[str]:
        return self.targets or [self.target]

    @property
    def has_masks(self) -> bool:
        return self.classes is not None and len(self.target_shape) == 2

    @property
    def is_language(self) -> bool:
        """Whether the target is each position's next token."""
        return self.text is not None and self.text.vocabulary is not None

    @property
    def has_many_targets(self) -> bool:
        return self.has_masks or self.is_language

    @property
    def predicts_classes(self) -> bool:
        return bool(self.classes or self.labels)

    @property
    def pixels(self) -> int:
        """For how many places of an example the model predicts: 1, except for masks and tokens."""
        return math.prod(self.target_shape) if self.has_many_targets else 1

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of one example as the model gets it. Empty for named inputs."""
        if self.kind == "fields":
            return tuple(self.inputs["x"].shape) if list(self.inputs) == ["x"] else ()
        if self.columns is not None:
            return (sum(len(c.categories) if c.categories else 1 for c in self.columns),)
        shape = self.inputs["x"].shape
        if self.kind == "features":
            return tuple(shape)
        if len(shape) == 2:
            shape = [1, *shape]
        elif self.channels_last:
            shape = [shape[-1], *shape[:-1]]
        return (shape[0], self.image_size, self.image_size) if self.image_size else tuple(shape)

    @property
    def example_bytes(self) -> int:
        """The memory of one stored example, once decoded."""
        fields = self.inputs.values()
        target = self.pixels * (2 if self.has_masks else 4 if self.is_language else 8)
        return target + sum(np.dtype(f.dtype).itemsize * int(np.prod(f.shape)) for f in fields)


class ShardRecord(FileRecord):
    """One tar file of a split."""

    examples: int  # those in use
    keep: NotRequired[str]  # which are in use, if not all: a bit for each, in base64


Label = int | float | str


class SampleFields(BaseModel):
    """Where a WebDataset sample has its input and its label, and what the labels mean."""

    model_config = ConfigDict(frozen=True)

    label: str | None = None  # as `data.label` and `data.input`
    input: str | None = None
    names: list[str] | None = None  # the classes, if labels are names and not numbers from 0
    numeric: bool = False  # labels are numbers to predict

    def targets(self, labels: Iterable[Label]) -> NDArray[Any]:
        if self.names is not None:
            positions = {name: position for position, name in enumerate(self.names)}
            labels = (positions[str(label)] for label in labels)
        return np.fromiter(labels, np.float64 if self.numeric else np.int64)


@dataclass(frozen=True)
class Shards:
    """One split: shards whose paths start from `root`."""

    root: Location
    records: list[ShardRecord]
    labels: list[int] | None = None  # each stored label's class, if they were renumbered
    fields: SampleFields = field(default_factory=SampleFields)
    groups: Keys | None = field(default=None, compare=False)  # of held-out examples, if related

    def described(self) -> dict[str, Any]:
        """Its entry in an index."""
        return {
            "examples": self.examples,
            "labels": self.labels,
            "fields": self.fields.model_dump(exclude_defaults=True),
            "shards": self.records,
        }

    @property
    def examples(self) -> int:
        return sum(record["examples"] for record in self.records)

    @property
    def independent(self) -> int:
        """The number of its examples, with each group counted as one."""
        return self.examples if self.groups is None else len(distinct(self.groups))


def distinct(keys: Keys) -> Keys:
    """Sorted. `np.unique` builds a hash table, which for millions takes ten times the time and memory."""
    ordered = np.sort(keys)
    return ordered.compress(np.append(True, ordered[1:] != ordered[:-1])[: len(keys)])


def write_keys(folder: Location, name: str, keys: Keys) -> FileRecord:
    return write_recorded(folder, name, partial(np.save, arr=keys), durable=False)


def read_keys(folder: Location, record: FileRecord) -> Keys:
    file = locate(folder, record["path"])
    if not file.exists():
        raise FormatError(f"{file} is missing.")
    check_content(file, record["bytes"], record["crc32"], content := file.read_bytes())
    keys: Keys = np.load(io.BytesIO(content))
    return keys


@dataclass(frozen=True)
class Dataset:
    """The splits are `train`, and where there are any examples `validation`, `test` and `ood`."""

    spec: Spec
    splits: dict[str, Shards]
    warnings: Sequence[str] = ()  # what looked wrong when the data was packed or indexed
    remarks: Sequence[str] = ()  # how it was split, where that wasn't at random
    seen: Callable[[], Keys] | None = None  # reads the keys of the training examples and groups
    inherited: Keys | None = field(
        default=None, compare=False
    )  # those that trained the first weights

    @classmethod
    def open(cls, folder: Location, roots: dict[str, Location] | None = None) -> "Dataset":
        """`roots` says where each split's shards are, if not beside the index."""
        file = folder / INDEX
        body = FORMAT.read(file)
        with interpreting(file):
            return cls(
                Spec.model_validate(body["spec"]),
                {
                    name: Shards(
                        roots[name] if roots else folder,
                        split["shards"],
                        split["labels"],
                        SampleFields.model_validate(split.get("fields", {})),
                        read_keys(folder, split["groups"]) if "groups" in split else None,
                    )
                    for name, split in body["splits"].items()
                },
                body.get("warnings", ()),
                body.get("remarks", ()),
                partial(read_keys, folder, body["seen"]) if "seen" in body else None,
            )

    def write_index(self, folder: Location) -> None:
        splits = {name: shards.described() for name, shards in self.splits.items()}
        for name, shards in self.splits.items():
            if shards.groups is not None:
                splits[name]["groups"] = write_keys(folder, f"{name}-groups.npy", shards.groups)
        body: dict[str, Any] = {"spec": self.spec.model_dump(), "splits": splits}
        body |= {"warnings": list(self.warnings), "remarks": list(self.remarks)}
        if self.seen:
            body["seen"] = write_keys(folder, "seen.npy", self.seen())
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
    """Changes when the training examples do."""
    return tag(dataset.splits["train"].records)


def count(examples: Examples) -> int:
    return len(next(iter(examples.values())))


def select(examples: Examples, rows: Any) -> Examples:
    return {name: values[rows] for name, values in examples.items()}


def join(parts: list[Examples]) -> Examples:
    if len(parts) == 1:
        return parts[0]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def rebatch(parts: Iterable[Examples], size: int) -> Iterator[Examples]:
    """Regroup examples in batches of `size`. The last may be short."""
    held: list[Examples] = []
    missing = size
    for part in parts:
        at, length = 0, count(part)
        while length - at >= missing:
            yield join([*held, select(part, slice(at, at + missing))])
            held, at, missing = [], at + missing, size
        if at < length:  # a remainder is copied, so that it doesn't keep the whole part alive
            held.append(select(part, np.arange(at, length)) if at else part)
            missing -= length - at
    if held:
        yield join(held)
