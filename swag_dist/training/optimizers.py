"""Makes the optimizer that a config names. torch lacks SGLD, so that is here too."""

import inspect
import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from swag_dist.core.posterior.shards import local, mesh_of
from swag_dist.errors import UsageError
from swag_dist.training.config.sections.train import TrainConfig
from swag_dist.training.fused_sgd import FusedSGD
from swag_dist.training.muon import Muon, hidden_matrices
from swag_dist.user_code import call_with_settings, import_object, wrap_user_errors


class SGLD(torch.optim.Optimizer):
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011) on a mean loss over N examples.

        θ ← θ − η (∇loss + λ θ) + √(2 η T / N) ξ

    For small η it samples exp(−N (loss + λ |θ|² / 2) / T). Replicas must seed `noise` alike,
    and shards differently.
    """

    def __init__(
        self,
        parameters: Iterable[Tensor],
        lr: float,
        weight_decay: float,
        temperature: float,
        examples: int,
    ) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})
        self.heat = temperature / examples
        self.noise = torch.Generator(self.param_groups[0]["params"][0].device)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                shard, rate = local(p), group["lr"]
                noise = torch.randn(
                    shard.shape, generator=self.noise, dtype=p.dtype, device=p.device
                )
                shard.mul_(1 - rate * group["weight_decay"]).add_(local(p.grad), alpha=-rate)
                shard.add_(noise, alpha=math.sqrt(2 * group["lr"] * self.heat))


def _parameter_groups(model: nn.Module, decay_biases_and_norms: bool) -> list[Any]:
    parameters = [p for p in model.parameters() if p.requires_grad]
    if decay_biases_and_norms:
        return parameters
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.ndim > 1]},
        {"params": [p for p in parameters if p.ndim <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _built_in(
    model: nn.Module, train: TrainConfig, examples: int
) -> tuple[type[Optimizer], dict[str, Any]]:
    """Return the class, and the arguments that the config's other keys give it."""
    arguments: dict[str, Any] = {"weight_decay": train.weight_decay}
    if train.optimizer == "sgld":
        return SGLD, arguments | {"temperature": train.sgld_temperature, "examples": examples}
    adamw = arguments | {"betas": (0.9, train.beta2), "fused": True}
    if train.optimizer == "adamw":
        return torch.optim.AdamW, adamw
    if train.optimizer == "muon":
        return Muon, adamw | {"matrices": hidden_matrices(model)}
    arguments["momentum"] = train.momentum
    if mesh_of(model.parameters()) is not None:
        # Fused SGD doesn't take sharded tensors, and `foreach` would copy all gradients.
        return torch.optim.SGD, arguments | {"foreach": False}
    kinds = {(p.device, p.dtype) for p in model.parameters() if p.requires_grad}
    is_plain = len(kinds) == 1 and train.optimizer_args.get("fused", True)
    return FusedSGD if is_plain else torch.optim.SGD, arguments | {"fused": True}


def _with_sparse_gradients(optimizer: Optimizer, *_: Any) -> None:
    """Embeddings are built to give dense gradients, as NCCL takes no others."""
    for p in (p for group in optimizer.param_groups for p in group["params"] if p.grad is not None):
        p.grad = p.grad.to_sparse(1)


def build_optimizer(model: nn.Module, train: TrainConfig, examples: int) -> Optimizer:
    """Make the optimizer that the config names, for the model's trainable parameters."""
    given, arguments = dict(train.optimizer_args), dict[str, Any]()
    factory: Any
    if train.has_own_optimizer:
        factory = import_object(train.optimizer)
    else:
        factory, arguments = _built_in(model, train, examples)
    first: Any = model
    if isinstance(factory, type) and issubclass(factory, Optimizer):
        first = _parameter_groups(model, given.pop("decay_biases_and_norms", True))
    with wrap_user_errors(f"The optimizer {train.optimizer}"):
        settings = {"lr": train.lr} | arguments | given
        optimizer = call_with_settings(factory, "train.optimizer_args", settings, first)
    if not isinstance(optimizer, Optimizer):
        raise UsageError(
            f"{train.optimizer} should return a torch Optimizer, not {type(optimizer).__name__}."
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        optimizer.register_step_pre_hook(_with_sparse_gradients)
    # Fused SGD fails when a parameter gets its first gradient later than the others do.
    for group in optimizer.param_groups if train.optimizer == "sgd" else ():
        for p in group["params"] if group["momentum"] else ():
            optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
    return optimizer


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether its `step` must be able to compute the loss again, as that of L-BFGS does."""
    closure = inspect.signature(optimizer.step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty
