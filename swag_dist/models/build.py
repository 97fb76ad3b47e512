"""Builds the model that a config names, and loads pretrained weights into it."""

import inspect
import math
import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd

from swag_dist.config.schema import Config, ModelConfig
from swag_dist.errors import SwagError, UsageError, listing, suggest
from swag_dist.keys import derive_seed
from swag_dist.models import paper, small
from swag_dist.models.tabular import Tabular
from swag_dist.models.text import TextModel
from swag_dist.models.unet import UNet
from swag_dist.posterior.layout import matches_pattern, named_tensors, unwrap
from swag_dist.posterior.packed import pack
from swag_dist.posterior.state import EXTRA, check_fit, load_tensors
from swag_dist.redaction import HIDDEN
from swag_dist.store.location import Location
from swag_dist.tasks.base import Task
from swag_dist.user_code import import_object, wrap_user_errors

BUILT_IN: dict[str, Callable[..., nn.Module]] = {
    "mlp": small.mlp,
    "cnn": small.cnn,
    "tabular": Tabular,
    "unet": UNet,
    "text": TextModel,
    "vgg16": paper.vgg16,
    "preresnet164": paper.preresnet164,
    "wideresnet28x10": paper.wideresnet28x10,
    "resnet152": paper.resnet152,
}


def dropout_layers(model: nn.Module) -> list[_DropoutNd]:
    return [module for module in model.modules() if isinstance(module, _DropoutNd)]


def _factory(name: str, shape: tuple[int, ...]) -> Callable[..., Any]:
    if ":" in name:
        factory: Callable[..., Any] = import_object(name)
        return factory
    if name not in BUILT_IN:
        raise UsageError(
            f"model.name is {name!r}, but should be module:factory or one of "
            f"{', '.join(BUILT_IN)}.{suggest(name, BUILT_IN)}"
        )
    if name != "text" and (not shape or (name not in ("mlp", "tabular") and len(shape) != 3)):
        have = f"inputs of shape {shape}" if shape else "named inputs"
        raise UsageError(f"The built-in model {name} doesn't take this data's {have}.")
    return BUILT_IN[name]


def initial_seed(config: Config, chain: int = 0) -> int:
    """Evaluation and prediction build with it too, for random tensors outside the state dict."""
    return derive_seed(config.run.seed, "weights", chain if config.independent else 0)


def build_model(settings: ModelConfig, task: Task, seed: int) -> nn.Module:
    """Initialise from `seed`, leaving the global generator alone. No weights file is read.

    A factory that has one of the parameters below gets it from the data, unless `args` sets it.
    """
    shape = task.spec.input_shape
    factory = _factory(settings.name, shape)
    offered: dict[str, Any] = {
        "input_shape": shape,
        "in_features": math.prod(shape),
        "num_outputs": task.outputs,
        "num_classes": task.outputs,
    }
    if settings.name in BUILT_IN:
        offered["spec"] = task.spec
    with wrap_user_errors(f"The model {settings.name}"), torch.random.fork_rng(devices=[]):
        parameters = inspect.signature(factory).parameters
        if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
            for name in settings.args.keys() - parameters.keys():
                raise UsageError(
                    f"model.args.{name} isn't an argument of {settings.name}, which takes "
                    f"{listing(parameters) or 'none'}.{suggest(name, parameters)}"
                )
        torch.default_generator.manual_seed(seed)
        # A secret isn't stored with a run, so the factory must then find it in the environment.
        given = {name: value for name, value in settings.args.items() if value != HIDDEN}
        model = factory(**{k: v for k, v in offered.items() if k in parameters} | given)
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"{settings.name} should return a torch module, not {type(model).__name__}."
        )
    for module in model.modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            module.sparse = (
                False  # the same steps, and fused optimisers and NCCL take no sparse ones
            )
    if settings.dropout is not None:
        if not (layers := dropout_layers(model)):
            raise UsageError(
                f"{settings.name} has no nn.Dropout layer to set a rate of dropout on."
            )
        for layer in layers:
            layer.p = settings.dropout
    if settings.name in BUILT_IN:  # convolutions, BatchNorm and pooling are all faster this way
        model.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
    return model


def build_skeleton(settings: ModelConfig, task: Task) -> nn.Module:
    """The model without its memory, where it can be built so. It serves checks and estimates."""
    if settings.weights is None:
        with suppress(SwagError), torch.device("meta"):
            return build_model(settings, task, 0)
    return build_model(settings, task, 0)


def _read_weights(file: Location) -> dict[str, Tensor]:
    if file.size() is None:
        raise UsageError(f"model.weights names {file}, which isn't a file.")
    with file.local_copy() as path:
        try:
            if path.suffix == ".safetensors":
                return safetensors.torch.load_file(path)
            state = torch.load(path, map_location="cpu", weights_only=True)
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
    """Every tensor must fit, except those that `reinitialize` names, such as a new head."""
    if isinstance(model, TextModel) and settings.weights is None and not model.head.weight.is_meta:
        with wrap_user_errors(f"Loading {model.checkpoint}"):
            model.load_checkpoint()
    if settings.weights is None:
        return
    file, own = Location.of(settings.weights), named_tensors(model)
    state = {name.replace("_orig_mod.", ""): t for name, t in _read_weights(file).items()}
    if all(n.startswith("module.") for n in state) and not state.keys() & own.keys():
        state = {name.removeprefix("module."): tensor for name, tensor in state.items()}
    first_names = {id(tensor): name for name, tensor in own.items()}
    for alias, tensor in unwrap(model).named_parameters(remove_duplicate=False):
        if alias in state:  # a tied weight may be stored under any of its names
            state[first_names[id(tensor)]] = state.pop(alias)
    fresh = {n for n in own if n.endswith("num_batches_tracked") and n not in state}
    for pattern in settings.reinitialize:
        matches = {name for name in (*own, *state) if matches_pattern(name, pattern)}
        if not matches:
            raise UsageError(f"model.reinitialize names {pattern!r}, which matches no tensor.")
        fresh |= matches
    state = {name: tensor for name, tensor in state.items() if name not in fresh}
    shapes = {n: t.shape for n, t in own.items() if n in fresh} | {
        n: t.shape for n, t in state.items()
    }
    try:
        check_fit(model, shapes, str(file))
    except UsageError as error:
        raise UsageError(f"{error} To leave a layer out, name it in model.reinitialize.") from None
    load_tensors(model, state)
