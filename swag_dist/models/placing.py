"""Puts the model that a config names on a device: whole, or sharded over ranks."""

from contextlib import nullcontext

import torch
from torch import nn

from swag_dist.config.schema import ModelConfig
from swag_dist.errors import UsageError, listing
from swag_dist.models.allocator import return_freed_buffers
from swag_dist.models.build import build_model
from swag_dist.models.hub import HubModel
from swag_dist.models.in_parts import WeightsInParts
from swag_dist.models.pretrained import load_pretrained
from swag_dist.models.sharding import Sharding, shard
from swag_dist.posterior.layout import matches_pattern
from swag_dist.tasks.base import Task


def place_model(
    settings: ModelConfig,
    task: Task,
    seed: int,
    device: torch.device,
    sharding: Sharding | None = None,
    *,
    pretrained: bool = False,
) -> nn.Module:
    """In float32. With `sharding`, call it on every rank.

    Parameters that the factory left on the meta device get memory, but values only if `pretrained`
    loads them. Otherwise that is the caller's job.
    """
    if sharding and device.type == "cpu":
        return_freed_buffers()
    parts = WeightsInParts(sharding.mesh.replicas) if sharding else None
    with parts.building() if parts else nullcontext():
        model = build_model(settings, task, seed)
    if pretrained:
        _check_filled(model, settings)

    def prepare(parameter: nn.Parameter) -> None:
        if parts:
            parts.gather(parameter)
        if parameter.is_meta:  # swapped, so that tied weights stay tied
            empty = torch.empty(parameter.shape, dtype=parameter.dtype)
            torch.utils.swap_tensors(parameter, nn.Parameter(empty, parameter.requires_grad))
        if parameter.is_floating_point():
            parameter.data = parameter.data.float()

    if sharding and parts:
        for module in model.modules():  # a buffer or a plain attribute may be a weight's copy
            parts.gather({key: own for key, own in vars(module).items() if key != "_parameters"})
        shard(model, sharding, device, prepare)
    else:
        for parameter in model.parameters():
            prepare(parameter)
    model.to(device, torch.float32)
    if pretrained:
        load_pretrained(model, settings)
    return model


def _check_filled(model: nn.Module, settings: ModelConfig) -> None:
    empty = [name for name, own in model.named_parameters() if own.is_meta]
    if settings.weights:
        empty = [n for n in empty if any(matches_pattern(n, p) for p in settings.reinitialize)]
    if empty and (settings.weights or not isinstance(model, HubModel)):
        raise UsageError(
            f"{settings.name} leaves {listing(empty)} on the meta device, and model.weights gives "
            "no values for them. Build them normally: sharding keeps that from filling the memory."
        )
