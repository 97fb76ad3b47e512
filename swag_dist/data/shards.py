"""WebDataset shards: tar files in which neighbouring entries with one key form a sample.

Arrays are stored in blocks (`000007.x.npy`, `000007.y.npy`), since a tar entry for each small
example would decode far slower than a network trains. Images are one `.jpg` or `.png` and one
`.cls` to a key. The tar is read here, not by the webdataset package, whose reader runs `pipe:`
commands, unpickles, merges keys with dots in them and ends silently at a bad header.
"""

import base64
import io
import tarfile
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from swag_dist.data.index import Examples, ShardRecord, Shards, Spec, count, join, select
from swag_dist.errors import FormatError
from swag_dist.store.documents import check_content, locate, write_recorded
from swag_dist.store.location import Location

IMAGE_SUFFIXES = ("jpg", "jpeg", "png", "webp", "bmp", "gif", "tif", "tiff")
_PICKLES = ("pyd", "pkl", "pickle", "pth", "pt")
_BLOCK_MARK = ".y.npy"


def _entries(examples: Examples, first_key: int) -> Iterator[tuple[str, bytes]]:
    if "x" in examples and examples["x"].dtype == object:
        for key, (image, label) in enumerate(
            zip(examples["x"], examples["y"], strict=True), first_key
        ):
            yield f"{key:09d}.{'jpg' if image.startswith(bytes([255, 216])) else 'png'}", image
            yield f"{key:09d}.cls", b"%d" % label
        return
    for name, values in examples.items():
        content = io.BytesIO()
        np.save(content, values, allow_pickle=False)
        yield f"{first_key:09d}.{name}.npy", content.getvalue()


def write_shard(folder: Location, path: str, blocks: Iterable[Examples], first: int) -> ShardRecord:
    """Write blocks of examples, whose keys count from `first`. The bytes are reproducible."""
    blocks = list(blocks)

    def produce(sink: Any) -> None:
        with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as tar:
            key = first
            for block in blocks:
                for name, content in _entries(block, key):
                    info = tarfile.TarInfo(name)
                    info.size = len(content)
                    tar.addfile(info, io.BytesIO(content))
                key += count(block)

    record = write_recorded(folder, path, produce, durable=False)
    return cast(ShardRecord, {**record, "examples": sum(map(count, blocks))})


def _members(file: Location, content: bytes) -> Iterator[tuple[str, bytes]]:
    try:
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            for member in tar:
                hidden = member.name.rpartition("/")[2].startswith(".")
                if member.isreg() and not hidden and (entry := tar.extractfile(member)):
                    yield member.name, entry.read()
            # tarfile takes a cut or bad header for the end, so look for the real end marker.
            assert tar.fileobj is not None
            tar.fileobj.seek(tar.offset)
            if tar.fileobj.read(1024) != bytes(1024):
                raise tarfile.ReadError("it has no end marker")
    except (tarfile.TarError, EOFError, OSError) as error:
        reason = str(error).splitlines()[0].rstrip(":")
        raise FormatError(f"{file} is cut, damaged or not a tar file: {reason}.") from None


def _array(file: Location, name: str, content: bytes) -> NDArray[Any]:
    try:
        values: NDArray[Any] = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise FormatError(f"{name} in {file} isn't a plain NumPy array: {error}") from None
    return values


def parse_shard(file: Location, content: bytes) -> tuple[Examples, list[str]]:
    """Return a shard's examples, and their keys if it holds them one to a sample."""
    members = list(_members(file, content))
    for name, _ in members:
        if name.rpartition(".")[2].lower() in _PICKLES:
            raise FormatError(f"{name} in {file} is a pickle, which could run code. None is read.")
    blocks = any(name.endswith(_BLOCK_MARK) for name, _ in members)
    blocks &= not any(name.lower().endswith(".cls") for name, _ in members)
    samples: dict[str, dict[str, bytes]] = {}
    for name, entry in members:
        key, _, field = name.removesuffix(".npy").partition(".") if blocks else name.rpartition(".")
        field = field if blocks else field.lower()
        if field in samples.setdefault(key, {}):
            raise FormatError(f"{file} holds {name} twice.")
        samples[key][field] = entry
    if not samples:
        raise FormatError(f"{file} holds no examples.")
    if blocks:
        return join(
            [
                {
                    field: _array(file, f"{key}.{field}.npy", entry)
                    for field, entry in sample.items()
                }
                for key, sample in samples.items()
            ]
        ), []
    return _single_examples(file, samples), list(samples)


def _single_examples(file: Location, samples: Mapping[str, Mapping[str, bytes]]) -> Examples:
    inputs: list[Any] = []
    labels = []
    for key, sample in samples.items():
        found = [field for field in sample if field in (*IMAGE_SUFFIXES, "npy")]
        if len(found) != 1 or "cls" not in sample:
            raise FormatError(
                f"Sample {key!r} in {file} has {', '.join(sample)}. "
                "Each needs one .cls, and one .jpg, .png or .npy."
            )
        label = sample["cls"].strip()
        if not label.isdigit() or len(label) > 6:
            raise FormatError(f"{key}.cls in {file} should be a class number, not {label[:20]!r}.")
        labels.append(int(label))
        entry = sample[found[0]]
        inputs.append(_array(file, f"{key}.npy", entry) if found == ["npy"] else entry)
        if np.shape(inputs[-1]) != np.shape(inputs[0]):
            raise FormatError(f"Sample {key!r} in {file} differs in kind or shape from the first.")
    x = np.array(inputs, dtype=object) if isinstance(inputs[0], bytes) else np.stack(inputs)
    return {"x": x, "y": np.array(labels, dtype=np.int64)}


def fetch(file: Location) -> bytes:
    try:
        return file.read_bytes()
    except FileNotFoundError:
        raise FormatError(f"{file} is missing.") from None


def kept_rows(record: ShardRecord, total: int) -> NDArray[np.bool_]:
    if "keep" not in record:
        return np.ones(total, dtype=bool)
    bits = np.frombuffer(base64.b64decode(record["keep"]), np.uint8)
    return np.unpackbits(bits, count=total).astype(bool)


def keeping(record: ShardRecord, rows: NDArray[np.bool_]) -> ShardRecord:
    """The record of the same file with only these rows in use."""
    narrowed: ShardRecord = {**record, "examples": int(rows.sum())}
    if not rows.all():
        narrowed["keep"] = base64.b64encode(np.packbits(rows).tobytes()).decode()
    return narrowed


def read_whole(shards: Shards, record: ShardRecord) -> Examples:
    """Verify a shard and return all that it stores."""
    file = locate(shards.root, record["path"])
    content = fetch(file)
    check_content(file, record["bytes"], record["crc32"], content)
    return parse_shard(file, content)[0]


def read_shard(shards: Shards, record: ShardRecord, spec: Spec) -> Examples:
    """Verify a shard and return the examples in use."""
    examples = read_whole(shards, record)
    if "keep" in record:
        examples = select(examples, kept_rows(record, count(examples)))
    if count(examples) != record["examples"] or set(examples) != {*spec.inputs, "y"}:
        raise FormatError(f"{shards.root / record['path']} doesn't hold what its index says.")
    if shards.labels is not None:
        examples["y"] = np.array(shards.labels)[examples["y"]]
    return examples
