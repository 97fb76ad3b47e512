"""Chooses on validation data, and makes the winner a run of its own."""

from typing import Any

from swag_dist.store import checkpoint
from swag_dist.store.run import RunFolder
from swag_dist.store.snapshot import Snapshot

Row = dict[str, Any]


def ranked_nll(row: Row) -> float | None:
    """That of the method that `predict` would use. Sweeps of version 1 have only plain SWAG's."""
    nll: float | None = row.get("calibrated_nll", row["nll"])
    return nll


def passes(row: Row) -> int:
    """The forward passes of that method."""
    return int(row.get("calibrated_forward_passes") or row["forward_passes"])


def _cost(row: Row) -> tuple[int, int]:
    return passes(row), row["swag.max_rank"]


def ranking(rows: list[Row]) -> list[tuple[float, Row]]:
    """The rows that have a result, best first, each with its `ranked_nll`."""
    scored = [(nll, row) for row in rows if (nll := ranked_nll(row)) is not None]
    return sorted(scored, key=lambda own: (own[0], _cost(own[1]), own[1]["nll"] or 0))


def choose(rows: list[Row], tolerance: float) -> dict[str, Any]:
    """`best` has the lowest NLL, and `recommended` is the cheapest within `tolerance` of it."""
    ranked = ranking(rows)
    lowest, best = ranked[0]
    counts = sorted({passes(row) for _, row in ranked})
    return {
        "best": best,
        "recommended": min((row for nll, row in ranked if nll <= lowest + tolerance), key=_cost),
        "tolerance": tolerance,
        "cost_curve": [next(row for _, row in ranked if passes(row) == n) for n in counts],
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
