"""Keeps each method's results as it finishes, so that a restarted job doesn't repeat them."""

import zlib
from functools import partial

from torch import Tensor

from swag_dist.core.store.documents import Format, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import posterior_tag
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.core.store.tensors import map_file, read_tensors, write_tensors
from swag_dist.errors import FormatError
from swag_dist.inference.evaluation.results import MethodResult
from swag_dist.inference.methods.context import FitContext
from swag_dist.inference.methods.registry import shipped_method
from swag_dist.keys import tag
from swag_dist.training.config.stored import OPERATIONAL, settings_of
from swag_dist.training.data.module import DataModule
from swag_dist.version import __version__

_FORMAT = Format("method-result", 1)


def start_evaluation(run: RunFolder, data: DataModule) -> None:
    """Empty the pending folder, unless it holds a part of this very evaluation. Call on one rank."""
    key = tag(
        __version__,
        settings_of(data.config, OPERATIONAL),
        posterior_tag(Snapshot.open(run.posterior).manifest),
        data.fingerprint,
        {name: data.ordered(name).identity for name in data.sizes if name != "train"},
        {path: zlib.crc32((run.code / path).read_bytes()) for path in run.code.files()},
    )
    file = run.pending.root / "key.json"
    if read_if_present(file) != key:
        run.pending.root.delete()
        write_json(file, key)


def _folder(run: RunFolder) -> Location:
    return run.pending.root / "methods"


def save_result(run: RunFolder, name: str, result: MethodResult, losses: Tensor) -> None:
    """Store a method's result and its losses, so that a restarted job needn't repeat it."""
    file = write_tensors(_folder(run), f"{name}.arrow", {"judged": losses})
    _FORMAT.write(_folder(run) / f"{name}.json", result.model_dump() | {"losses": file})


def read_result(run: RunFolder, name: str) -> tuple[MethodResult, Tensor]:
    """Read what `save_result` stored."""
    result = MethodResult.model_validate(_FORMAT.read(_folder(run) / f"{name}.json"))
    return result, read_tensors(_folder(run), result.losses)["judged"]


def has_result(run: RunFolder, name: str) -> bool:
    """Whether a method's result is stored, and whole."""
    try:
        result, _ = read_result(run, name)
        for file in result.predictor.files if result.predictor else ():
            map_file(run.pending.predictor, file)
    except FormatError:
        return False
    return True


def default_name(context: FitContext) -> str:
    """The method that `predict` uses. It is kept, so that a restart needn't fit its rivals again."""
    file = _folder(context.run) / "default"
    if (name := context.world.first(partial(read_if_present, file))) is None:
        name = shipped_method(context).name
        context.world.first(partial(write_json, file, name))
    return str(name)
