"""Loads pretrained weights. Files are mapped, so a rank reads only the rows that it holds."""

import pickle
import zipfile
from collections.abc import Mapping
from functools import cache, partial

import safetensors.torch
import torch
from torch import Tensor, nn

from swag_dist.core.posterior.gaussian import Gaussian, choose_chains
from swag_dist.core.posterior.layout import matches_pattern, named_tensors, unwrap
from swag_dist.core.posterior.packed import pack
from swag_dist.core.posterior.shards import Stored, StoredRows
from swag_dist.core.posterior.state import EXTRA, FROZEN, check_fit, load_tensors
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import MANIFEST, Snapshot
from swag_dist.errors import QUANTISED, UsageError
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.user_code import wrap_user_errors


class SelfLoadingModel(nn.Module):
    """A model that is built without values, and then fetches those of its own `checkpoint`."""

    checkpoint: str

    def load_checkpoint(self) -> None:
        raise NotImplementedError


def _mean_of(snapshot: Snapshot) -> dict[str, Stored]:
    """Of independent chains, the first's. Each parameter is computed when it is loaded."""
    chosen = choose_chains(len(snapshot.counts), snapshot.independent, None, pool=False)
    gaussian = cache(lambda: Gaussian([snapshot.chain(index) for index in chosen], rank=0))

    def read(start: int, shape: torch.Size) -> Tensor:
        return gaussian().block(start, start + shape.numel()).mean.view(shape)

    state = {name: tensor for name, tensor in snapshot.rest(0).items() if not name.endswith(FROZEN)}
    for name, sizes in snapshot.layout.shapes.items():
        reader = partial(read, snapshot.layout.starts[name], shape := torch.Size(sizes))
        state[name] = StoredRows(shape, snapshot.dtype, [reader]) if shape else reader()
    return state


def _read_weights(file: Location) -> Mapping[str, Stored]:
    if file.size() is None:
        if (RunFolder(file).posterior / MANIFEST).exists():
            return _mean_of(Snapshot.open(RunFolder(file).posterior))
        if not (names := [name for name in file.children() if name.endswith(".safetensors")]):
            raise UsageError(
                f"model.weights names {file}, which isn't a file, a run or a folder of .safetensors files."
            )
        return {key: tensor for name in names for key, tensor in _read_weights(file / name).items()}
    with file.local_copy() as path:
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            state = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError:
            raise UsageError(
                f"{file} holds more than tensors, and loading it could run code. "
                "Save the model's state_dict() alone, or use safetensors."
            ) from None
        except Exception as error:  # each format has its own kinds of error
            raise UsageError(f"{file} is damaged, or isn't a weights file: {error}") from None
    for key in ("state_dict", "model"):
        if isinstance(state, dict) and isinstance(state.get(key), dict):
            state = state[key]
    if isinstance(state, dict):
        for key in [key for key in state if str(key).rpartition(".")[2] == "_extra_state"]:
            with wrap_user_errors(f"Reading {key} from {file}"):
                state[key.rpartition(".")[0] + EXTRA] = pack(state.pop(key))
    if not isinstance(state, dict) or not all(isinstance(v, Tensor) for v in state.values()):
        raise UsageError(f"{file} isn't a state dict: it should map names to tensors.")
    return state


def load_pretrained(model: nn.Module, settings: ModelConfig) -> None:
    """Load `model.weights`. Every tensor must fit, except those that `reinitialize` names, such as a new head."""
    is_skeleton = any(parameter.is_meta for parameter in model.parameters())
    if isinstance(model, SelfLoadingModel) and settings.weights is None and not is_skeleton:
        with wrap_user_errors(f"Loading {model.checkpoint}"):
            model.load_checkpoint()
    if settings.weights is None:
        return
    file, live = Location.of(settings.weights), named_tensors(model)
    state = {name.replace("_orig_mod.", ""): t for name, t in _read_weights(file).items()}
    if all(n.startswith("module.") for n in state) and not state.keys() & live.keys():
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    for name, parameter in unwrap(model).named_parameters():
        # One byte holds a weight only with a scale, which the model has no place for.
        if name in state and state[name].dtype.itemsize == 1 < parameter.dtype.itemsize:
            raise UsageError(f"{file} {QUANTISED}")
    first_names = {id(tensor): name for name, tensor in live.items()}
    for alias, tensor in unwrap(model).named_parameters(remove_duplicate=False):
        if alias in state:  # a tied weight may be stored under any of its names
            state[first_names[id(tensor)]] = state.pop(alias)
    fresh = {n for n in live if n.endswith("num_batches_tracked") and n not in state}
    for pattern in settings.reinitialize:
        matches = {name for name in (*live, *state) if matches_pattern(name, pattern)}
        if not matches:
            raise UsageError(f"model.reinitialize names {pattern!r}, which matches no tensor.")
        fresh |= matches
    state = {name: tensor for name, tensor in state.items() if name not in fresh}
    shapes = {n: t.shape for n, t in live.items() if n in fresh} | {
        n: t.shape for n, t in state.items()
    }
    try:
        check_fit(model, shapes, str(file))
    except UsageError as error:
        raise UsageError(f"{error} To leave a layer out, name it in model.reinitialize.") from None
    load_tensors(model, state)
