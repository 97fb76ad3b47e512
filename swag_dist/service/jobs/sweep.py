"""`swag-dist sweep`."""

import importlib.util
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from swag_dist.core.store.lease import lease
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import SwagError, UsageError, listing
from swag_dist.service.jobs.claims import claim
from swag_dist.service.jobs.launch import Launcher
from swag_dist.service.jobs.origin import check_origin, record_origin
from swag_dist.service.jobs.plan import Plan
from swag_dist.service.jobs.stored_run import holding, publish_evaluation
from swag_dist.service.jobs.train import prepare
from swag_dist.service.jobs.watch import watching
from swag_dist.service.mlflow.settings import tracking_uri
from swag_dist.service.mlflow.tracker import tracked
from swag_dist.service.report.sweep import show_sweep, write_sweep_report
from swag_dist.service.sweeps.scoring import Scoring, check_metric, score, scorings
from swag_dist.service.sweeps.space import Space, describe
from swag_dist.service.sweeps.trials import (
    Trial,
    burn_in_key,
    distributions,
    measure,
    point_of,
    search_seed,
    settings_at,
)
from swag_dist.service.sweeps.winner import SWEEP_FORMAT, adopt, choose, edge_advice, ranking
from swag_dist.service.workers.job import Job
from swag_dist.training.config.load import change, config_text, data_module_of, user_modules_of
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.datasets.source import forget_datasets
from swag_dist.user_code import store_code


def _plan(space: Space, folder: RunFolder, launcher: Launcher) -> list[Plan]:
    """Check every training, and say what the sweep will take."""
    terminal, optuna = launcher.terminal, space.settings.search == "optuna"
    if optuna and importlib.util.find_spec("optuna") is None:
        raise UsageError("sweep.search: optuna needs Optuna: install the extra `optuna`.")
    trials = [Trial(folder.root, settings) for settings in space.trainings()]
    plans = [prepare(trial.config(space), launcher) for trial in trials]
    for plan in plans:
        launcher.check(plan)
        if "validation" not in plan.data.sizes:
            raise UsageError(
                "A sweep chooses on validation data, but there is none. Set data.validation."
            )
    check_metric(space.objective, plans[0].data)
    burn_ins: dict[str | None, int] = {}
    for plan in plans:
        chains = plan.config.swag.chains if plan.config.independent else 1
        burn_ins[burn_in_key(plan.schedule)] = chains * plan.config.start_epoch
    epochs = sum(burn_ins.values()) + sum(
        p.config.swag.chains * (p.config.train.epochs - p.config.start_epoch) for p in plans
    )
    stored = sum(p.stored_bytes() for p in plans) + max(p.stored_bytes() for p in plans)
    terminal.end_progress()
    terminal.say(
        f"{folder.root.name}: {len(space.combinations)} combinations{' (estimated)' * optuna}"
    )
    for key in space.varied if space.settings.recipes else ():
        values = dict.fromkeys(
            describe(combination, [key]).partition("=")[2] for combination in space.combinations
        )
        terminal.say(f"  {key:20} {listing(values, 8)}")
    terminal.say(
        f"  trainings    {len(trials)} at K = {space.max_rank}, from {len(burn_ins)} burn-in(s): "
        f"{epochs:,} epochs, {epochs / space.base.epochs_in_all:.1f} times the config's own"
    )
    terminal.say(
        f"  evaluations  {sum(len(scorings(space, t)) for t in trials)} on snapshots, "
        "each for every scale and sample count"
    )
    terminal.say(f"  storage      about {stored / 1e6:,.1f} MB in {folder.root}")
    if space.settings.asha and not launcher.use_ray:
        terminal.warn("sweep.asha needs Ray Tune. With --no-ray, every training runs to its end.")
    return plans


def sweep(launcher: Launcher, space: Space, *, dry_run: bool) -> None:
    """Run a sweep, or go on with it: its trainings, then their scoring, and then the winner."""
    config, terminal, folder = launcher.config, launcher.terminal, folder_of(launcher.config)
    forget_datasets()
    plans = _plan(space, folder, launcher)
    if dry_run:
        return
    best = RunFolder(folder.root / "best")
    with lease(folder.root):
        alike = [
            trial.run
            for trial in Trial.stored(folder.root)
            if trial.config(space).data == plans[0].config.data
        ]
        check_origin(plans[0].config, plans[0].data, folder, alike)
        claim(folder, config)
        with tracked(folder, config, terminal) as tracker:
            if not folder.report.exists():
                record_origin(plans[0].config, plans[0].data, folder)
                store_code(
                    config.run.code,
                    [m for p in plans for m in user_modules_of(p.config)],
                    folder.code,
                    data_module_of(config),
                )
                with launcher.cluster(plans[0], [folder.config]) as cuda:
                    tracker.start()
                    summary = _search(launcher, space, folder, cuda)
                    _finish_winner(launcher, space, summary, folder, cuda)
                write_sweep_report(folder, config, summary, best.read_results())
    show_sweep(terminal, folder, config)


def _train(launcher: Launcher, space: Space, folder: RunFolder, cuda: bool) -> list[Trial]:
    """Run the trainings that are due, and return all."""
    terminal = launcher.terminal
    optuna = space.settings.search == "optuna"
    total = space.settings.trials if optuna else len(space.trainings())
    ended = count(1 + sum(not trial.is_due() for trial in Trial.stored(folder.root)))

    def announce(trial: Trial) -> None:
        outcome, done = trial.outcome(), next(ended)
        why = f" {outcome['message']}" if outcome["message"] else ""
        terminal.say(
            f"[{done}/{total}] {describe(trial.settings, space.varied)}: "
            f"{outcome['status']} after epoch {outcome['epochs']}.{why}"
        )
        terminal.progress("training", done, total)

    terminal.progress("training", 0, total)
    if launcher.use_ray:
        from swag_dist.service.ray.tune import run_trainings

        run_trainings(space, folder.root, cuda, announce)
    else:
        _train_here(launcher, space, folder.root, cuda, announce)
    if optuna:
        return Trial.stored(folder.root)
    return [Trial(folder.root, training) for training in space.trainings()]


def _score(
    launcher: Launcher, space: Space, folder: RunFolder, pending: list[Scoring], cuda: bool
) -> None:
    scored = count()

    def advance() -> None:
        launcher.terminal.progress("evaluating", next(scored), len(pending))

    advance()
    if launcher.use_ray:
        from swag_dist.service.ray.tune import run_scorings

        run_scorings(space, folder.root, pending, cuda, advance)
    else:
        for scoring in pending:
            score(scoring, cuda)
            advance()


def _search(launcher: Launcher, space: Space, folder: RunFolder, cuda: bool) -> dict[str, Any]:
    if read_if_present(file := folder.root / "sweep.json"):  # the choice, once made, stands
        return SWEEP_FORMAT.read(file)
    trials = _train(launcher, space, folder, cuda)
    outcomes = {trial.name: trial.outcome() for trial in trials}
    groups = [scoring for trial in trials for scoring in scorings(space, trial)]
    pending = [
        s for s in groups if outcomes[s.trial.name]["status"] == "finished" and not s.file.exists()
    ]
    _score(launcher, space, folder, pending, cuda)
    rows = [row | {"status": outcomes[s.trial.name]["status"]} for s in groups for row in s.rows()]
    if not ranking(rows, space.objective):
        statuses = Counter(outcome["status"] for outcome in outcomes.values())
        raise SwagError(
            f"No trial gave a result: {', '.join(f'{n} {s}' for s, n in statuses.items())}."
        )
    summary: dict[str, Any] = {
        "keys": space.varied,
        "trainings": len(trials),
    }
    summary |= choose(rows, space.settings.tolerance, space.objective) | {
        "trials": list(outcomes.values()),
        "rows": rows,
    }
    summary["advice"] = edge_advice(space, summary["best"])
    SWEEP_FORMAT.write(file, summary)
    return summary


def _with_whole_baseline(winner: Config) -> Config:
    """If short chains have won, the annealed network still gets the epochs of all of them."""
    if winner.folds or not winner.independent or not winner.baselines.methods:
        return winner
    epochs = {"sgd": winner.epochs_in_all} | winner.baselines.epochs
    return change(winner, {"baselines.epochs": epochs})


def _finish_winner(
    launcher: Launcher, space: Space, summary: dict[str, Any], folder: RunFolder, cuda: bool
) -> None:
    """Only here is the test set read."""
    configs: dict[str, Config] = {}
    for name in ("best", "recommended"):
        settings = {key: summary[name][key] for key in space.keys}
        settings["run.name"] = f"{folder.root.name[:100]}-{name}"
        configs[name] = _with_whole_baseline(space.config_of(settings))
        (folder.root / f"{name}.yaml").write_bytes(config_text(configs[name]).encode())
    config = change(configs["best"], {"tracking.uri": tracking_uri(space.base)})
    run, terminal = RunFolder(folder.root / "best"), launcher.terminal
    with holding(run) as token:
        claim(run, config)
        if not run.results.exists():
            data = prepare(config, launcher).data
            record_origin(config, data, run)
            adopt(
                RunFolder(folder.root / "trials" / summary["best"]["training"]),
                run,
                config.swag.max_rank,
            )
            folder.code.copy_tree(run.code)
            terminal.say("Evaluating the winner.")
            with watching(
                run, config.train.epochs, terminal, lambda: None, shown=config.train.epochs
            ):
                launcher.run(Job(config, data, run, token, cuda, evaluates=True), terminal.warn)
            publish_evaluation(run, run, config)


def _train_here(
    launcher: Launcher, space: Space, folder: Location, cuda: bool, ended: Callable[[Trial], None]
) -> None:
    """Without Ray: one trial after another."""
    terminal = launcher.terminal
    trials = (Trial(folder, settings) for settings in space.trainings())
    for trial in _proposed(space, folder) if space.settings.search == "optuna" else trials:
        if not trial.is_due():
            continue
        config = trial.config(space)
        epochs = config.train.epochs
        with lease(trial.run.root) as token:
            try:
                data, shared = trial.begin(config)
                job = Job(config, data, trial.run, token, cuda, burn_in=shared)
                with watching(trial.run, epochs, terminal, lambda: None, shown=epochs):
                    launcher.run(job, terminal.warn)
            except Exception as error:
                trial.record_failure(error)
        ended(trial)


def _proposed(space: Space, folder: Location) -> Iterator[Trial]:
    """The stored trials, and then Optuna's. Each must have been run before the next is asked for."""
    import optuna

    choices, known = distributions(space), Trial.stored(folder)
    sampler = optuna.samplers.TPESampler(seed=search_seed(space, len(known)))
    study = optuna.create_study(sampler=sampler)
    for trial in known:
        study.enqueue_trial(point_of(space, trial.settings))
    for _ in range(space.settings.trials or 0):
        asked = study.ask(choices)
        trial = Trial(folder, settings_at(space, asked.params))
        yield trial
        study.tell(asked, measure(trial, space.objective))
