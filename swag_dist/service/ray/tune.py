"""The two stages of a sweep on Ray Tune: Ray Train trials, then cheap trials on their snapshots."""

import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any

from ray import tune

from swag_dist.core.store.checkpoint import newest_first
from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import read_if_present
from swag_dist.errors import BusyError, SwagError
from swag_dist.service.ray.capacity import Needs, is_embedded
from swag_dist.service.ray.cluster import restore_home
from swag_dist.service.ray.train import run_on_ray
from swag_dist.service.sweeps.objective import WORST
from swag_dist.service.sweeps.scoring import Scoring, score, score_together
from swag_dist.service.sweeps.space import Settings, Space
from swag_dist.service.sweeps.trials import (
    Trial,
    distributions,
    measure,
    point_of,
    search_seed,
    settings_at,
)
from swag_dist.service.workers.job import Job
from swag_dist.training.sources import open_data

_DEFAULTS = {
    "RAY_AIR_NEW_OUTPUT": "0",  # the new output prints tables even at verbose=0
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Ctrl-C ends the sweep, not just its current stage
    "TUNE_FORCE_TRIAL_CLEANUP_S": "86400",  # a stopped trial ends at its next checkpoint
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "86400",
}


def _ignore(message: str) -> None:
    """A trial's driver has no terminal."""


def _settings(space: Space, chosen: dict[str, Any]) -> Settings:
    """A grid's trial has them whole, and Optuna's has a point."""
    if "settings" in chosen:
        return dict(chosen["settings"])
    return settings_at(space, chosen)


class _Training(tune.Trainable):  # type: ignore[misc]
    """Drives one Ray Train run, and reports the SWA mean's validation NLL after each epoch.

    Tune would stop a trial by killing its driver, which leaks the workers' placement group. Here
    the workers are asked to stop, and end as usual.
    """

    def setup(self, config: dict[str, Any], space: Space, folder: Location, cuda: bool) -> None:
        restore_home()
        self._space, self._folder, self._cuda = space, folder, cuda
        self._thread: threading.Thread | None = None
        self._stopping = threading.Event()
        self.reset_config(config)

    def reset_config(self, config: dict[str, Any]) -> bool:
        self.cleanup()
        self._trial = Trial(self._folder, _settings(self._space, config))
        self._reported, self._thread = 0, None
        self._stopping.clear()
        return True

    def step(self) -> dict[str, Any]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run_or_record, daemon=True)
            self._thread.start()
        while True:
            running = self._thread.is_alive()
            measures = [
                self._space.objective.epoch_loss(row)
                for row in read_if_present(self._trial.run.history, [])
                if row["collections"]
            ]
            if self._space.settings.asha and len(measures) > self._reported:
                self._reported += 1
                return {"nll": measures[self._reported - 1], "collected": self._reported}
            if not running:
                failed = self._trial.outcome()["status"] in ("diverged", "failed") or not measures
                return {
                    "nll": WORST if failed else measures[-1],
                    "collected": self._reported,
                    "done": True,
                }
            self._thread.join(0.3 if self._folder.is_local else 2)

    def cleanup(self) -> None:
        if self._thread is not None and self._thread.is_alive():
            self._stopping.set()
            self._trial.run.stop.write_bytes(b"")
            self._thread.join()

    def _run_or_record(self) -> None:
        try:
            self._run()
        except Exception as error:
            self._trial.record_failure(error)

    @contextmanager
    def _turn(self, folder: Location, needless: Callable[[], bool]) -> Iterator[str | None]:
        """Wait for a lease, unless `needless` comes true first. A waiting trial holds no CPU."""
        with ExitStack() as stack:
            token = None
            while token is None and not needless() and not self._stopping.is_set():
                try:
                    token = stack.enter_context(lease(folder))
                except BusyError:
                    time.sleep(1)
            yield token

    def _run(self) -> None:
        trial, config = self._trial, self._trial.config(self._space)
        with self._turn(trial.run.root, lambda: False) as token:
            if token is None or not trial.is_due():
                return  # Optuna may propose a setting twice
            data, shared = trial.begin(config)
            with ExitStack() as stack:
                if shared:  # the first to come makes the burn-in, and the others wait for it
                    stack.enter_context(self._turn(shared, lambda: bool(newest_first(shared))))
                if not self._stopping.is_set():
                    job = Job(config, data, trial.run, token, self._cuda, burn_in=shared)
                    run_on_ray(job, _ignore, _ignore, queues=True)


class _OnEnd(tune.Callback):  # type: ignore[misc]
    def __init__(self, ended: Callable[[dict[str, Any], bool], None]) -> None:
        self._ended = ended

    def on_trial_complete(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._ended(trial.config, True)

    def on_trial_error(self, iteration: int, trials: list[Any], trial: Any, **info: Any) -> None:
        self._ended(trial.config, False)

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()  # Tune pickles callbacks for a restore that isn't used


class _FollowCluster(tune.Callback):  # type: ignore[misc]
    """Keeps as many trials going as the cluster has room for now.

    Unless it is embedded, as many again wait for room, which makes an autoscaler add nodes.
    """

    def __init__(self, searcher: Any, needs: Needs) -> None:
        self._searcher, self._needs, self._due = searcher, needs, 0.0

    def on_step_begin(self, iteration: int, trials: list[Any], **info: Any) -> None:
        if time.monotonic() >= self._due:
            room = max(1, self._needs.capacity() // self._needs.most)
            self._searcher.max_concurrent = room if is_embedded() else 2 * room
            self._due = time.monotonic() + 2

    def __reduce__(self) -> tuple[Any, ...]:
        return tune.Callback, ()


def _fit(
    folder: Location, trainable: Any, space: Any, callbacks: list[Any], retries: int, **options: Any
) -> Any:
    """Tune's own state is thrown away: the sweep's folder says what is done."""
    for name, value in _DEFAULTS.items():
        os.environ.setdefault(name, value)
    logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
    filesystem, path = (folder / "ray").filesystem()
    try:
        return tune.Tuner(
            trainable,
            param_space=space,
            tune_config=tune.TuneConfig(
                metric="nll",
                mode="min",
                reuse_actors=True,
                trial_dirname_creator=lambda t: t.trial_id,
                **options,
            ),
            run_config=tune.RunConfig(
                name=f"{folder.name}-{uuid.uuid4().hex[:8]}",
                storage_path=path,
                storage_filesystem=filesystem,
                callbacks=callbacks,
                verbose=0,
                failure_config=tune.FailureConfig(max_failures=retries),
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    finally:
        with suppress(SwagError):
            (folder / "ray").delete()


def _optuna(space: Space, trials: Sequence[Trial]) -> Any:
    """A searcher that knows what has ended, and first proposes what hasn't."""
    from ray.tune.search.optuna import OptunaSearch

    point = partial(point_of, space)
    searcher = OptunaSearch(
        distributions(space),
        "nll",
        "min",
        points_to_evaluate=[point(trial.settings) for trial in trials if trial.is_due()],
        seed=search_seed(space, len(trials)),
    )
    for trial in (trial for trial in trials if not trial.is_due()):
        searcher.add_evaluated_point(point(trial.settings), measure(trial, space.objective))
    return searcher


def run_trainings(
    space: Space, folder: Location, cuda: bool, ended: Callable[[Trial], None]
) -> None:
    """Run a sweep's trainings as Ray Tune trials."""
    settings = space.settings
    options: dict[str, Any] = {}
    if settings.search == "optuna":
        known = Trial.stored(folder)
        count = (settings.trials or 0) - sum(not trial.is_due() for trial in known)
        options |= {"search_alg": _optuna(space, known), "num_samples": count}
        grid = None
    else:
        due = [
            {"settings": training}
            for training in space.trainings()
            if Trial(folder, training).is_due()
        ]
        count, grid = len(due), {"settings": tune.grid_search([trial["settings"] for trial in due])}
    if count <= 0:
        return
    if settings.asha:
        options["scheduler"] = tune.schedulers.ASHAScheduler(
            time_attr="collected",
            max_t=10**9,
            grace_period=settings.grace_epochs,
            reduction_factor=settings.reduction_factor,
        )

    def on_end(chosen: dict[str, Any], completed: bool) -> None:
        trial = Trial(folder, _settings(space, chosen))
        if trial.outcome()["status"] == "pending":
            trial.record(*(("stopped", None) if completed else ("failed", "Its driver was lost.")))
        ended(trial)

    limit = settings.max_concurrent or 1
    searcher = options["search_alg"] = (
        tune.search.ConcurrencyLimiter(options["search_alg"], limit)
        if grid is None
        else tune.search.BasicVariantGenerator(max_concurrent=limit)
    )
    callbacks: list[Any] = [_OnEnd(on_end)]
    if settings.max_concurrent is None:
        callbacks.append(_FollowCluster(searcher, Needs.of(space.base, cuda)))
    # A driver that held a CPU would keep its own workers from starting on a full machine.
    trainable = tune.with_parameters(_Training, space=space, folder=folder, cuda=cuda)
    _fit(
        folder,
        tune.with_resources(trainable, {"memory": 1 << 20}),
        grid,
        callbacks,
        space.base.scaling.max_failures,
        **options,
    )


def _scoring_trial(config: dict[str, Any], pending: Sequence[Scoring], cuda: bool) -> None:
    restore_home()
    for row in score(pending[config["index"]], cuda):
        tune.report({"nll": WORST if row["calibrated_nll"] is None else row["calibrated_nll"]})


def _score_on_workers(
    space: Space, pending: Sequence[Scoring], cuda: bool, ended: Callable[[], None]
) -> None:
    """No single actor has room for the model, so one job of all workers scores every trial."""
    trial = pending[0].trial
    config, work = trial.config(space), partial(score_together, pending)
    with lease(trial.run.root) as token:
        job = Job(config, open_data(config), trial.run, token, cuda, trains=False, then=work)
        run_on_ray(job, _ignore, _ignore)
    for _ in pending:
        ended()


def run_scorings(
    space: Space,
    folder: Location,
    pending: Sequence[Scoring],
    cuda: bool,
    ended: Callable[[], None],
) -> None:
    """Score the combinations that need no further training, as cheap trials on the stored snapshots."""
    if not pending:
        return
    if space.base.scaling.sharding == "fsdp":
        _score_on_workers(space, pending, cuda, ended)
        return
    trainable = tune.with_parameters(_scoring_trial, pending=pending, cuda=cuda)
    results = _fit(
        folder,
        tune.with_resources(trainable, Needs.of(space.base, cuda).bundle | {"CPU": 1}),
        {"index": tune.grid_search(list(range(len(pending))))},
        [_OnEnd(lambda *_: ended())],
        retries=1,
    )
    if results.errors:
        reason = str(results.errors[0]).strip().splitlines()[-1]
        raise SwagError(
            f"{len(results.errors)} evaluations failed. The same command resumes. First: {reason}"
        )
