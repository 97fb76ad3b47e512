"""The search space, and which of its keys need training. Nothing here imports torch."""

import itertools
import math
import random
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import getitem
from typing import Any

from swag_dist.errors import UsageError, suggest
from swag_dist.keys import derive_seed, tag
from swag_dist.redaction import redact_tree
from swag_dist.service.sweeps.default import with_default_sweep
from swag_dist.service.sweeps.objective import Objective
from swag_dist.training.config.load import change, known_keys, unknown_key
from swag_dist.training.config.machine import check_workers
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.sweep import SweepConfig
from swag_dist.training.config.stored import OPERATIONAL

Settings = dict[str, Any]  # by dotted key

MAX_COMBINATIONS = 20_000
KINDS = ("grid", "choice", "uniform", "loguniform")
_ARGUMENTS = (
    "model.args",
    "data.args",
    "task.args",
    "train.optimizer_args",
)  # whose keys are the user's own


def _is_argument(key: str) -> bool:
    return any(key.startswith(f"{section}.") for section in _ARGUMENTS)


def needs_training(key: str) -> bool:
    """Whether a change of this key needs a new training.

    K doesn't, as the last k columns of a snapshot are the rank-k posterior.
    """
    return key != "swag.max_rank" and not key.startswith("evaluate.")


@dataclass(frozen=True)
class Dimension:
    """The values that a sweep tries for one config key."""

    kind: str
    values: list[Any]  # of a range, its two ends
    whole: bool = False  # a range over a key that takes integers

    @property
    def is_range(self) -> bool:
        return self.kind.endswith("uniform")

    def draw(self, generator: random.Random) -> Any:
        return self.at(generator.random())  # the one method whose stream Python keeps

    def at(self, share: float) -> Any:
        """The value this share of the way, in [0, 1), through the list or the range."""
        if not self.is_range:
            return self.values[int(share * len(self.values))]
        low, high = self.values[0], self.values[1] + self.whole
        value = (
            low + share * (high - low) if self.kind == "uniform" else low * (high / low) ** share
        )
        return int(value) if self.whole else value


def _entries(space: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Keys may be nested as well as dotted."""
    entries: dict[str, Any] = {}
    for key, value in space.items():
        path = f"{prefix}{key}"
        section = path in _ARGUMENTS or any(k.startswith(f"{path}.") for k in known_keys())
        nested = section and isinstance(value, dict) and not value.keys() & set(KINDS)
        entries |= _entries(value, f"{path}.") if nested else {path: value}
    return entries


def _check_key(key: str, where: str, values: Any) -> None:
    if redact_tree(values, key) != values:
        raise UsageError(
            f"In {where}, {key} holds a password or key, which the sweep would store with each trial. "
            "Set it outside the sweep, or in the environment."
        )
    if key not in set(known_keys()) and not _is_argument(key):
        raise UsageError(f"In {where}, {unknown_key(key)}")
    if (
        f"{key}.".startswith((*OPERATIONAL, "sweep", "baselines.", "run.", "evaluate.ood"))
        and key != "run.seed"
    ):
        raise UsageError(
            f"{key} doesn't change the posterior's validation metrics, so it can't be swept."
        )


def _recipes(config: Config, entries: list[dict[str, Any]]) -> list[Settings]:
    """Each with the same keys: where one leaves a key out, it has the config's value."""
    recipes = [_entries(entry) for entry in entries]
    keys, base_settings = (
        list(dict.fromkeys(key for recipe in recipes for key in recipe)),
        config.model_dump(),
    )
    for key in keys:
        _check_key(key, "sweep.recipes", [recipe.get(key) for recipe in recipes])

    def value(recipe: Settings, key: str) -> Any:
        try:
            return recipe[key] if key in recipe else reduce(getitem, key.split("."), base_settings)
        except (KeyError, TypeError):
            raise UsageError(f"The config has no {key}, so all of sweep.recipes need it.") from None

    return [{key: value(recipe, key) for key in keys} for recipe in recipes] or [{}]


def _dimension(config: Config, key: str, entry: Any) -> Dimension:
    _check_key(key, "sweep.space", entry)
    entry = {"grid": entry} if isinstance(entry, list) else entry
    kind, values = (
        next(iter(entry.items())) if isinstance(entry, dict) and len(entry) == 1 else ("", None)
    )
    if kind not in KINDS or not isinstance(values, list) or not values:
        raise UsageError(
            f"sweep.space.{key} should be a list of values, {{choice: [...]}}, {{uniform: [low, high]}} "
            f"or {{loguniform: [low, high]}}, not {entry!r}.{'' if kind in KINDS else suggest(str(kind), KINDS)}"
        )
    if not Dimension(kind, values).is_range:
        return Dimension(kind, list({tag(value): value for value in values}.values()))
    numbers = len(values) == 2 and all(type(value) in (int, float) for value in values)
    if not numbers or values[0] >= values[1] or (kind == "loguniform" and values[0] <= 0):
        raise UsageError(
            f"sweep.space.{key} needs [low, high] with low < high, above 0 for loguniform."
        )
    try:
        change(config, {key: float(values[0])})
    except UsageError:
        return Dimension(kind, values, whole=True)
    return Dimension(
        kind,
        values,
        whole=_is_argument(key) and type(values[0]) is type(values[1]) is int,
    )


def _product(dimensions: dict[str, Dimension]) -> list[Settings]:
    every = itertools.product(*(dimension.values for dimension in dimensions.values()))
    return [dict(zip(dimensions, values, strict=True)) for values in every]


class Space:
    """A sweep's search space. It checks every value, and every combination that is known in advance.

    `workers` are those of each training; by default the config's.
    """

    def __init__(self, config: Config, workers: int | None = None) -> None:
        config = with_default_sweep(config)
        assert config.sweep is not None
        self.settings: SweepConfig = config.sweep
        self.objective = Objective.of(config.sweep)
        self._workers = workers or config.scaling.workers
        self.base = change(config, {"sweep": None})
        self.dimensions = {
            key: _dimension(self.base, key, entry)
            for key, entry in _entries(self.settings.space).items()
        }
        self.searched = {key: d for key, d in self.dimensions.items() if needs_training(key)}
        self.recipes = _recipes(self.base, self.settings.recipes)
        self.keys = [*self.recipes[0], *self.dimensions]
        if both := self.recipes[0].keys() & self.dimensions.keys():
            raise UsageError(f"{min(both)} is in both sweep.recipes and sweep.space.")
        search, trials = self.settings.search, self.settings.trials
        if search != "grid" and not self.dimensions:
            raise UsageError(f"sweep.search: {search} needs a sweep.space.")
        if search == "optuna" and self.settings.recipes:
            raise UsageError("Optuna chooses what to train, so it can't be given sweep.recipes.")
        if search == "grid" and (trials or any(d.is_range for d in self.dimensions.values())):
            raise UsageError("Ranges and sweep.trials need sweep.search: random or optuna.")
        if search != "grid" and not trials:
            raise UsageError(f"sweep.search: {search} needs sweep.trials.")
        if search == "optuna" and not self.searched:
            raise UsageError(
                "Optuna chooses what to train, but no key of sweep.space needs training."
            )
        self._grid = {
            key: d
            for key, d in self.dimensions.items()
            if (search == "grid" or d.kind == "grid")
            and not (search == "optuna" and key in self.searched)
        }
        size = (trials or 1) * math.prod(len(d.values) for d in self._grid.values())
        size *= len(self.recipes)
        if size > MAX_COMBINATIONS:
            raise UsageError(
                f"sweep.space has {size:,} combinations; the limit is {MAX_COMBINATIONS:,}."
            )
        # For Optuna these stand in for what it will choose, in checks and estimates.
        drawn = [c for trial in range(trials or 1) for c in self.drawn(trial)]
        self.combinations = list({tag(combination): combination for combination in drawn}.values())
        ends = [drawn[0] | {k: v} for k, d in self.dimensions.items() for v in d.values]
        for combination in (*ends, *self.combinations):
            self.config_of(combination)
        self.max_rank: int = max(
            combination.get("swag.max_rank", self.base.swag.max_rank)
            for combination in (*ends, *drawn)
        )

    def drawn(self, trial: int | str) -> list[Settings]:
        """Each recipe with the grid, and with one seeded draw of every other key."""
        generator = random.Random(derive_seed(self.base.run.seed, "sweep", trial))
        draw = {k: d.draw(generator) for k, d in self.dimensions.items() if k not in self._grid}
        return [
            recipe | {key: (draw | point)[key] for key in self.dimensions}
            for recipe in self.recipes
            for point in _product(self._grid)
        ]

    def config_of(self, combination: Settings) -> Config:
        try:
            config = change(self.base, combination)
            check_workers(config, self._workers)
        except UsageError as error:
            raise UsageError(
                f"The sweep leads to {describe(combination)}, where: {error}"
            ) from None
        return config

    @cached_property
    def varied(self) -> list[str]:
        """The keys to show: all but those that every recipe sets alike."""
        differ = [key for key in self.recipes[0] if len({tag(r[key]) for r in self.recipes}) > 1]
        return [*differ, *self.dimensions] or self.keys

    def trainings(self) -> list[Settings]:
        """The distinct training settings."""
        return list(
            {tag(training): training for training in map(training_part, self.combinations)}.values()
        )

    def combinations_of(self, training: Settings) -> list[Settings]:
        if self.settings.search == "optuna":
            return [combination | training for combination in self.drawn(tag(training))]
        return [c for c in self.combinations if training_part(c) == training]


def training_part(combination: Settings) -> Settings:
    """The settings of a combination that need a training of their own."""
    return {key: value for key, value in combination.items() if needs_training(key)}


def describe(settings: Settings, keys: Collection[str] | None = None) -> str:
    """Describe a combination's settings in words. With `keys`, only those."""
    words = (
        f"{key}={value:.4g}" if isinstance(value, float) else f"{key}={value}"
        for key, value in settings.items()
        if keys is None or key in keys
    )
    return " ".join(words) or "the config's settings"
