"""Chooses on validation data, says if the winner lies at an edge, and makes it a run of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

from swag_dist.core.store import checkpoint
from swag_dist.core.store.documents import Format
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.service.sweeps.objective import Objective
from swag_dist.service.sweeps.space import Dimension, Settings, Space, needs_training

SWEEP_FORMAT = Format("sweep", 3, sealed=False)  # of `sweep.json`
Row = dict[str, Any]
_LEAST_VALUES = 3  # of two, each is an edge
_EDGE_SHARE = 0.1  # of a range


def passes(row: Row) -> int:
    """The forward passes of the method that `predict` would use."""
    return int(row.get("calibrated_forward_passes") or row["forward_passes"])


def _cost(row: Row) -> tuple[int, int]:
    return passes(row), row["swag.max_rank"]


def ranking(rows: list[Row], objective: Objective) -> list[tuple[float, Row]]:
    """The rows that have a result, best first, each with its value of the objective."""
    scored = [(value, row) for row in rows if (value := objective.value(row)) is not None]
    return sorted(
        scored, key=lambda entry: (objective.loss(entry[0]), _cost(entry[1]), entry[1]["nll"] or 0)
    )


def objective_of(summary: Mapping[str, Any]) -> Objective:
    """The objective that a sweep's summary was chosen by."""
    return Objective(summary["metric"], summary["mode"])


def choose(rows: list[Row], tolerance: float, objective: Objective) -> dict[str, Any]:
    """Choose the winners: the `best`, and as `recommended` the cheapest within `tolerance` of it."""
    ranked = ranking(rows, objective)
    best_value, best = ranked[0]
    counts = sorted({passes(row) for _, row in ranked})
    return objective._asdict() | {
        "best": best,
        "recommended": min(
            (row for value, row in ranked if abs(value - best_value) <= tolerance), key=_cost
        ),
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
    checkpoint.copy_states(last, trial, run)


def edge_advice(space: Space, best: Row) -> list[str]:
    """Say if the winner lies at the edge of the space.

    Only keys that need training count: of K and the draws, more is nearly always a little better.
    """
    advice = []
    for key in filter(needs_training, space.varied):
        if type(best[key]) not in (int, float) or key == "run.seed":
            continue
        dimension = space.dimensions.get(key) or _among_recipes(space.recipes, best, key)
        if side := _side(dimension, best[key], least=2 if key == "swag.chains" else _LEAST_VALUES):
            if side == "lower" and best[key] <= (1 if key == "swag.chains" else 0):
                continue  # there is nothing below
            advice.append(
                f"The best {key}, {best[key]:.4g}, is at the {side} edge of those tried "
                f"({min(dimension.values):.4g} to {max(dimension.values):.4g}). "
                f"Try {'lower' if side == 'lower' else 'higher'} values."
            )
    return advice


def _among_recipes(recipes: Sequence[Settings], best: Row, key: str) -> Dimension:
    """The values in the recipes that differ from the best in nothing else, or all numbers of chains."""
    others = [] if key == "swag.chains" else [setting for setting in recipes[0] if setting != key]
    alike = [recipe for recipe in recipes if all(recipe[other] == best[other] for other in others)]
    return Dimension("grid", [recipe[key] for recipe in alike])


def _side(dimension: Dimension, value: float, least: int) -> str | None:
    if any(type(value) not in (int, float) for value in dimension.values):
        return None
    low, high = min(dimension.values), max(dimension.values)
    if dimension.is_range:
        low, high = dimension.at(_EDGE_SHARE), dimension.at(1 - _EDGE_SHARE)
    elif len(set(dimension.values)) < least:
        return None
    return "lower" if value <= low else "upper" if value >= high else None
