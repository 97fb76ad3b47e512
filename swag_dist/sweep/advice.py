"""Says where a sweep's winner lies at the edge of what was tried."""

from collections.abc import Sequence

from swag_dist.sweep.space import Dimension, Settings, Space, needs_training
from swag_dist.sweep.winner import Row

_LEAST_VALUES = 3  # of two, each is an edge
_EDGE_SHARE = 0.1  # of a range


def edge_advice(space: Space, best: Row) -> list[str]:
    """Only for keys that need training: of K and the draws, more is nearly always a little better."""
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
    others = [] if key == "swag.chains" else [own for own in recipes[0] if own != key]
    alike = [recipe for recipe in recipes if all(recipe[own] == best[own] for own in others)]
    return Dimension("grid", [recipe[key] for recipe in alike])


def _side(dimension: Dimension, value: float, least: int) -> str | None:
    if any(type(own) not in (int, float) for own in dimension.values):
        return None
    low, high = min(dimension.values), max(dimension.values)
    if dimension.is_range:
        low, high = dimension.at(_EDGE_SHARE), dimension.at(1 - _EDGE_SHARE)
    elif len(set(dimension.values)) < least:
        return None
    return "lower" if value <= low else "upper" if value >= high else None
