"""From the bytes of a WebDataset shard to examples.

The webdataset package lists the tar's files and groups them into samples. It is never given a URL,
and decodes nothing, so it can neither run a `pipe:` command nor unpickle.
"""

import io
import json
import math
import tarfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict

from swag_dist.core.store.location import Location
from swag_dist.errors import FormatError, listing, suggest
from swag_dist.gc_pause import gc_paused
from swag_dist.training.data.examples import Examples, join
from swag_dist.training.data.kinds.images.files import IMAGE_SUFFIXES, NamedImage

Sample = dict[str, bytes]  # each file's content, by its whole extension, such as `seg.png`

_INPUTS = (*IMAGE_SUFFIXES, "npy")
_PICKLES = ("pyd", "pkl", "pickle", "pth", "pt")
_TAR_ERRORS = (tarfile.TarError, EOFError, OSError)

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


def _damaged(file: Location, reason: object) -> FormatError:
    text = str(reason).splitlines()[0].partition(" @ ")[0].rstrip(":")
    return FormatError(f"{file} is cut, damaged or not a tar file: {text}.")


def check_whole(file: Location, content: bytes) -> None:
    """tarfile, and so webdataset, takes a cut or bad header for the end. Look for the real one."""
    try:
        with tarfile.open(fileobj=io.BytesIO(content)) as tar:
            links = [member.name for member in tar if member.islnk() or member.issym()]
            assert tar.fileobj is not None
            tar.fileobj.seek(tar.offset)
            rest = tar.fileobj.read(-1)  # to the end, where gzip's checksum is
            if len(rest) < 1024 or any(rest[:1024]):
                raise tarfile.ReadError("it has no end marker")
            if rest.count(0) < len(rest):
                raise tarfile.ReadError("it goes on after its end, as tars joined with cat do")
    except _TAR_ERRORS as error:
        raise _damaged(file, error) from None
    if examples := [name for name in links if _last(name) in _INPUTS]:
        raise FormatError(
            f"{examples[0]} in {file} is a link, which WebDataset skips. Make the tar with "
            "--dereference and --hard-dereference."
        )


def _is_visible(name: str) -> bool:
    return not name.rpartition("/")[2].startswith(".")


def _files(file: Location, content: bytes) -> Iterator[tuple[str, str, bytes]]:
    """Each file's key, extension and content."""
    # Imported here because it loads torch, which `pack` has no use for.
    from webdataset.tariterators import group_by_keys, tar_file_expander

    source = {"url": str(file), "stream": io.BytesIO(content)}
    entries = tar_file_expander([source], select_files=_is_visible)
    try:
        for sample in group_by_keys(entries, lcase=False):
            for field, entry in sample.items():
                if isinstance(entry, bytes):
                    yield sample["__key__"], field, entry
    except _TAR_ERRORS as error:
        raise _damaged(file, error.args[0]) from None
    except ValueError as error:
        name = str(error.args[0]).partition(": duplicate")[0]
        raise FormatError(f"{file} holds {name} twice.") from None


def _last(field: str) -> str:
    return field.rpartition(".")[2].lower()


def _grouped(file: Location, files: Sequence[tuple[str, str, bytes]]) -> dict[str, Sample]:
    """The files of one key needn't be neighbours."""
    samples: dict[str, Sample] = {}
    for key, field, entry in files:
        if field in samples.setdefault(key, {}):
            raise FormatError(f"{file} holds {key}.{field} twice.")
        samples[key][field] = entry
    return samples


def _samples(
    file: Location, files: Sequence[tuple[str, str, bytes]], fields: SampleFields
) -> dict[str, Sample]:
    """WebDataset's key ends at the first dot, which makes one sample of `img.1.jpg`, `img.2.jpg`.

    They are taken apart again if each image has a `.cls` of its own, such as `img.1.cls`.
    """
    by_stem = [(f"{key}.{field}".rpartition(".")[0], _last(field), e) for key, field, e in files]
    images = {stem for stem, extension, _ in by_stem if extension in _INPUTS}
    labelled = {stem for stem, extension, _ in by_stem if extension == "cls"}
    if images <= labelled and not (fields.label or fields.input):
        return _grouped(file, by_stem)
    return _grouped(file, [(key, field.lower(), entry) for key, field, entry in files])


def _array(where: str, content: bytes) -> NDArray[Any]:
    try:
        with gc_paused():
            values: NDArray[Any] = np.lib.format.read_array(io.BytesIO(content), allow_pickle=False)
    except (ValueError, EOFError, MemoryError) as error:
        raise FormatError(f"{where} isn't a plain NumPy array: {error}") from None
    return values


def parse_shard(file: Location, content: bytes, fields: SampleFields) -> tuple[Examples, list[str]]:
    """Return a shard's examples, and their keys if it holds them one to a sample.

    `y` then holds each label as it was written, which `SampleFields.targets` translates.
    """
    files = list(_files(file, content))
    for key, field, _ in files:
        if _last(field) in _PICKLES:
            raise FormatError(
                f"{key}.{field} in {file} is a pickle, which could run code. None is read."
            )
    extensions = {field for _, field, _ in files}
    has_labels = fields.label or any(_last(field) == "cls" for field in extensions)
    if "y.npy" not in extensions or has_labels:
        return _single_examples(file, _samples(file, files, fields), fields)
    blocks = [
        {
            name.removesuffix(".npy"): _array(f"{key}.{name} in {file}", e)
            for name, e in entries.items()
        }
        for key, entries in _grouped(file, files).items()
    ]
    return join(blocks), []


def _named(sample: Sample, name: str) -> list[str]:
    """The field of this name or, failing that, those whose extensions end in it."""
    return [name] if name in sample else [field for field in sample if field.endswith(f".{name}")]


def _label_place(sample: Sample, label: str) -> tuple[str, list[str]] | None:
    """Split a path such as `meta.json.labels.0` into a field and the keys inside it."""
    parts = label.split(".")
    for length in range(len(parts), 0, -1):
        if len(found := _named(sample, ".".join(parts[:length]).lower())) == 1:
            return found[0], parts[length:]
    return None


def _input_fields(sample: Sample, fields: SampleFields, label_field: str | None) -> list[str]:
    if fields.input:
        return [field for field in _named(sample, fields.input.lower()) if _last(field) in _INPUTS]
    found = [field for field in sample if _last(field) in _INPUTS and field != label_field]
    return [field for field in found if "." not in field] or found


def _is_labelled(sample: Sample, place: tuple[str, list[str]] | None) -> bool:
    """A stray `stats.json` has the label's extension, but not the label."""
    try:
        return place is not None and _label("", sample, *place) is not None
    except FormatError:
        return False


def _single_examples(
    file: Location, samples: Mapping[str, Sample], fields: SampleFields
) -> tuple[Examples, list[str]]:
    inputs: list[Any] = []
    labels, keys, label = [], [], fields.label or "cls"
    for key, sample in samples.items():
        place = _label_place(sample, label)
        found = _input_fields(sample, fields, place[0] if place else None)
        if not any(_last(field) in _INPUTS for field in sample) and not _is_labelled(sample, place):
            continue  # a stray file, such as a README
        several_labels = not fields.label and sum(_last(field) == "cls" for field in sample) > 1
        if len(found) != 1 or place is None or several_labels:
            raise FormatError(
                f"Sample {key!r} in {file} has {', '.join(sample)}. Each needs one .{label}, and "
                f"one .{fields.input or 'jpg, .png or .npy'}. If they are named otherwise, set "
                "data.label (such as json.label) or data.input (such as left.png)."
            )
        labels.append(_label(f"{key}.{place[0]} in {file}", sample, *place))
        entry, where = sample[found[0]], f"{key}.{found[0]} in {file}"
        is_array = _last(found[0]) == "npy"
        inputs.append(_array(where, entry) if is_array else NamedImage(entry, where))
        keys.append(key)
        if getattr(inputs[-1], "shape", None) != getattr(inputs[0], "shape", None):
            raise FormatError(f"Sample {key!r} in {file} differs in kind or shape from the first.")
    if not inputs:
        raise FormatError(f"{file} holds no examples: none of its files is an image or an .npy.")
    x = np.fromiter(inputs, object) if isinstance(inputs[0], bytes) else np.stack(inputs)
    return {"x": x, "y": np.fromiter(labels, object)}, keys


def _label(where: str, sample: Sample, field: str, path: Sequence[str]) -> Label:
    value: Any
    try:
        if _last(field) == "npy":
            value = _array(where, sample[field]).squeeze().tolist()
        elif _last(field) == "json":
            value = json.loads(sample[field])
        else:
            value = sample[field].decode("utf-8-sig")
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{where} can't be read as a label: {error}.") from None
    for key in path:
        if isinstance(value, list):
            value = {str(position): item for position, item in enumerate(value)}
        if not isinstance(value, dict) or key not in value:
            known = list(value) if isinstance(value, dict) else []
            has = f" It has {listing(known)}.{suggest(key, known)}" if known else ""
            raise FormatError(f"{where} has no {key!r}, which data.label names.{has}")
        value = value[key]
    if isinstance(value, bool | str):
        value = _number_or_name(str(value).strip())
    is_number = isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
    if not is_number and not (isinstance(value, str) and value):
        raise FormatError(
            f"The label of {where} should be a class's number or name, or a number to predict, "
            f"not {repr(value)[:60]}. data.label says where it is, such as json.label."
        )
    label: Label = value
    return label


def _number_or_name(text: str) -> Label:
    if text.isascii() and "_" not in text:
        for kind in (int, float):
            try:
                return kind(text)
            except ValueError:
                continue
    return text
