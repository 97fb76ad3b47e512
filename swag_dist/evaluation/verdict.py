"""One sentence on whether SWAG helped, with a paired bootstrap interval."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

CHEAP = ("last_iterate", "sgd", "sgd_temperature", "swa", "swa_temperature")  # one forward pass
_RESAMPLES = 2000


def paired_interval(differences: NDArray[Any]) -> tuple[float, float]:
    """The 95% percentile interval of the mean, from resampling examples."""
    generator, n = np.random.default_rng(0), len(differences)
    means = [differences[generator.integers(n, size=n)].mean() for _ in range(_RESAMPLES)]
    low, high = np.quantile(means, [0.025, 0.975])
    return float(low), float(high)


def verdict(losses: Mapping[str, NDArray[Any]], default: str, split: str) -> dict[str, Any]:
    """`losses` holds each method's NLL of each example. `default` is what `predict` uses."""
    nll = {name: float(v.mean()) for name, v in losses.items() if np.isfinite(v).all()}
    cheap = min((name for name in nll if name in CHEAP), key=nll.__getitem__, default=None)
    if cheap is None or default not in nll:
        return {"sentence": "There is no verdict: some predictions aren't finite."}
    best = min(nll, key=lambda name: (nll[name], name != cheap))

    def against_cheap(name: str) -> dict[str, Any]:
        gains = losses[cheap] - losses[name]
        return {"method": name, "gain": float(gains.mean()), "interval": paired_interval(gains)}

    def words(result: dict[str, Any]) -> str:
        gain, (low, high) = result["gain"], result["interval"]
        low, high, side = (low, high, "below") if gain > 0 else (-high + 0.0, -low + 0.0, "above")
        noise = ", so within noise" if low <= 0 <= high else ""
        return f"{abs(gain):.3f} {side} {cheap} (95% interval {low:.3f} to {high:.3f}{noise})"

    leader, own = against_cheap(best), against_cheap(default)
    sentence = f"{best} is best, with a {split} NLL of {nll[best]:.3f}"
    if best == cheap:
        equal = np.array_equal(losses[default], losses[cheap])
        how = "chose scale 0, which is the same" if equal else f"is {words(own)}"
        sentence = f"SWAG did not help: the cheap baseline {sentence}, and {default} {how}."
    else:
        sentence += f": {words(leader)}, the best of the cheap baselines"
        sentence += "." if best == default else f"; {default}, which predict uses, is {words(own)}."
    return {"sentence": sentence, "cheap_baseline": cheap, "best": leader, "default": own}
