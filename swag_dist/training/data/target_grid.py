"""The bins on which a numeric target's distribution is predicted. They are fitted while packing."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from swag_dist.training.data.rounding import coarse_range

_INNER_BINS, _TAIL_BINS = 192, 20
_FURTHEST = 100  # the tails reach this many times the training range
_KNEES = (0.03, 0.1, 0.3, 1, 3)  # as multiples of the typical target
COMPONENTS = 3


class TargetGrid(BaseModel):
    """The bins of a numeric target, on a scale on which it is about standard normal."""

    edges: list[float]  # in the target's units. If it is never negative, the first bin is 0 alone.
    positions: list[float]  # of the edges, on the network's scale
    centres: list[float]  # there, of equal shares of the targets. A network starts from these.
    spreads: list[float]


def _knee(y: NDArray[Any]) -> float:
    """The c for which asinh(y / c) is likeliest to be normal. A large one leaves y as it is."""
    typical = float(np.median(np.abs(y[y != 0])))

    def misfit(knee: float) -> float:
        return float(np.log(np.arcsinh(y / knee).std()) + np.log(np.hypot(y, knee)).mean())

    return min([*(share * typical for share in _KNEES), 100 * float(np.abs(y).max())], key=misfit)


def fit_grid(y: NDArray[Any]) -> TargetGrid | None:
    """Fit the bins to the training targets, or return None if those are constant."""
    values = np.unique(y := y.astype(np.float64))
    if values[-1] - values[0] <= 1e-9 * np.abs(values).max():
        return None
    knee, step = _knee(y), np.diff(values).min()
    warped = np.arcsinh(y / knee)
    ends = np.arcsinh(np.array(coarse_range(float(values[0]), float(values[-1]))) / knee)
    inner = knee * np.sinh(np.linspace(ends[0], ends[1], _INNER_BINS + 1))
    counted = (values - values[0]) / step
    is_stepped = len(values) < len(y) / 2 and np.allclose(
        counted, counted.round(), atol=1e-3, rtol=0
    )
    if is_stepped:  # as counts are. Finer bins would only reward spikes at the values.
        inner = values[0] + step * (np.unique(np.round((inner - values[0]) / step)) + 0.5)
        inner = np.append(values[0] - step / 2, inner)
    reach = _FURTHEST * (values[-1] - values[0])
    below, above = (np.geomspace(width, reach, _TAIL_BINS) for width in np.diff(inner)[[0, -1]])
    edges = np.concatenate([inner[0] - below[::-1], inner, inner[-1] + above])

    def positions_of(points: NDArray[Any]) -> NDArray[Any]:
        """Linear beyond the training range, so that a wide prediction has no absurd mean."""
        inside = points.clip(values[0], values[-1])
        stretched = np.arcsinh(inside / knee) + (points - inside) / np.hypot(inside, knee)
        standardised: NDArray[Any] = (stretched - warped.mean()) / warped.std()
        return standardised

    positions = positions_of(edges)
    if values[0] >= 0:
        edges = np.append([0, 0], edges[edges > 0])
        positions = positions_of(edges)
        if is_stepped and values[0] == 0:  # nothing lies between 0 and the next edge
            positions[:2] = positions[2]
    parts = np.array_split(np.sort(positions_of(y.repeat(COMPONENTS))), COMPONENTS)
    return TargetGrid(
        edges=edges.tolist(),
        positions=positions.tolist(),
        centres=[float(part.mean()) for part in parts],
        spreads=[max(0.1, float(part.std())) for part in parts],
    )
