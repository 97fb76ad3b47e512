"""All of a model's state as named dense tensors, and how to put it back.

A name with one of these endings holds something other than a plain parameter or buffer:

    BUFFER#packed       a sparse buffer
    MODULE#extra        what the module's `get_extra_state` returned
    MODULE#frozen       nothing; it marks a BatchNorm whose statistics were frozen in training
"""

import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from swag_dist.core.posterior.layout import named_modules, named_tensors
from swag_dist.core.posterior.packed import is_dense, pack, unpack
from swag_dist.core.posterior.shards import Stored, copy_into, joined, local
from swag_dist.errors import UsageError, listing

PACKED, EXTRA, FROZEN = "#packed", "#extra", "#frozen"
_PROBED = 16
FROZEN_ATTRIBUTE = "_swag_dist_frozen"  # set on such a layer, for `refresh_batchnorm` to see


def model_state(model: nn.Module) -> dict[str, Tensor]:
    """The parameters, persistent buffers and extra state. Dense tensors are not copied."""
    state, unusual = {}, {}
    for name, tensor in named_tensors(model).items():
        if is_dense(tensor):
            state[name] = tensor
        else:
            unusual[name + PACKED] = tensor
    for name, module in named_modules(model).items():
        if type(module).get_extra_state is not nn.Module.get_extra_state:
            unusual[name + EXTRA] = module.get_extra_state()
    for key, value in unusual.items():
        try:
            state[key] = pack(value)
        except TypeError as error:
            name = key.partition("#")[0] or "the model"
            what = f"The extra state of {name}" if key.endswith(EXTRA) else f"The buffer {name}"
            raise UsageError(
                f"{what} holds {error}, which can't be stored without pickle. Use tensors, "
                "numbers, text, bytes, and lists or dicts of them."
            ) from None
    return state


def is_writable(tensor: Tensor) -> bool:
    """Whether `copy_` can fill it. An expanded tensor's entries share their memory."""
    return is_dense(tensor) and all(
        stride or size <= 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )


def load_tensors(model: nn.Module, tensors: Mapping[str, Stored]) -> None:
    """Put any part of a `model_state` into the model.

    It copies in place, which keeps ties, dtypes and memory formats. Only a buffer that can't take
    the copy, because it is unset, sparse or of another shape, is replaced.
    """
    if not tensors:
        return
    targets = named_tensors(model)
    with torch.no_grad():
        for key, value in tensors.items():
            target = targets.get(key)
            if target is not None and target.shape == value.shape and is_writable(target):
                copy_into(target, value)
            else:
                _load_unusual(model, key, joined(value))


class _Written(NamedTuple):
    """What a parameter was filled from, and what shows that nothing has changed it since."""

    source: "weakref.ref[Stored]"
    stamp: tuple[int, int]
    probe: Tensor  # a few entries, as a write through `.data` leaves the version alone


_WRITTEN: MutableMapping[Tensor, _Written] = WeakIdKeyDictionary()


def stamp(tensor: Tensor) -> tuple[int, int]:
    """Return a value that changes whenever the tensor is written to."""
    shard = local(tensor)
    return shard.data_ptr(), shard._version


def _probe(tensor: Tensor) -> Tensor:
    size = min(_PROBED, (shard := local(tensor)).numel())
    return shard.as_strided((size,), (shard.numel() // max(1, size),))


def load_changed(model: nn.Module, tensors: Mapping[str, Stored]) -> None:
    """`load_tensors` for sources that never change. It skips parameters that still hold theirs.

    Under adapters, those would be nearly all the work of a draw.
    """
    parameters = {
        name: tensor
        for name, tensor in named_tensors(model).items()
        if name in tensors
        and isinstance(tensor, nn.Parameter)
        and is_writable(tensor)
        and not tensor.is_inference()
    }

    def holds(name: str) -> bool:
        if name not in parameters or (last := _WRITTEN.get(parameter := parameters[name])) is None:
            return False
        return (
            last.source() is tensors[name]
            and last.stamp == stamp(parameter)
            and torch.equal(last.probe, _probe(parameter))
        )

    load_tensors(
        model, due := {name: tensor for name, tensor in tensors.items() if not holds(name)}
    )
    for name in due.keys() & parameters.keys():
        target = parameters[name]
        _WRITTEN[target] = _Written(
            weakref.ref(tensors[name]), stamp(target), _probe(target).clone()
        )


def _load_unusual(model: nn.Module, key: str, value: Tensor) -> None:
    modules, name = named_modules(model), key.partition("#")[0]
    if key.endswith(FROZEN):
        setattr(modules[name], FROZEN_ATTRIBUTE, True)
    elif key.endswith(EXTRA):
        modules[name].set_extra_state(unpack(value))
    else:
        owner, _, leaf = name.rpartition(".")
        former = getattr(modules[owner], leaf)
        device = (next(model.parameters()) if former is None else former).device
        value = (unpack(value) if key.endswith(PACKED) else value).to(device, copy=True)
        if isinstance(former, nn.Parameter):
            former.data = value
        else:
            setattr(modules[owner], leaf, value)


def check_fit(model: nn.Module, shapes: Mapping[str, Sequence[int]], source: str) -> None:
    """Raise unless the model has a place for each of these tensors, and needs no others.

    A buffer may be unset or have another shape, as models fill and grow buffers while they train.
    """
    live, modules = named_tensors(model), named_modules(model)
    stored = {key.removesuffix(PACKED): shape for key, shape in shapes.items()}

    def has_place(key: str) -> bool:
        if key.endswith((EXTRA, FROZEN)):
            return key.partition("#")[0] in modules
        owner, _, leaf = key.rpartition(".")
        return key in live or (owner in modules and modules[owner]._buffers.get(leaf, 0) is None)

    problem = f"The model doesn't fit {source}:"
    if lazy := [name for name, tensor in live.items() if nn.parameter.is_lazy(tensor)]:
        raise UsageError(
            f"{problem} its {lazy[0]} is lazy, and has no shape yet. Run one batch through it."
        )
    if missing := [key for key in stored if not has_place(key)]:
        raise UsageError(f"{problem} it has no {listing(missing)} (or ties them to others).")
    if extra := [name for name in live if name not in stored]:
        raise UsageError(f"{problem} nothing is stored for its {listing(extra)}.")
    for name, shape in shapes.items():
        if isinstance(live.get(name), nn.Parameter) and tuple(live[name].shape) != tuple(shape):
            raise UsageError(
                f"{problem} its {name} has shape {tuple(live[name].shape)}, not {tuple(shape)}."
            )
