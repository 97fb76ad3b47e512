"""Muon (Jordan et al. 2024) for the hidden layers' weights, and AdamW for all others.

`torch.optim.Muon` takes only matrices, and computes in bfloat16, which most CPUs emulate slowly.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_ITERATIONS, _COEFFICIENTS = 3, (3.4445, -4.775, 2.0315)


def orthogonalised(matrices: Tensor) -> Tensor:
    """Bring the singular values of `matrices` (count, rows, columns) near 1, by Newton-Schulz iterations."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = _COEFFICIENTS
    x: Tensor = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def hidden_matrices(model: nn.Module) -> list[Tensor]:
    """List the weights of the linear layers that more layers follow within an `nn.Sequential`."""
    return [
        layer.weight
        for block in model.modules()
        if isinstance(block, nn.Sequential)
        for layer in list(block)[:-1]
        if isinstance(layer, nn.Linear)
    ]


class Muon(torch.optim.AdamW):
    """AdamW, except that the `matrices` among the parameters step along their orthogonalised Nesterov momentum."""

    def __init__(
        self, parameters: Iterable[Any], lr: float, matrices: Iterable[Tensor], **adamw: Any
    ) -> None:
        super().__init__(parameters, lr, **adamw)
        self._matrices = set(matrices)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for p in group["params"]:
                if p in self._matrices and p.grad is not None:
                    by_shape[p.shape].append(p)
            for (rows, columns), weights in by_shape.items():
                rate = group["lr"]
                updates = orthogonalised(torch.stack([self._momentum(p) for p in weights]))
                for p, update in zip(weights, updates, strict=True):
                    p.mul_(1 - rate * group["weight_decay"])
                    p.add_(update, alpha=-rate * max(1, rows / columns) ** 0.5)
                    p.grad = None  # so AdamW leaves it alone
        return super().step(closure)

    def _momentum(self, p: Any) -> Any:
        state = self.state[p]
        if not state:  # AdamW's loading expects a `step` in every state
            state.update(step=torch.zeros(()), momentum_buffer=torch.zeros_like(p))
        return p.grad.lerp(state["momentum_buffer"].lerp_(p.grad, 1 - _MOMENTUM), _MOMENTUM)
