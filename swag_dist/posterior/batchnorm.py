"""BatchNorm statistics for a set of weights. Every draw, and the SWA mean, needs its own."""

from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

from swag_dist.errors import UsageError
from swag_dist.posterior.layout import named_tensors, unwrap


def _layers(model: nn.Module) -> list[_NormBase]:
    return [m for m in model.modules() if isinstance(m, _NormBase) and m.track_running_stats]


def batchnorm_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The live running statistics, by name. Empty for a model that keeps none."""
    own = {id(buffer) for layer in _layers(model) for buffer in layer.buffers()}
    return {name: tensor for name, tensor in named_tensors(model).items() if id(tensor) in own}


def _call(model: nn.Module, batch: Any) -> None:
    device = next(model.parameters()).device
    if isinstance(batch, Mapping):
        model(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()})
    else:
        model((batch[0] if isinstance(batch, tuple | list) else batch).to(device))


def refresh_batchnorm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Callable[[nn.Module, Any], object] | None = None,
    autocast: torch.dtype | None = None,
) -> None:
    """Replace the running statistics by their average over `batches`, weighted by batch size.

    Dropout is off meanwhile, and no collective is used. A batch is a tensor, a tuple whose first
    item is the input, or a dict of keyword arguments; `forward(model, batch)` serves any other.
    Pass the training precision as `autocast`. After an error the statistics are as they were.
    """
    model = unwrap(model)
    layers = _layers(model)
    if not layers:
        return
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise UsageError("BatchNorm can't be refreshed from no batches: the loader is empty.")

    seen: dict[nn.Module, int] = {}

    def weigh(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        assert isinstance(layer, _NormBase)
        if layer not in seen:  # a layer that the forward pass never reaches keeps its statistics
            layer.reset_running_stats()
        seen[layer] = seen.get(layer, 0) + len(inputs[0])
        layer.momentum = len(inputs[0]) / seen[layer]

    modes = {module: module.training for module in model.modules()}
    momenta = [layer.momentum for layer in layers]
    before = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
    hooks = [layer.register_forward_pre_hook(weigh) for layer in layers]
    device = before[0][0].device.type
    try:
        model.eval()
        for layer in layers:
            # In training mode SyncBatchNorm would mix the statistics of different draws.
            layer.training = True
            if isinstance(layer, nn.SyncBatchNorm):
                layer.forward = nn.modules.batchnorm._BatchNorm.forward.__get__(layer)  # type: ignore[method-assign]
        with torch.no_grad(), torch.autocast(device, autocast, enabled=autocast is not None):
            for batch in chain([first], remaining):
                (forward or _call)(model, batch)
    except BaseException:
        for buffer, value in before:
            buffer.copy_(value)
        raise
    finally:
        for layer, hook, momentum in zip(layers, hooks, momenta, strict=True):
            hook.remove()
            layer.momentum = momentum
            if isinstance(layer, nn.SyncBatchNorm):
                vars(layer).pop("forward", None)
        for module, training in modes.items():
            module.training = training
