"""The folder that `calibrate` writes: a run without checkpoints."""

import uuid
from contextlib import suppress
from typing import cast

import torch
from torch import Tensor

from swag_dist.core.posterior.shards import joined
from swag_dist.core.store import snapshot
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import (
    MANIFEST,
    SHARDS,
    ChainRecord,
    Manifest,
    Snapshot,
    VectorShardRecord,
)
from swag_dist.core.store.tensors import TensorsRecord, dtype_name, write_tensors, write_vector
from swag_dist.errors import UsageError, listing
from swag_dist.library.posterior import Posterior
from swag_dist.training.config.schema import Calibration
from swag_dist.training.config.stored import read_any_config


def check_folder(run: RunFolder, posterior: Posterior | None) -> None:
    """Raise if writing there would lose anything but an earlier result of `calibrate`."""
    if run.root.size() is not None:
        raise UsageError(f"`out` should be a folder, but {run.root} is a file.")
    written = (
        run.config,
        run.results,
        run.report,
        run.figures,
        run.losses,
        run.predictor,
        run.code,
        run.history,
        run.pending.root,
    )
    is_ours = False
    with suppress(UsageError):  # someone's own config.yaml
        is_ours = run.config.exists() and isinstance(read_any_config(run.config), Calibration)
    if not is_ours and (taken := [file.name for file in written if file.exists()]):
        raise UsageError(
            f"{run.root} already holds {listing(taken)}, and not from calibrate. Name another `out`."
        )
    if posterior and (run.posterior / MANIFEST).exists() and not _is_stored_in(run, posterior):
        chains = len(posterior.snapshot.counts if posterior.snapshot else posterior.parts()[1])
        if not is_ours or len(Snapshot.open(run.posterior).counts) > chains:
            raise UsageError(
                f"{run.posterior} holds another posterior, which would be lost. Name another `out`."
            )


def _is_stored_in(run: RunFolder, posterior: Posterior) -> bool:
    if posterior.snapshot:
        return posterior.snapshot.manifest == Snapshot.open(run.posterior).manifest
    stored = Posterior.load(run.posterior.uri)
    ours, theirs = posterior.parts()[2], stored.parts()[2]
    return (
        (stored.count, stored.rank, theirs.keys()) == (posterior.count, posterior.rank, ours.keys())
        and torch.equal(stored.mean, posterior.mean.cpu())
        and all(
            torch.equal(joined(theirs[name]), joined(tensor).cpu()) for name, tensor in ours.items()
        )
    )


def drop_evaluation(run: RunFolder) -> None:
    """Delete a folder's evaluation before its posterior is replaced, so that no one takes it for the new one's."""
    for stale in (run.results, run.report, run.predictor, run.pending.root):
        stale.delete()


def store_posterior(run: RunFolder, posterior: Posterior) -> None:
    """Write the posterior into the folder of `calibrate`. Call on one rank."""
    if (run.posterior / MANIFEST).exists() and _is_stored_in(run, posterior):
        return
    drop_evaluation(run)
    if posterior.snapshot:
        posterior.snapshot.copy_to(run.posterior)
    else:
        snapshot.FORMAT.write(run.posterior / MANIFEST, _write_shards(run, posterior))
    snapshot.delete_unnamed(run.posterior, [Snapshot.open(run.posterior).manifest])


def _write_shards(run: RunFolder, posterior: Posterior) -> Manifest:
    layout, states, rest = posterior.parts()

    def path(kind: str) -> str:
        return f"{SHARDS}/chain0-{kind}-{uuid.uuid4().hex[:12]}.arrow"

    def shards(kind: str, values: Tensor) -> list[VectorShardRecord]:
        record = write_vector(run.posterior, path(kind), values, durable=True)
        return [cast(VectorShardRecord, {**record, "start": 0, "stop": layout.size})]

    whole = {name: joined(tensor) for name, tensor in rest.items()}
    stored_rest = cast(TensorsRecord, write_tensors(run.posterior, path("rest"), whole))
    chains: list[ChainRecord] = [
        {
            "count": state.count,
            "mean": shards("mean", state.mean.read(0, layout.size)),
            "m2": shards("m2", state.m2.read(0, layout.size)),
            "columns": [
                {"collection": index, "shards": shards("column", column.read(0, layout.size))}
                for index, column in zip(state.collections, state.columns, strict=True)
            ],
            "rest": stored_rest,
        }
        for state in states
    ]
    return {
        "dtype": dtype_name(states[0].mean.pieces[0].dtype),
        "max_rank": max(len(state.columns) for state in states),
        "independent": False,
        "parameters": [
            {"name": name, "shape": list(shape)} for name, shape in layout.shapes.items()
        ],
        "chains": chains,
    }
