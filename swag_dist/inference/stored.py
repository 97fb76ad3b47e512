"""Stores an ensemble for `predict`, and opens it again.

Draws are stored as their recipe and their BatchNorm statistics. A cascade is stored as its
stages and its two parts. Any other ensemble is stored as each member's whole state, so a new kind
needs no code here.
"""

import uuid
from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor, nn

from swag_dist.distributed.mesh import Axis
from swag_dist.inference.cascade import Cascade
from swag_dist.inference.ensemble import Ensemble, Refresh, TrainedNetworks
from swag_dist.inference.posterior import PosteriorDraws, ShardedPosterior
from swag_dist.posterior.state import check_fit, model_state
from swag_dist.posterior.vector import chunks
from swag_dist.store.arrow import read_tensors, write_tensors
from swag_dist.store.documents import FileRecord
from swag_dist.store.location import Location
from swag_dist.store.predictor import EnsembleRecord


def store_ensemble(ensemble: Ensemble, folder: Location, refresh: Refresh | None) -> EnsembleRecord:
    """Call on every rank, after the ensemble has predicted."""
    world = ensemble.world

    def write(kind: str, tensors: Mapping[str, Tensor]) -> FileRecord | None:
        path = f"{kind}-{uuid.uuid4().hex[:12]}.arrow"
        return write_tensors(folder, path, tensors) if tensors else None

    if isinstance(ensemble, Cascade):
        parts = [store_ensemble(part, folder, refresh) for part in (ensemble.mean, ensemble.draws)]
        return EnsembleRecord(stages=list(ensemble.stages), parts=parts)
    if ensemble.recipe is not None:
        statistics = {
            f"{member}/{name}": tensor
            for member, own in ensemble.batchnorm.items()
            for name, tensor in own.items()
        }
        files = world.each(partial(write, "batchnorm", statistics))
        return EnsembleRecord(recipe=ensemble.recipe, batchnorm=list(filter(None, files)))
    weights: list[FileRecord] = []
    for first, end in chunks(0, ensemble.size, world.size):
        ensemble.load(range(first, end), refresh)
        state = model_state(ensemble.model) if first + world.rank < end else {}
        weights += filter(None, world.each(partial(write, "weights", state)))
    return EnsembleRecord(weights=weights)


def open_ensemble(
    record: EnsembleRecord,
    folder: Location,
    model: nn.Module,
    posterior: Callable[[], ShardedPosterior],
) -> Ensemble:
    """Verify and open it in this process alone. `posterior` is called only if it is needed."""
    if record.stages:
        mean, drawn = (open_ensemble(part, folder, model, posterior) for part in record.parts)
        return Cascade(mean, drawn, record.stages)
    if record.recipe is None:
        states = [read_tensors(folder, file) for file in record.weights]
        check_fit(model, {name: tensor.shape for name, tensor in states[0].items()}, str(folder))
        return TrainedNetworks(model, [state.copy for state in states], Axis())
    draws = PosteriorDraws(posterior(), record.recipe)
    for file in record.batchnorm:
        for path, tensor in read_tensors(folder, file).items():
            member, _, name = path.partition("/")
            draws.batchnorm.setdefault(int(member), {})[name] = tensor
    return draws
