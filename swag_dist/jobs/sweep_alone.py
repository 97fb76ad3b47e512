"""A sweep's two stages without Ray: in this process, one trial after another."""

from collections.abc import Callable, Iterator, Sequence

from swag_dist.jobs.launch import Launcher
from swag_dist.jobs.watch import watching
from swag_dist.store.lease import lease
from swag_dist.store.location import Location
from swag_dist.sweep import optuna_search
from swag_dist.sweep.scoring import Scoring, score
from swag_dist.sweep.space import Space
from swag_dist.sweep.trials import Trial
from swag_dist.worker.job import Job


def run_trainings(
    launcher: Launcher, space: Space, folder: Location, cuda: bool, ended: Callable[[Trial], None]
) -> None:
    terminal = launcher.terminal
    trials = (Trial(folder, settings) for settings in space.trainings())
    for trial in _proposed(space, folder) if space.settings.search == "optuna" else trials:
        if not trial.is_due():
            continue
        config = trial.config(space)
        epochs = config.train.epochs
        with lease(trial.run.root) as token:
            try:
                dataset, shared = trial.begin(config)
                job = Job(config, dataset, trial.run, token, cuda, burn_in=shared)
                with watching(trial.run, epochs, terminal, lambda: None, shown=epochs):
                    launcher.run(job, terminal.warn)
            except Exception as error:
                trial.record_failure(error)
        ended(trial)


def _proposed(space: Space, folder: Location) -> Iterator[Trial]:
    """The stored trials, and then Optuna's. Each must have been run before the next is asked for."""
    import optuna

    distributions, known = optuna_search.distributions(space), Trial.stored(folder)
    sampler = optuna.samplers.TPESampler(seed=optuna_search.seed(space, len(known)))
    study = optuna.create_study(sampler=sampler)
    for trial in known:
        study.enqueue_trial(optuna_search.point_of(space, trial.settings))
    for _ in range(space.settings.trials or 0):
        asked = study.ask(distributions)
        trial = Trial(folder, optuna_search.settings_at(space, asked.params))
        yield trial
        study.tell(asked, optuna_search.measure(trial))


def run_scorings(pending: Sequence[Scoring], cuda: bool, ended: Callable[[], None]) -> None:
    for scoring in pending:
        score(scoring, cuda)
        ended()
