"""Any optimizer's `state_dict` as named tensors, without pickle.

A parameter's tensors are named `parameter/key`, so that they can be sharded as it is. All else is packed into one.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swag_dist.core.posterior.layout import named_tensors
from swag_dist.core.posterior.packed import is_dense, pack, unpack
from swag_dist.core.posterior.shards import Stored, copy_into, joined
from swag_dist.errors import UsageError

_REST = "#packed"
# The schedule sets the learning rate, and the others may differ between the jobs of one run.
_NOT_STATE = {"params", "param_names", "lr", "initial_lr", "fused", "foreach", "capturable"}


def _indices(
    model: nn.Module, optimizer: Optimizer, state_dict: Mapping[str, Any]
) -> dict[str, int]:
    """Return the number that the state dict has for each parameter, by its name."""
    names = {id(tensor): name for name, tensor in named_tensors(model).items()}
    indices = {}
    for group, stored in zip(optimizer.param_groups, state_dict["param_groups"], strict=True):
        for parameter, index in zip(group["params"], stored["params"], strict=True):
            if id(parameter) not in names:
                raise UsageError(
                    "The optimizer has a parameter that isn't the model's. Make it a part of the model."
                )
            indices[names[id(parameter)]] = index
    return indices


def _group_state(group: Mapping[str, Any]) -> dict[str, Any]:
    """Some optimizers keep estimates in their groups. What can't be packed, such as a function, is a setting."""
    state = {}
    for key in group.keys() - _NOT_STATE:
        with suppress(TypeError):
            pack(group[key])
            state[key] = group[key]
    return dict(sorted(state.items()))


def optimizer_tensors(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return the optimizer's state. A parameter's dense tensors are not copied."""
    state_dict = optimizer.state_dict()
    rest = {
        key: dict(values) if isinstance(values, dict) else values
        for key, values in state_dict["state"].items()
    }
    tensors = {}
    for name, index in _indices(model, optimizer, state_dict).items():
        for key, value in list(rest.get(index, {}).items()):
            if isinstance(value, Tensor) and is_dense(value):
                tensors[f"{name}/{key}"] = rest[index].pop(key)
    groups = list(map(_group_state, state_dict["param_groups"]))
    try:
        return tensors | {_REST: pack(state_dict | {"state": rest, "param_groups": groups})}
    except TypeError as error:
        raise UsageError(
            f"The state of {type(optimizer).__name__} holds {error}, which can't be stored without pickle."
        ) from None


def load_optimizer(model: nn.Module, optimizer: Optimizer, tensors: Mapping[str, Stored]) -> None:
    """Restore an optimizer's state from `optimizer_tensors`."""
    state_dict, parameters = optimizer.state_dict(), named_tensors(model)
    indices = _indices(model, optimizer, state_dict)
    if _REST in tensors:
        stored = unpack(joined(tensors[_REST]))
        groups = zip(state_dict["param_groups"], stored["param_groups"], strict=True)
        state_dict = stored | {"param_groups": [fresh | state for fresh, state in groups]}
    restored = []
    for path in tensors.keys() - {_REST}:
        name, _, key = path.rpartition("/")
        parameter, value = parameters[name], tensors[path]
        if value.shape == parameter.shape and key != "step":
            # Fused optimizers need the parameter's own strides.
            copy_into(tensor := torch.empty_like(parameter, dtype=value.dtype), value)
        else:
            tensor = joined(value).clone()
        state_dict["state"].setdefault(indices[name], {})[key] = tensor
        restored.append((parameter, key, tensor))
    optimizer.load_state_dict(state_dict)
    for parameter, key, tensor in restored:  # torch has cast them all to their parameter's dtype
        loaded = optimizer.state.get(parameter, {}).get(key)
        if loaded is not None and loaded.dtype != tensor.dtype:
            optimizer.state[parameter][key] = tensor.to(loaded.device)
