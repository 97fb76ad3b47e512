"""Builds the model that a config names, and puts it on a device: whole, or sharded over ranks."""

import inspect
import math
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any, cast

import torch
from torch import nn
from torch.nn.modules.dropout import _DropoutNd

from swag_dist.core.posterior.layout import matches_pattern
from swag_dist.errors import SwagError, UsageError, listing, suggest
from swag_dist.keys import derive_seed
from swag_dist.plugins import FINE_TUNED_MODEL, KINDS, MODELS, load
from swag_dist.training.allocator import return_freed_buffers
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.model import ModelConfig
from swag_dist.training.models.in_parts import WeightsInParts
from swag_dist.training.models.pretrained import SelfLoadingModel, load_pretrained
from swag_dist.training.models.sharding import Sharding, shard
from swag_dist.training.seeding import generators_kept, seed_generators
from swag_dist.training.tasks.base import Task
from swag_dist.user_code import call_with_settings, import_object, wrap_user_errors


def dropout_layers(model: nn.Module) -> list[_DropoutNd]:
    """List a model's dropout layers."""
    return [module for module in model.modules() if isinstance(module, _DropoutNd)]


def _factory(name: str, shape: tuple[int, ...]) -> Callable[..., Any]:
    if ":" in name:
        factory: Callable[..., Any] = import_object(name)
        return factory
    if name not in MODELS:
        raise UsageError(
            f"model.name is {name!r}, but should be module:factory or one of "
            f"{', '.join(MODELS)}.{suggest(name, MODELS)}"
        )
    fits = {"tokens": True, "one array": bool(shape), "images": len(shape) == 3}
    if not fits[MODELS[name].takes]:
        have = f"inputs of shape {shape}" if shape else "named inputs"
        raise UsageError(f"The built-in model {name} doesn't take this data's {have}.")
    return cast(Callable[..., Any], load(MODELS[name].factory))


def _required(factory: Callable[..., Any]) -> set[str]:
    """The parameters that have no default."""
    with wrap_user_errors("The model"):
        parameters = inspect.signature(factory).parameters
    return {name for name, parameter in parameters.items() if parameter.default is parameter.empty}


def asks_for_outputs(settings: ModelConfig) -> bool:
    """Whether the factory of a model for a user's Dataset must be told how many outputs to give."""
    if ":" not in settings.name:
        return True
    return bool(
        (_required(import_object(settings.name)) - settings.args.keys())
        & {"num_outputs", "num_classes"}
    )


def initial_seed(config: Config, chain: int = 0) -> int:
    """Return the seed of a chain's initial weights.

    Evaluation and prediction build with it too, for random tensors outside the state dict.
    """
    return derive_seed(config.run.seed, "weights", chain if config.independent else 0)


def build_model(settings: ModelConfig, task: Task, seed: int) -> nn.Module:
    """Build the model that the settings name, initialised from `seed`.

    It leaves the global generators alone, and reads no weights file.

    A factory that has one of the parameters below gets it from the data, unless `args` sets it.
    """
    spec = (
        load(KINDS["features"]).of(task.spec) if task.spec.backbone else task.spec
    )  # to fine-tune
    shape = spec.input_shape
    factory = _factory(settings.name, shape)
    offered: dict[str, Any] = {
        "input_shape": shape,
        "in_features": math.prod(shape),
        "num_outputs": task.outputs,
        "num_classes": task.outputs,
    }
    if (
        task.spec.kind == "torch" and settings.name not in MODELS
    ):  # their code runs as they would call it
        offered = {name: value for name, value in offered.items() if name in _required(factory)}
    if settings.name in MODELS:
        offered |= {"spec": spec, "base_rate": task.base_rate, "mix": task.mix_outputs}
    with wrap_user_errors(f"The model {settings.name}"), generators_kept():
        seed_generators(seed)
        model = call_with_settings(factory, "model.args", settings.args, **offered)
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"{settings.name} should return a torch module, not {type(model).__name__}."
        )
    if settings.dropout is not None:
        if not (layers := dropout_layers(model)):
            raise UsageError(
                f"{settings.name} has no nn.Dropout layer to set a rate of dropout on."
            )
        for layer in layers:
            layer.p = settings.dropout
    if task.spec.backbone:
        with wrap_user_errors("The backbone"), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = load(FINE_TUNED_MODEL)(spec, model, adapters=settings.tune == "adapters")
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = (
                False  # the same steps, and fused optimisers and NCCL take no sparse ones
            )
    if settings.name in MODELS:  # convolutions, BatchNorm and pooling are all faster this way
        model.to(memory_format=torch.channels_last)
    return cast(nn.Module, model)


def build_skeleton(settings: ModelConfig, task: Task, *, sharded: bool = False) -> nn.Module:
    """The model without its memory, where it can be built so. It serves checks and estimates."""
    if settings.weights is None or sharded:
        with suppress(SwagError), torch.device("meta"):
            return build_model(settings, task, 0)
    return build_model(settings, task, 0)


def place_model(
    settings: ModelConfig,
    task: Task,
    seed: int,
    device: torch.device,
    sharding: Sharding | None = None,
    *,
    pretrained: bool = False,
) -> nn.Module:
    """Build the model in float32 on a device. With `sharding`, call it on every rank.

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
            parts.gather(
                {key: value for key, value in vars(module).items() if key != "_parameters"}
            )
        shard(model, sharding, device, prepare)
    else:
        for parameter in model.parameters():
            prepare(parameter)
    model.to(device, torch.float32)
    if pretrained:
        load_pretrained(model, settings)
    return model


def _check_filled(model: nn.Module, settings: ModelConfig) -> None:
    empty = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if settings.weights:
        empty = [n for n in empty if any(matches_pattern(n, p) for p in settings.reinitialize)]
    if empty and (settings.weights or not isinstance(model, SelfLoadingModel)):
        raise UsageError(
            f"{settings.name} leaves {listing(empty)} on the meta device, and model.weights gives "
            "no values for them. Build them normally: sharding keeps that from filling the memory."
        )
