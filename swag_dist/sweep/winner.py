"""Chooses on validation data, and makes the winner a run of its own."""

from typing import Any

from swag_dist.store import checkpoint
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot

Row = dict[str, Any]


def _cost(row: Row) -> tuple[int, int]:
    return row["forward_passes"], row["swag.max_rank"]


def choose(rows: list[Row], tolerance: float) -> dict[str, Any]:
    """`best` has the lowest NLL, and `recommended` is the cheapest within `tolerance` of it."""
    scored = sorted(
        (row for row in rows if row["nll"] is not None), key=lambda row: (row["nll"], _cost(row))
    )
    best = scored[0]
    passes = sorted({row["forward_passes"] for row in scored})
    return {
        "best": best,
        "recommended": min(
            (row for row in scored if row["nll"] <= best["nll"] + tolerance), key=_cost
        ),
        "tolerance": tolerance,
        "cost_curve": [next(row for row in scored if row["forward_passes"] == n) for n in passes],
    }


def adopt(trial: RunFolder, run: RunFolder, max_rank: int) -> None:
    """Copy a finished training as if it had kept `max_rank` columns."""
    if checkpoint.newest_first(run.checkpoints):
        return
    last = checkpoint.read_last(trial.checkpoints)
    manifest = last["snapshot"]
    assert manifest is not None
    manifest["max_rank"] = max_rank
    for chain in manifest["chains"]:
        chain["columns"] = chain["columns"][max(0, len(chain["columns"]) - max_rank) :]
    Snapshot(trial.posterior, manifest).copy_to(run.posterior)
    last["diagnostics"] = None  # they depend on the columns, so the run's workers make them anew
    checkpoint.copy_states(last, trial.checkpoints, run.checkpoints)
