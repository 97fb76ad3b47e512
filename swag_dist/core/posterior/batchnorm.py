"""BatchNorm statistics for a set of weights. Every draw, and the SWA mean, needs its own.

The exception is a layer that was frozen in training: the other weights were fitted to its
statistics, so they must stay.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.utils._pytree import tree_flatten, tree_unflatten

from swag_dist.core.posterior.derived import restoring_modes
from swag_dist.core.posterior.layout import named_modules, named_tensors, unwrap
from swag_dist.core.posterior.shards import mesh_of
from swag_dist.core.posterior.state import FROZEN_ATTRIBUTE
from swag_dist.errors import UsageError

_LEAST_BETWEEN, _TIMES_CHANCE = (
    0.05,
    6,
)  # of the variance within batches, for them to count as sorted
_RESHUFFLED_BYTES = 1 << 30


def tracking_layers(model: nn.Module) -> dict[str, _NormBase]:
    """Return the normalisation layers that keep running statistics, by name."""
    return {
        name: module
        for name, module in named_modules(model).items()
        if isinstance(module, _NormBase) and module.track_running_stats
    }


def _layers_to_refresh(model: nn.Module) -> list[_NormBase]:
    """Those that update their statistics in training."""
    layers = [
        layer
        for layer in tracking_layers(model).values()
        if layer.momentum != 0 and not getattr(layer, FROZEN_ATTRIBUTE, False)
    ]
    if not layers or model.training:
        return [layer for layer in layers if layer.training]
    with restoring_modes(model):
        model.train()  # a model may override it, to keep some layers in evaluation mode
        return [layer for layer in layers if layer.training]


def batchnorm_statistics(model: nn.Module) -> dict[str, Tensor]:
    """The live statistics that a refresh replaces, by name. Empty for a model that needs none."""
    buffer_ids = {
        id(buffer) for layer in _layers_to_refresh(unwrap(model)) for buffer in layer.buffers()
    }
    return {
        name: tensor for name, tensor in named_tensors(model).items() if id(tensor) in buffer_ids
    }


class FrozenLayers:
    """Learns, from one collection to the next, which BatchNorm layers a training loop has frozen.

    A loop that calls `layer.eval()` leaves no trace in a model that is built anew, so a snapshot
    has to say it.
    """

    def __init__(self) -> None:
        self.restored: list[str] = []  # what an earlier snapshot said
        self._first_counts: dict[str, Tensor] = {}
        self._suspects: set[str] = set()
        self._collections = 0

    def observe(self, model: nn.Module) -> None:
        """Note each layer's state. Call it at each collection; it doesn't wait for a GPU."""
        self._collections += 1
        for name, layer in tracking_layers(model).items():
            if name not in self._first_counts and layer.num_batches_tracked is not None:
                self._first_counts[name] = layer.num_batches_tracked.clone()
            parameters = list(layer.parameters())
            untrained = parameters and not any(p.requires_grad for p in parameters)
            backpropagated = any(p.grad is not None for p in parameters)
            if untrained or backpropagated or (model.training and not layer.training):
                self._suspects.add(name)

    def names(self, model: nn.Module) -> list[str]:
        """The layers that took part in training, and yet saw no batch since the first collection."""
        if self._collections < 2:
            return self.restored
        return [
            name
            for name, layer in tracking_layers(model).items()
            if name in self._suspects
            and isinstance(layer, _BatchNorm)  # InstanceNorm doesn't count its batches
            and layer.num_batches_tracked is not None
            and int(layer.num_batches_tracked) == int(self._first_counts[name])
        ]


def _call(model: nn.Module, batch: Any) -> None:
    device = next(model.parameters()).device
    if isinstance(batch, Mapping):
        model(**{k: v.to(device) if isinstance(v, Tensor) else v for k, v in batch.items()})
    else:
        model((batch[0] if isinstance(batch, tuple | list) else batch).to(device))


def reshuffled(batches: Sequence[Any]) -> list[Any] | None:
    """The same examples in random order, in batches of the same sizes.

    Only batches of one shape are mixed. None if a batch holds more than tensors with a row for each example.
    """
    alike: dict[tuple[Any, ...], list[list[Tensor]]] = {}
    for batch in batches:
        leaves, form = tree_flatten(batch)
        if not all(
            isinstance(leaf, Tensor) and leaf.shape[:1] == leaves[0].shape[:1] != ()
            for leaf in leaves
        ):
            return None
        alike.setdefault((form, *(leaf.shape[1:] for leaf in leaves)), []).append(leaves)
    mixed, generator = [], torch.Generator().manual_seed(0)
    for key, group in alike.items():
        sizes, whole = (
            [len(leaves[0]) for leaves in group],
            list(map(torch.cat, zip(*group, strict=True))),
        )
        for rows in torch.randperm(sum(sizes), generator=generator).split(sizes):
            mixed.append(tree_unflatten([leaf[rows] for leaf in whole], key[0]))
    return mixed


def _sample_of(batches: Iterable[Any]) -> list[Any]:
    """Batches from all over a loader, as many as fit in a bounded memory."""
    kept, step, size = [], 1, 0
    for index, batch in enumerate(batches):
        if index % step == 0:
            kept.append(batch)
            size += sum(getattr(leaf, "nbytes", 0) for leaf in tree_flatten(batch)[0])
        if size > _RESHUFFLED_BYTES and len(kept) > 2:
            kept, step, size = kept[::2], 2 * step, size // 2
    return kept


def refresh_batchnorm(
    model: nn.Module,
    batches: Iterable[Any],
    *,
    forward: Callable[[nn.Module, Any], object] | None = None,
    autocast: torch.dtype | None = None,
) -> None:
    """Replace the running statistics by their average over `batches`, weighted by batch size.

    Frozen layers keep theirs. Dropout is off meanwhile, and no collective is used. A batch is a
    tensor, a tuple whose first item is the input, or a dict of keyword arguments;
    `forward(model, batch)` serves any other. Pass the training precision as `autocast`. After an
    error the statistics are as they were.

    Batches that are sorted, as by class, would lose the variance between them. They are read again and
    shuffled, or refused if that can't be done.
    """
    before = [(tensor, tensor.clone()) for tensor in batchnorm_statistics(model).values()]
    were_sorted = average_batchnorm(model, batches, forward, autocast)
    if not were_sorted or mesh_of(model.parameters()) is not None:  # shards must make equal passes
        return
    for tensor, value in before:
        tensor.copy_(value)
    mixed = None if isinstance(batches, Iterator) else reshuffled(_sample_of(batches))
    if mixed is None:
        raise UsageError(
            "The batches differ far more than shuffled ones do, as if they were sorted by class, so "
            "BatchNorm's variances would be too small. Shuffle the loader."
        )
    average_batchnorm(model, mixed, forward, autocast)


def _were_sorted(means: Sequence[Tensor], variance: Tensor, size: float) -> bool:
    """Whether batches of this `size` had `means` that lie further apart than chance puts them."""
    between = torch.stack(list(means)).var(0) / variance.clamp_min(1e-12)
    return bool(between.mean() > _LEAST_BETWEEN + _TIMES_CHANCE / size)


def average_batchnorm(
    model: nn.Module,
    batches: Iterable[Any],
    forward: Callable[[nn.Module, Any], object] | None = None,
    autocast: torch.dtype | None = None,
    *,
    are_shuffled: bool = False,
) -> bool:
    """`refresh_batchnorm` from the batches as they come. Return whether they seemed to be sorted."""
    model = unwrap(model)
    layers = _layers_to_refresh(model)
    if not layers:
        return False
    remaining = iter(batches)
    first = next(remaining, None)
    if first is None:
        raise UsageError("BatchNorm can't be refreshed from no batches: the loader is empty.")

    seen: dict[nn.Module, int] = {}
    skipped: set[nn.Module] = set()
    means: dict[nn.Module, list[Tensor]] = {}  # of each batch's inputs

    def weigh(layer: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        assert isinstance(layer, _NormBase)
        inputs = args[0] if args else kwargs["input"]
        layer.training = inputs.numel() > layer.num_features  # one value has no variance
        if not layer.training:
            skipped.add(layer)
            return
        if layer not in seen:  # a layer that the forward pass never reaches keeps its statistics
            layer.reset_running_stats()
        seen[layer] = seen.get(layer, 0) + len(inputs)
        layer.momentum = len(inputs) / seen[layer]
        if not are_shuffled and isinstance(layer, _BatchNorm):
            means.setdefault(layer, []).append(inputs.float().mean([0, *range(2, inputs.ndim)]))

    momenta = [layer.momentum for layer in layers]
    before = [(buffer, buffer.clone()) for layer in layers for buffer in layer.buffers()]
    hooks = [layer.register_forward_pre_hook(weigh, with_kwargs=True) for layer in layers]
    precision = torch.autocast(before[0][0].device.type, autocast, enabled=autocast is not None)
    try:
        for layer in layers:
            # In training mode SyncBatchNorm would mix the statistics of different draws.
            if isinstance(layer, nn.SyncBatchNorm):
                layer.forward = _BatchNorm.forward.__get__(layer)  # type: ignore[method-assign]
        with restoring_modes(model), torch.no_grad(), precision:
            model.eval()
            for batch in chain([first], remaining):
                (forward or _call)(model, batch)
        if skipped - seen.keys():
            raise UsageError("BatchNorm can't be refreshed from batches of one example each.")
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
    return any(
        _were_sorted(found, cast(Tensor, layer.running_var), seen[layer] / len(found))
        for layer, found in means.items()
        if len(found) > 1
    )
