"""State that a model derives from its weights, and that so goes stale when a draw replaces them.

BatchNorm's statistics need data, and are in `batchnorm.py`. What is here needs none.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrizations import _SpectralNorm
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from swag_dist.core.posterior.shards import is_sharded
from swag_dist.errors import UsageError

_POWER_ITERATIONS = 200
_CONVERGED = 1e-6  # the relative growth of the norm in one iteration


@contextmanager
def restoring_modes(model: nn.Module) -> Iterator[None]:
    """Leave each module in the training or evaluation mode that it had."""
    modes = {module: module.training for module in model.modules()}
    try:
        yield
    finally:
        model.train(modes[model])
        for module, training in modes.items():
            module.training = training


def reacts_to_mode(model: nn.Module) -> bool:
    """Whether a module overrides `train`, as those do that merge or cache weights for evaluation."""
    return any(type(module).train is not nn.Module.train for module in model.modules())


@contextmanager
def replacing_weights(model: nn.Module) -> Iterator[None]:
    """Write new weights inside this context, and what is derived from them follows."""
    if reacts_to_mode(model):
        with restoring_modes(model):
            model.train()  # which drops whatever was merged or cached
            yield
            refresh_spectral_norms(model)
    else:
        yield
        refresh_spectral_norms(model)
    torch.clear_autocast_cache()  # which keeps each weight's cast until its context ends


@torch.no_grad()
def refresh_spectral_norms(model: nn.Module) -> None:
    """Find the singular vectors of the present weights, for both of torch's spectral norms."""
    for module in model.modules():
        if isinstance(module, ParametrizationList) and module.is_tensor:
            weight = module.original
            for step in module:
                if isinstance(step, _SpectralNorm) and weight.ndim > 1:
                    _refuse_sharded(weight)
                    _power_iteration(step._reshape_weight_to_matrix(weight), step._u, step._v)
                with restoring_modes(step):
                    weight = step.eval()(weight)
        for hook in module._forward_pre_hooks.values():
            if isinstance(hook, SpectralNorm):
                weight, u, v = (getattr(module, f"{hook.name}_{end}") for end in ("orig", "u", "v"))
                _refuse_sharded(weight)
                _power_iteration(hook.reshape_weight_to_matrix(weight), u, v)
                setattr(module, hook.name, hook.compute_weight(module, do_power_iteration=False))


def _refuse_sharded(weight: Tensor) -> None:
    if is_sharded(weight):
        raise UsageError("A spectral norm needs its whole weight, so it can't be sharded.")


def _power_iteration(matrix: Tensor, u: Tensor, v: Tensor) -> None:
    """Turn `u` (rows,) and `v` (columns,) into the leading singular vectors of `matrix`."""
    wide = torch.promote_types(matrix.dtype, torch.float32)
    matrix, left, norm = matrix.to(wide), u.to(wide), 0.0
    for _ in range(_POWER_ITERATIONS):
        right = nn.functional.normalize(matrix.T @ left, dim=0)
        image = matrix @ right
        left, former, norm = nn.functional.normalize(image, dim=0), norm, float(image.norm())
        if norm - former <= _CONVERGED * norm:
            break
    u.copy_(left)
    v.copy_(right)
