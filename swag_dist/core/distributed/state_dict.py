"""A chain's SWAG state as tensors for the user's own checkpoint (docs/reference/formats.md).

Each vector is cut into tensors that are shaped and sharded like the parameters. So whatever can save
and reshard the model's state can do the same for this. The keys don't depend on how much has been
collected, because `torch.distributed.checkpoint` loads only those that a new object already has.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.batchnorm import tracking_layers
from swag_dist.core.posterior.moments import ChainState
from swag_dist.core.posterior.shards import first_entry, is_sharded, local, place_of
from swag_dist.core.posterior.vector import Vector
from swag_dist.errors import UsageError, listing

VERSION = 1


def _kinds(columns: int) -> list[str]:
    return ["mean", "m2", *(f"column{index}" for index in range(columns))]


def state_dict(aggregator: ShardedMomentAggregator) -> dict[str, Tensor]:
    """Return a chain's SWAG state as named tensors. Call on every rank."""
    aggregator.check_replicas()
    state, model, prefix = (
        aggregator.state(),
        aggregator.weights.model,
        f"chain{aggregator.mesh.chain}",
    )
    kinds, frozen = _kinds(aggregator.moments.max_rank), aggregator.frozen_layers.names(model)
    tensors = {
        "format_version": torch.tensor(VERSION),
        f"{prefix}/count": torch.tensor(state.count),
        f"{prefix}/columns": torch.tensor(len(state.columns)),
    }
    tensors |= {f"{prefix}/frozen/{n}": torch.tensor(n in frozen) for n in tracking_layers(model)}
    owned, at = {segment.parameter: segment for segment in aggregator.segments}, aggregator.span[0]
    dtype = aggregator.moments.mean.dtype
    for name, parameter in aggregator.weights.parameters.items():
        # Of what several ranks have alike, each owns a part. Adding zeros to those joins them.
        rows = torch.zeros(len(kinds), local(parameter).numel(), dtype=dtype)
        if segment := owned.get(name):
            start = segment.offset - first_entry(parameter)
            for row, vector in zip(rows, state.vectors, strict=False):
                row[start : start + segment.length] = vector.read(at, at + segment.length)
            at += segment.length
        rows = _holders(parameter, aggregator.mesh.replicas).sum(rows)
        for kind, row in zip(kinds, rows, strict=True):
            tensors[f"{prefix}/{kind}/{name}"] = _like(parameter, row)
    return tensors


def _holders(parameter: Tensor, replicas: Axis) -> Axis:
    """The ranks that have the same rows of it as this one."""
    if not is_sharded(parameter):
        return replicas
    if place_of(parameter).copies == 1:
        return Axis()
    return Axis.of(parameter.device_mesh.get_group(0), parameter.device)  # type: ignore[attr-defined]


def _like(parameter: Tensor, values: Tensor) -> Tensor:
    if not is_sharded(parameter):
        return values.view(parameter.shape)
    tensor = torch.empty_like(parameter.detach(), dtype=values.dtype)
    local(tensor).copy_(values.view(local(tensor).shape))
    return tensor


def load_state_dict(aggregator: ShardedMomentAggregator, tensors: Mapping[str, Tensor]) -> None:
    """Restore a chain's SWAG state. It changes nothing if it raises, and uses no collective."""
    if not isinstance(tensors, Mapping) or "format_version" not in tensors:
        raise UsageError("This isn't what SWAG.state_dict() returns: it has no format_version.")
    if int(tensors["format_version"]) > VERSION:
        raise UsageError("This SWAG state is of a newer format. Upgrade swag-dist.")
    prefix = f"chain{aggregator.mesh.chain}"
    if f"{prefix}/count" not in tensors:
        raise UsageError(
            f"This SWAG state isn't that of chain {aggregator.mesh.chain}. Each has its own."
        )
    aggregator.follow_model()
    means = {
        key.split("/", 2)[2]: tensor
        for key, tensor in tensors.items()
        if key.startswith(f"{prefix}/mean/")
    }
    shapes, parameters = aggregator.layout.shapes, aggregator.weights.parameters
    stored = {name: tuple(mean.shape) for name, mean in means.items()}
    if differing := [name for name in shapes | stored if shapes.get(name) != stored.get(name)]:
        raise UsageError(
            f"This SWAG state covers other parameters, or shapes: {listing(differing)}."
        )
    for name, stored_mean in means.items():
        if is_sharded(stored_mean) and place_of(stored_mean) != place_of(parameters[name]):
            raise UsageError(
                f"This SWAG state has only some rows of {name}, and not this rank's. To change the "
                "sharding, use torch.distributed.checkpoint, or SWAG's save and load."
            )

    held = int(tensors[f"{prefix}/columns"])
    if held and f"{prefix}/column{held - 1}/{next(iter(shapes))}" not in tensors:
        raise UsageError(
            f"This SWAG state had {held} columns, and some weren't loaded. With "
            f"torch.distributed.checkpoint, max_rank must be at least {held}."
        )

    def vector(kind: str) -> Vector:
        parts = [tensors[f"{prefix}/{kind}/{name}"] for name in shapes]
        starts = [
            aggregator.layout.starts[n] + first_entry(t) for n, t in zip(shapes, parts, strict=True)
        ]
        return Vector(0, [local(tensor).reshape(-1) for tensor in parts], starts)

    mean, m2, *columns = map(vector, _kinds(held))
    aggregator.restore(
        ChainState(aggregator.mesh.chain, int(tensors[f"{prefix}/count"]), mean, m2, columns)
    )
    layers = tracking_layers(aggregator.weights.model)
    aggregator.frozen_layers.restored = [n for n in layers if tensors.get(f"{prefix}/frozen/{n}")]
