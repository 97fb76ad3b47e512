"""A sweep's space in Optuna's terms, which are numbers: a value from a range, or a place in a list."""

from collections.abc import Mapping
from typing import Any

from swag_dist.sweep.space import Settings, Space
from swag_dist.sweep.trials import Trial

WORST = 1e9  # the measure of a trial that has none


def distributions(space: Space) -> dict[str, Any]:
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    kinds, found = optuna.distributions, dict[str, Any]()
    for key, d in space.searched.items():
        if d.is_range:
            kind = kinds.IntDistribution if d.whole else kinds.FloatDistribution
            found[key] = kind(*d.values, log=d.kind == "loguniform")
        else:
            found[key] = kinds.CategoricalDistribution(range(len(d.values)))
    return found


def point_of(space: Space, settings: Settings) -> dict[str, Any]:
    return {
        key: settings[key] if d.is_range else d.values.index(settings[key])
        for key, d in space.searched.items()
    }


def settings_at(space: Space, point: Mapping[str, Any]) -> Settings:
    return {
        key: point[key] if d.is_range else d.values[point[key]] for key, d in space.searched.items()
    }


def measure(trial: Trial) -> float:
    """What Optuna minimises: the last validation NLL of the SWA mean."""
    outcome = trial.outcome()
    usable = outcome["status"] not in ("diverged", "failed") and outcome["swa_nll"] is not None
    return float(outcome["swa_nll"]) if usable else WORST


def seed(space: Space, known: int) -> int:
    """With the same seed, a resumed search would propose its `known` trials again."""
    return space.base.run.seed % 2**31 + known
