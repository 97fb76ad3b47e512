"""The checkpoint format (docs/reference/formats.md)."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NotRequired, TypedDict, cast

from swag_dist.core.posterior.shards import Stored
from swag_dist.core.store import snapshot
from swag_dist.core.store.documents import Format, locate, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.core.store.snapshot import Manifest
from swag_dist.core.store.tensors import TensorsRecord, files_in, read_parts
from swag_dist.errors import FormatError

FORMAT = Format("checkpoint", 3)
_DELETING_THREADS = 8


class Window(TypedDict):
    """The iterates of some epochs, as one candidate for the posterior."""

    epoch: int  # its last. Window 0 is the initial weights.
    nll: float  # of its mean, on held-out examples
    by_chain: list[float]  # of those chains that have any


class TrainingState(TypedDict):
    """How far training is. Data order, schedule and random numbers all follow from the step."""

    step: int
    steps: int
    data: str  # the fingerprint of the training examples
    loss_sum: float  # over the steps of an unfinished epoch
    term_sums: NotRequired[dict[str, float]]  # the same for the loss's named terms
    seconds: float
    history: list[dict[str, float]]
    diagnostics: dict[str, Any] | None  # once training is over
    windows: NotRequired[list[Window]]  # so far, with `train.stop_early`
    is_best: NotRequired[bool]  # the best of those ends here


class Checkpoint(TrainingState):
    """`step-N.json`: how far training is, and the files that hold its tensors."""

    states: list[TensorsRecord]  # model and optimiser, for each chain; one before the fork
    # Their frozen weights, until there is a snapshot. These are the files that it will name, in the posterior's folder.
    base: NotRequired[list[TensorsRecord]]
    frozen: NotRequired[list[TensorsRecord]]  # frozen weights that lie beside the states instead
    snapshot: Manifest | None  # its files are in the run's posterior folder
    best: NotRequired["Checkpoint"]  # the files of the best window, until training is over


def file_name(step: int) -> str:
    """The name of the checkpoint of a step."""
    return f"step-{step:09d}.json"


def newest_first(folder: Location) -> list[Location]:
    """List a folder's checkpoints, from the newest to the oldest."""
    return [folder / n for n in reversed(folder.children()) if re.fullmatch(r"step-\d+\.json", n)]


def read_checkpoint(file: Location) -> Checkpoint:
    """Read and verify a checkpoint's JSON file."""
    return cast(Checkpoint, FORMAT.read(file))


def read_last(folder: Location) -> Checkpoint:
    """Read a folder's newest checkpoint, or raise if it has none."""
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


def state_files(checkpoint: Checkpoint) -> list[TensorsRecord]:
    """List a checkpoint's files that are in the folder of checkpoints."""
    return files_in(*checkpoint["states"], *checkpoint.get("frozen", ()))


def read_state(
    folder: Location, checkpoint: Checkpoint, chain: int
) -> dict[str, dict[str, Stored]]:
    """Return a chain's tensors, under `model` and `optimizer`."""
    state: dict[str, dict[str, Stored]] = {"model": {}, "optimizer": {}}
    if manifest := checkpoint["snapshot"]:
        frozen = manifest["chains"][chain].get("frozen")
        state["model"] = read_parts(RunFolder(folder.parent).posterior, frozen)
    elif base := checkpoint.get("base"):
        state["model"] = read_parts(RunFolder(folder.parent).posterior, base[chain % len(base)])
    lists = (checkpoint["states"], checkpoint.get("frozen"))
    for path, tensor in read_parts(
        folder, *(records[chain % len(records)] for records in lists if records)
    ).items():
        kind, _, name = path.partition("/")
        state[kind][name] = tensor
    return state


def base_files(checkpoint: Checkpoint) -> list[TensorsRecord]:
    """List its files that are in the posterior's folder, but in no snapshot yet."""
    return list({file["path"]: file for file in files_in(*checkpoint.get("base", ()))}.values())


def copy_states(
    checkpoint: Checkpoint, source: RunFolder | Location, target: RunFolder | Location
) -> None:
    """Copy a checkpoint, without the files of its snapshot. Each side is a run, or one folder that holds it all."""

    def folders(side: RunFolder | Location) -> tuple[Location, Location]:
        return (side.checkpoints, side.posterior) if isinstance(side, RunFolder) else (side, side)

    lists = state_files(checkpoint), base_files(checkpoint)
    for records, here, there in zip(lists, folders(source), folders(target), strict=True):
        for record in records:
            locate(here, record["path"]).copy_to(locate(there, record["path"]))
    FORMAT.write(folders(target)[0] / file_name(checkpoint["step"]), checkpoint)


def with_best(checkpoint: Checkpoint, before: Checkpoint | None) -> Checkpoint:
    """Make a checkpoint keep naming the best window's files. The last checkpoint has them in place of its own."""
    best = checkpoint if checkpoint.get("is_best") else before and before.get("best")
    if not best:
        return checkpoint
    files = {
        key: value
        for key, value in best.items()
        if key in ("states", "base", "frozen", "snapshot", "diagnostics")
    }
    is_last = checkpoint["step"] == checkpoint["steps"]
    return cast(Checkpoint, {**checkpoint, **(files if is_last else {"best": files})})


def best_window(windows: Sequence[Window]) -> int:
    """Return the index of the window with the lowest NLL."""
    return min(range(len(windows)), key=lambda index: windows[index]["nll"])


def publish(run: RunFolder, checkpoint: Checkpoint) -> None:
    """Make a checkpoint the run's posterior and history."""
    if manifest := checkpoint["snapshot"]:
        snapshot.FORMAT.write(run.posterior / snapshot.MANIFEST, manifest)
    else:
        (run.posterior / snapshot.MANIFEST).delete()
    write_json(run.history, checkpoint["history"], durable=False)


def _with_best(checkpoints: Sequence[Checkpoint]) -> list[Checkpoint]:
    return [
        *checkpoints,
        *(checkpoint["best"] for checkpoint in checkpoints if "best" in checkpoint),
    ]


def _named(run: RunFolder, checkpoints: Sequence[Checkpoint]) -> list[Location]:
    """Their files, the JSON ones first."""
    files = [run.checkpoints / file_name(checkpoint["step"]) for checkpoint in checkpoints]
    for kept_checkpoint in _with_best(checkpoints):
        files += [locate(run.checkpoints, file["path"]) for file in state_files(kept_checkpoint)]
        files += [locate(run.posterior, file["path"]) for file in base_files(kept_checkpoint)]
        if manifest := kept_checkpoint["snapshot"]:
            files += [locate(run.posterior, file["path"]) for file in snapshot.files_of(manifest)]
    return files


def delete_dropped(
    run: RunFolder, before: Sequence[Checkpoint], kept: Sequence[Checkpoint]
) -> None:
    """Delete what only the checkpoints `before` name. No folder is listed, so others may be writing."""
    needed = set(_named(run, kept))
    dropped = [file for file in dict.fromkeys(_named(run, before)) if file not in needed]
    with ThreadPoolExecutor(_DELETING_THREADS) as pool:
        for are_json in (True, False):  # a checkpoint goes before the files that it names
            list(
                pool.map(
                    Location.delete,
                    [
                        step_file
                        for step_file in dropped
                        if step_file.name.endswith(".json") == are_json
                    ],
                )
            )


def delete_unnamed(run: RunFolder, kept: Sequence[Checkpoint]) -> None:
    """Delete all that no kept checkpoint names. Nobody may be writing meanwhile."""
    needed = set(_named(run, kept))
    for name in reversed(run.checkpoints.children()):  # a JSON file goes before its states
        if name.startswith(("step-", "state-", "frozen-")) and run.checkpoints / name not in needed:
            (run.checkpoints / name).delete()
    snapshot.delete_unnamed(
        run.posterior,
        [checkpoint["snapshot"] for checkpoint in _with_best(kept) if checkpoint["snapshot"]],
        [file for checkpoint in _with_best(kept) for file in base_files(checkpoint)],
    )
