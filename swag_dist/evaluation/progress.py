"""Keeps each method's results as it finishes, so that a restarted job doesn't repeat them."""

import zlib
from typing import Any

from pydantic import Field
from torch import Tensor

from swag_dist import __version__
from swag_dist.config.stored import OPERATIONAL, settings_of
from swag_dist.data.run_data import RunData
from swag_dist.errors import FormatError
from swag_dist.keys import tag
from swag_dist.store.arrow import map_file, read_tensors, write_tensors
from swag_dist.store.documents import Format, write_json
from swag_dist.store.location import Location
from swag_dist.store.predictor import File, MethodRecord, Record, posterior_tag
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.store.snapshot import Snapshot

_FORMAT = Format("method-result", 1)


class MethodResult(Record):
    """All that the results and the predictor need from one method."""

    metrics: dict[str, dict[str, Any]]  # by split
    # Its entries in the tables of `results.json` that have one for each method, by table.
    entries: dict[str, dict[str, Any]]
    curves: dict[str, dict[str, list[dict[str, Any]]]] = Field(default_factory=dict)
    diagnostics: dict[str, float] = Field(default_factory=dict)
    warnings: list[str] = Field(default_factory=list)  # shown if it is the default
    advice: list[str] = Field(default_factory=list)
    keeps_draws: bool = True
    objective: float | None = None  # of its calibration, if it has one
    predictor: MethodRecord | None
    losses: File = None  # each example's NLL: `judged` for the verdict, `fit` for the default


def start_evaluation(run: RunFolder, data: RunData) -> None:
    """Empty the pending folder, unless it holds a part of this very evaluation. Call on one rank."""
    key = tag(
        __version__,
        settings_of(data.config, OPERATIONAL),
        posterior_tag(Snapshot.open(run.posterior).manifest),
        {name: split.records for name, split in data.dataset.splits.items()},
        {path: zlib.crc32((run.code / path).read_bytes()) for path in run.code.files()},
    )
    file = run.pending.root / "key.json"
    if read_if_present(file) != key:
        run.pending.root.delete()
        write_json(file, key)


def _folder(run: RunFolder) -> Location:
    return run.pending.root / "methods"


def save_result(run: RunFolder, name: str, result: MethodResult, losses: dict[str, Tensor]) -> None:
    file = write_tensors(_folder(run), f"{name}.arrow", losses)
    _FORMAT.write(_folder(run) / f"{name}.json", result.model_dump() | {"losses": file})


def read_result(run: RunFolder, name: str) -> tuple[MethodResult, dict[str, Tensor]]:
    result = MethodResult.model_validate(_FORMAT.read(_folder(run) / f"{name}.json"))
    return result, read_tensors(_folder(run), result.losses)


def has_result(run: RunFolder, name: str) -> bool:
    """Whether it is there, and whole."""
    try:
        result, _ = read_result(run, name)
        for file in result.predictor.files if result.predictor else ():
            map_file(run.pending.predictor, file)
    except FormatError:
        return False
    return True
