"""The checkpoint format (docs/formats.md)."""

import re
from typing import Any, TypedDict, cast

from torch import Tensor

from swag_dist.errors import FormatError
from swag_dist.store.arrow import read_tensors
from swag_dist.store.documents import FileRecord, Format
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.store.snapshot import Manifest

FORMAT = Format("checkpoint", 2)


class TrainingState(TypedDict):
    """How far training is. Data order, schedule and random numbers all follow from the step."""

    step: int
    steps: int
    data: str  # the fingerprint of the training examples
    loss_sum: float  # over the steps of an unfinished epoch
    seconds: float
    history: list[dict[str, float]]
    diagnostics: dict[str, Any] | None  # once training is over


class Checkpoint(TrainingState):
    """`step-N.json`: how far training is, and the files that hold its tensors."""

    states: list[FileRecord]  # model and optimiser, for each chain; one before the fork
    snapshot: Manifest | None  # its files are in the run's posterior folder


def file_name(step: int) -> str:
    return f"step-{step:09d}.json"


def newest_first(folder: Location) -> list[Location]:
    return [folder / n for n in reversed(folder.children()) if re.fullmatch(r"step-\d+\.json", n)]


def read_checkpoint(file: Location) -> Checkpoint:
    return cast(Checkpoint, FORMAT.read(file))


def read_last(folder: Location) -> Checkpoint:
    files = newest_first(folder)
    if not files:
        raise FormatError(f"{folder} holds no checkpoint.")
    return read_checkpoint(files[0])


def is_finished(folder: Location) -> bool:
    """Whether training is over, and its last checkpoint is readable and published."""
    try:
        last = read_last(folder)
    except FormatError:
        return False
    published = read_if_present(RunFolder(folder.parent).history, [])
    return last["step"] == last["steps"] and len(published) == len(last["history"])


def read_state(
    folder: Location, checkpoint: Checkpoint, chain: int
) -> dict[str, dict[str, Tensor]]:
    """Return a chain's tensors, under `model` and `optimizer`."""
    state: dict[str, dict[str, Tensor]] = {"model": {}, "optimizer": {}}
    record = checkpoint["states"][chain % len(checkpoint["states"])]
    for path, tensor in read_tensors(folder, record).items():
        kind, _, name = path.partition("/")
        state[kind][name] = tensor
    return state


def copy_states(checkpoint: Checkpoint, source: Location, target: Location) -> None:
    """Copy a checkpoint, without the files of its snapshot."""
    for record in checkpoint["states"]:
        (source / record["path"]).copy_to(target / record["path"])
    FORMAT.write(target / file_name(checkpoint["step"]), checkpoint)
