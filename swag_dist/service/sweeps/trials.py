"""A sweep's trainings in its folder, which is all that resuming it needs, and how Optuna sees them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from swag_dist.core.store.checkpoint import Checkpoint, best_window, is_finished, read_last
from swag_dist.core.store.documents import write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import DivergedError, FormatError, SwagError
from swag_dist.keys import tag
from swag_dist.service.sweeps.objective import WORST, Objective
from swag_dist.service.sweeps.space import Settings, Space
from swag_dist.training.config.load import change, config_text
from swag_dist.training.config.schedule import Schedule
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import AFTER_TRAINING, OPERATIONAL, settings_of, use_code_of
from swag_dist.training.data.module import DataModule
from swag_dist.training.sources import open_data
from swag_dist.user_code import describe

# These act on the burn-in only through its learning rates, or not at all.
_NOT_IN_BURN_IN = (
    "train.schedule",
    "train.lr",
    "train.warmup_epochs",
    "train.epochs",
    "swag.lr",
    "swag.start_epoch",
    "swag.every",
    "swag.unit",
    "swag.max_rank",
    "swag.parameters",
    "baselines.",
)


def burn_in_key(schedule: Schedule) -> str | None:
    """Return a key that is equal for two trainings whose burn-ins are the same, step for step."""
    if not schedule.burn_in:
        return None
    settings = settings_of(schedule.config, (*OPERATIONAL, *AFTER_TRAINING, *_NOT_IN_BURN_IN))
    train = schedule.config.train
    if (
        train.has_own_optimizer or train.has_own_schedule
    ):  # whose learning rates can't be known here
        settings |= {
            "train.lr": train.lr,
            "train.schedule": train.has_own_schedule and train.schedule,
        }
    return tag(settings, [schedule.learning_rate(step) for step in range(schedule.burn_in)])


def _mean_nll(last: Checkpoint) -> float | None:
    """The validation NLL of the mean that it would end with."""
    if windows := last.get("windows"):
        return windows[best_window(windows)]["nll"]
    return last["history"][-1].get("swa_validation_nll") if last["history"] else None


@dataclass(frozen=True)
class Trial:
    """One training, at the sweep's largest K."""

    sweep: Location
    settings: Settings

    @classmethod
    def stored(cls, sweep: Location) -> list["Trial"]:
        notes = (
            read_if_present(sweep / f"trials/{name}/trial.json")
            for name in (sweep / "trials").children()
        )
        return [cls(sweep, note["settings"]) for note in notes if note]

    @property
    def name(self) -> str:
        return tag(self.settings)

    @property
    def run(self) -> RunFolder:
        return RunFolder(self.sweep / "trials" / self.name)

    def config(self, space: Space) -> Config:
        measured = space.settings.asha or space.settings.search == "optuna"
        changes = {
            "swag.max_rank": space.max_rank,
            "swag.validate_mean": space.base.swag.validate_mean,
        }
        if measured:
            changes |= {"swag.validate_mean": True, "train.validate_every": 1}
        return change(space.base, self.settings | changes)

    def record(self, status: str, message: str | None = None) -> None:
        write_json(
            self.run.root / "trial.json",
            {"settings": self.settings, "status": status, "message": message},
        )

    def record_failure(self, error: Exception) -> None:
        """Store why this trial failed, so that the sweep can go on without it."""
        message = str(error) if isinstance(error, SwagError) else describe(error)
        self.record("diverged" if isinstance(error, DivergedError) else "failed", message)

    def is_due(self) -> bool:
        return self.outcome()["status"] in ("pending", "failed")

    def begin(self, config: Config) -> tuple[DataModule, Location | None]:
        """Make its folder ready. Return its data, and where its burn-in is shared, if it has one."""
        self.record("pending")
        self.run.stop.delete()
        self.run.config.write_bytes(config_text(config).encode())
        RunFolder(self.sweep).code.copy_tree(self.run.code)
        use_code_of(RunFolder(self.sweep), config)
        data = open_data(config)
        key = burn_in_key(Schedule.of(config, data.epoch_examples))
        return data, self.sweep / f"burn-in/{key}" if key else None

    def outcome(self) -> dict[str, Any]:
        """Report how the trial ended. Its status is `finished`, `stopped`, `diverged`, `failed` or `pending`."""
        note = {"status": "pending", "message": None} | read_if_present(
            self.run.root / "trial.json", {}
        )
        try:
            last = read_last(self.run.checkpoints)
        except FormatError:
            last = None
        return {
            "name": self.name,
            "settings": self.settings,
            "status": "finished" if is_finished(self.run.checkpoints) else note["status"],
            "message": note["message"],
            "epochs": len(last["history"]) if last else 0,
            "swa_nll": _mean_nll(last) if last else None,
        }


def distributions(space: Space) -> dict[str, Any]:
    """The space in Optuna's terms, which are numbers: a value from a range, or a place in a list."""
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
    """Turn settings into a point in Optuna's terms."""
    return {
        key: settings[key] if d.is_range else d.values.index(settings[key])
        for key, d in space.searched.items()
    }


def settings_at(space: Space, point: Mapping[str, Any]) -> Settings:
    """Turn a point in Optuna's terms into settings."""
    return {
        key: point[key] if d.is_range else d.values[point[key]] for key, d in space.searched.items()
    }


def measure(trial: Trial, objective: Objective) -> float:
    """What Optuna minimises: the objective's loss for the SWA weights that the trial has ended with."""
    outcome = trial.outcome()
    if outcome["status"] in ("diverged", "failed") or outcome["swa_nll"] is None:
        return WORST
    if objective.metric == "nll":
        return objective.loss(outcome["swa_nll"])
    last = read_last(trial.run.checkpoints)
    epoch = (
        windows[best_window(windows)]["epoch"]
        if (windows := last.get("windows"))
        else len(last["history"])
    )
    return objective.epoch_loss(last["history"][epoch - 1]) if epoch else WORST


def search_seed(space: Space, known: int) -> int:
    """Return the seed of a search. It depends on the `known` trials, or a resumed search would propose those
    again.
    """
    return space.base.run.seed % 2**31 + known
