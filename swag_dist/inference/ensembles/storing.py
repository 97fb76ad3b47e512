"""Stores an ensemble for `predict`, and opens it again.

Draws are stored as their recipe and their BatchNorm statistics. A cascade and a blend are stored as
their two parts, and trees as LightGBM's text. Any other ensemble is stored as each member's whole state, so a new kind
needs no code here.
"""

import uuid
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn

from swag_dist.core.distributed.mesh import Axis
from swag_dist.core.posterior.batchnorm import batchnorm_statistics
from swag_dist.core.posterior.shards import Place
from swag_dist.core.posterior.state import check_fit, model_state
from swag_dist.core.posterior.vector import chunks
from swag_dist.core.store.location import Location
from swag_dist.core.store.predictor import EnsembleRecord
from swag_dist.core.store.tensors import (
    TensorsRecord,
    join_records,
    local_part,
    read_parts,
    read_tensors,
    write_tensors,
)
from swag_dist.inference.ensembles.cascade import Cascade
from swag_dist.inference.ensembles.draws import PosteriorDraws, ShardedPosterior
from swag_dist.inference.ensembles.ensemble import Ensemble, Refresh, TrainedNetworks
from swag_dist.inference.ensembles.trees import Blend, Trees


def store_ensemble(
    ensemble: Ensemble,
    folder: Location,
    refresh: Refresh | None,
    store_part: Callable[[Ensemble], EnsembleRecord],
) -> EnsembleRecord:
    """Write an ensemble for `predict`, and return its record. Call on every rank.

    `store_part` writes the ensembles that it is made of, which other methods may share.
    """
    world, shards = ensemble.world, Axis.sharing(ensemble.model)
    ranks, place = shards if shards.size > 1 else world, Place(shards.rank, shards.size)

    def write(kind: str, tensors: Mapping[str, Tensor]) -> list[TensorsRecord]:
        """One record for each rank that has tensors, or one for all shards together."""
        path, part = f"{kind}-{uuid.uuid4().hex[:12]}.arrow", local_part(tensors, place)
        files: Any = ranks.each(lambda: (place.shard, part and write_tensors(folder, path, part)))
        return join_records((shard, file) for shard, file in files if file)

    if isinstance(ensemble, Cascade):
        parts = [store_part(ensemble.mean), store_part(ensemble.draws)]
        return EnsembleRecord(stages=list(ensemble.stages), parts=parts)
    if isinstance(ensemble, Blend):
        parts = [store_part(ensemble.network), store_part(ensemble.trees)]
        return EnsembleRecord(parts=parts, trees_weight=ensemble.trees_weight)
    if isinstance(ensemble, Trees):
        return EnsembleRecord(
            trees=write("trees", ensemble.tensors() if ranks.rank == 0 else {})[0]
        )
    if ensemble.recipe is not None:
        if batchnorm_statistics(ensemble.model) and not any(
            world.all_gather_object(bool(ensemble.batchnorm))
        ):
            for first, end in chunks(
                0, ensemble.size, world.size
            ):  # it has only predicted out of fold
                ensemble.load(range(first, end), refresh)
        statistics = {
            f"{member}/{name}": tensor
            for member, statistics in ensemble.batchnorm.items()
            for name, tensor in statistics.items()
        }
        return EnsembleRecord(recipe=ensemble.recipe, batchnorm=write("batchnorm", statistics))
    weights: list[TensorsRecord] = []
    for first, end in chunks(0, ensemble.size, world.size):
        ensemble.load(range(first, end), refresh)
        state = model_state(ensemble.model) if first + world.rank < end else {}
        weights += write("weights", state)
    return EnsembleRecord(weights=weights)


def open_ensemble(
    record: EnsembleRecord,
    folder: Location,
    model: nn.Module,
    posterior: Callable[[], ShardedPosterior],
) -> Ensemble:
    """Verify and open a stored ensemble, for this process alone or the model's shards.

    `posterior` is called only if it is needed.
    """
    if record.stages:
        mean, drawn = (open_ensemble(part, folder, model, posterior) for part in record.parts)
        return Cascade(mean, drawn, record.stages)
    if record.trees_weight is not None:
        network, trees = (open_ensemble(part, folder, model, posterior) for part in record.parts)
        return Blend(network, trees, record.trees_weight)
    if record.trees:
        return Trees.from_tensors(model, read_tensors(folder, record.trees))
    if record.recipe is None:
        states = [read_parts(folder, file) for file in record.weights]
        check_fit(model, {name: tensor.shape for name, tensor in states[0].items()}, str(folder))
        return TrainedNetworks(model, [state.copy for state in states], Axis())
    draws = PosteriorDraws(posterior(), record.recipe)
    for file in record.batchnorm:
        for path, tensor in read_tensors(folder, file).items():
            member, _, name = path.partition("/")
            draws.batchnorm.setdefault(int(member), {})[name] = tensor
    return draws
