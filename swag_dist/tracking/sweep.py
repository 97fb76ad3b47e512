"""Sends a sweep to MLflow: a parent run, with a child for each training and each combination."""

from swag_dist.config.load import flatten
from swag_dist.config.schema import Config
from swag_dist.config.stored import open_run, settings_of
from swag_dist.keys import tag
from swag_dist.store.documents import read_json
from swag_dist.store.run import RunFolder
from swag_dist.sweep.space import describe
from swag_dist.sweep.trials import Trial
from swag_dist.sweep.winner import ranking
from swag_dist.tracking.client import Store, TrackedRun
from swag_dist.tracking.mirror import RunMirror, history_points, versions

_STATUS = {"finished": "FINISHED", "stopped": "KILLED", "diverged": "FAILED", "failed": "FAILED"}


class SweepMirror:
    """Copies a sweep's folder to MLflow, as a parent run with children."""

    def __init__(self, folder: RunFolder, config: Config) -> None:
        self._folder, self._store = folder, Store(config)
        self._parent = self._store.run_of(folder.root, folder.root.name)
        assert config.sweep is not None
        # The parent has no one value of these.
        swept = (
            "sweep.recipes",
            *(k for own in (config.sweep.space, *config.sweep.recipes) for k in flatten(own)),
        )
        self._parent.describe(
            settings_of(config, swept), versions() | {"swag_dist.run": str(folder.root)}
        )
        self._parent.set_status("RUNNING")
        self._trainings: dict[str, TrackedRun] = {}
        self._ended: set[str] = set()

    def update(self, otherwise: str = "RUNNING") -> None:
        for trial in (t for t in Trial.stored(self._folder.root) if t.name not in self._ended):
            if trial.name not in self._trainings:
                name = f"training {describe(trial.settings)}"
                child = self._store.run(tag(self._parent.id, trial.name), name, self._parent)
                child.describe(trial.settings, {"swag_dist.kind": "training"})
                self._trainings[trial.name] = child
            status = trial.outcome()["status"]
            self._trainings[trial.name].log(history_points(trial.run))
            self._trainings[trial.name].set_status(_STATUS.get(status, otherwise))
            if status in ("finished", "diverged"):
                self._ended.add(trial.name)

    def finish(self, status: str) -> None:
        self.update("KILLED")
        if status == "FINISHED" and "swag_dist.winner" not in self._parent.tags:
            self._send_results()
        self._parent.set_status(status)

    def _send_results(self) -> None:
        root, parent = self._folder.root, self._parent
        summary = read_json(root / "sweep.json")
        for _, row in ranking(summary["rows"]):
            params = {
                key: value for key, value in row.items() if "." in key or key in summary["keys"]
            }
            name = " ".join(f"{key.split('.')[-1]}={row[key]}" for key in summary["keys"])
            child = self._store.run(tag(parent.id, "row", params), name[:200], parent)
            child.describe(
                params, {"swag_dist.kind": "combination", "swag_dist.training": row["training"]}
            )
            scores = (
                key for key in row.keys() - params.keys() if isinstance(row[key], int | float)
            )
            child.log(
                (key if key.endswith("forward_passes") else f"validation.{key}", row[key], 0)
                for key in scores
            )
            child.set_status("FINISHED")
        RunMirror(*open_run((root / "best").uri), parent=parent).finish("FINISHED")
        parent.log(
            [
                ("trainings", summary["trainings"], 0),
                ("best.validation.nll", summary["best"]["nll"], 0),
                ("best.validation.calibrated_nll", ranking(summary["rows"])[0][0], 0),
            ]
        )
        parent.attach(
            root / name
            for name in ("sweep.json", "best.yaml", "recommended.yaml", "report.html", "figures")
        )
        parent.describe({}, {"swag_dist.winner": str(root / "best")})
