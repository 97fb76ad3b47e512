"""The optimisers, and their state as named tensors."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from swag_dist.core.posterior.layout import named_tensors
from swag_dist.core.posterior.shards import Stored, copy_into, is_sharded, joined, local
from swag_dist.training.config.sections.train import TrainConfig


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


def build_optimizer(model: nn.Module, train: TrainConfig, examples: int) -> torch.optim.Optimizer:
    """Make the optimizer that the config names, for the model's trainable parameters."""
    parameters = [p for p in model.parameters() if p.requires_grad]
    if train.optimizer == "sgld":
        return SGLD(parameters, train.lr, train.weight_decay, train.sgld_temperature, examples)
    if train.optimizer == "adamw":
        return torch.optim.AdamW(
            parameters, train.lr, (0.9, train.beta2), weight_decay=train.weight_decay, fused=True
        )
    # Fused SGD doesn't take sharded tensors, and `foreach` would copy all gradients.
    how: Any = {"foreach": False} if is_sharded(parameters[0]) else {"fused": True}
    optimizer = torch.optim.SGD(
        parameters, train.lr, train.momentum, weight_decay=train.weight_decay, **how
    )
    # Fused SGD fails when a parameter gets its first gradient later than the others do.
    for p in parameters if train.momentum else ():
        optimizer.state[p]["momentum_buffer"] = torch.zeros_like(p)
    return optimizer


def optimizer_tensors(model: nn.Module, optimizer: torch.optim.Optimizer) -> dict[str, Tensor]:
    """Return the optimizer's state as tensors, named `parameter/key`."""
    return {
        f"{name}/{key}": value
        for name, parameter in named_tensors(model).items()
        for key, value in optimizer.state.get(parameter, {}).items()
    }


def load_optimizer(
    model: nn.Module, optimizer: torch.optim.Optimizer, tensors: Mapping[str, Stored]
) -> None:
    """Restore an optimizer's state from `optimizer_tensors`."""
    parameters = named_tensors(model)
    for path, value in tensors.items():
        name, _, key = path.rpartition("/")
        parameter = parameters[name]
        # Fused optimisers need the parameter's own strides.
        like = joined(value) if key == "step" else parameter
        state = optimizer.state[parameter]
        if key not in state:
            state[key] = torch.empty_like(like, device=parameter.device)
        copy_into(state[key], value)
