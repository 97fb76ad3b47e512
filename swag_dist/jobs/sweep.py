"""`swag-dist sweep`."""

import importlib.util
from collections import Counter
from itertools import count
from typing import Any

from swag_dist.config.load import change, config_text, own_modules
from swag_dist.config.schema import Config
from swag_dist.config.stored import claim, folder_of
from swag_dist.errors import SwagError, UsageError
from swag_dist.jobs.launch import Launcher
from swag_dist.jobs.plan import Plan
from swag_dist.jobs.stored_run import holding, publish_evaluation
from swag_dist.jobs.train import prepare
from swag_dist.jobs.watch import watching
from swag_dist.report.sweep import show_sweep, write_sweep_report
from swag_dist.store.documents import write_json
from swag_dist.store.lease import lease
from swag_dist.store.run import RunFolder, read_if_present
from swag_dist.sweep.scoring import scorings
from swag_dist.sweep.space import Space, describe
from swag_dist.sweep.trials import Trial, burn_in_key
from swag_dist.sweep.winner import adopt, choose
from swag_dist.terminal import Terminal
from swag_dist.tracking.settings import tracking_uri
from swag_dist.tracking.tracker import tracked
from swag_dist.user_code import store_code
from swag_dist.worker.job import Job

SWEEP_VERSION = 1


def _plan(space: Space, folder: RunFolder, launcher: Launcher) -> list[Plan]:
    """Check every training, and say what the sweep will take."""
    terminal, optuna = launcher.terminal, space.settings.search == "optuna"
    if optuna and importlib.util.find_spec("optuna") is None:
        raise UsageError("sweep.search: optuna needs Optuna: install the extra `optuna`.")
    trials = [Trial(folder.root, settings) for settings in space.trainings()]
    plans = [prepare(trial.config(space), launcher) for trial in trials]
    for plan in plans:
        launcher.check(plan)
        if "validation" not in plan.dataset.splits:
            raise UsageError(
                "A sweep chooses on validation data, but there is none. Set data.validation."
            )
    burn_ins = {burn_in_key(plan.schedule): plan.config.start_epoch for plan in plans}
    epochs = sum(burn_ins.values()) + sum(
        p.config.train.epochs - p.config.start_epoch for p in plans
    )
    stored = sum(p.stored_bytes() for p in plans) + max(p.stored_bytes() for p in plans)
    terminal.end_progress()
    terminal.say(
        f"{folder.root.name}: {len(space.combinations)} combinations{' (estimated)' * optuna}"
    )
    terminal.say(
        f"  trainings    {len(trials)} at K = {space.max_rank}, from {len(burn_ins)} burn-in(s): {epochs} epochs"
    )
    terminal.say(
        f"  evaluations  {sum(len(scorings(space, t)) for t in trials)} on snapshots, each for every sample count"
    )
    terminal.say(f"  storage      about {stored / 1e6:,.1f} MB in {folder.root}")
    return plans


def sweep(launcher: Launcher, space: Space, *, dry_run: bool) -> None:
    config, terminal, folder = launcher.config, launcher.terminal, folder_of(launcher.config)
    plans = _plan(space, folder, launcher)
    if dry_run:
        return
    best = RunFolder(folder.root / "best")
    with lease(folder.root):
        claim(folder, config)
        with tracked(folder, config, terminal) as tracker:
            if not folder.report.exists():
                store_code(
                    config.run.code, [m for p in plans for m in own_modules(p.config)], folder.code
                )
                with launcher.cluster(plans[0], [folder.config]) as cuda:
                    tracker.start()
                    summary = _search(space, folder, cuda, terminal)
                    _finish_winner(launcher, space, summary, folder, cuda)
                write_sweep_report(folder, config, summary, best.read_results())
    show_sweep(terminal, folder, config)


def _search(space: Space, folder: RunFolder, cuda: bool, terminal: Terminal) -> dict[str, Any]:
    from swag_dist.runtime.tune import run_scorings, run_trainings

    if summary := read_if_present(folder.root / "sweep.json"):  # the choice, once made, stands
        return dict(summary)
    optuna = space.settings.search == "optuna"
    total = space.settings.trials if optuna else len(space.trainings())
    ended = count(
        1
        + sum(t.outcome()["status"] not in ("pending", "failed") for t in Trial.stored(folder.root))
    )

    def announce(trial: Trial) -> None:
        outcome, done = trial.outcome(), next(ended)
        why = f" {outcome['message']}" if outcome["message"] else ""
        terminal.say(
            f"[{done}/{total}] {describe(trial.settings)}: {outcome['status']} after epoch {outcome['epochs']}.{why}"
        )
        terminal.progress("training", done, total)

    terminal.progress("training", 0, total)
    run_trainings(space, folder.root, cuda, announce)
    trials = (
        Trial.stored(folder.root)
        if optuna
        else [Trial(folder.root, own) for own in space.trainings()]
    )
    outcomes = {trial.name: trial.outcome() for trial in trials}
    groups = [scoring for trial in trials for scoring in scorings(space, trial)]
    pending = [
        s for s in groups if outcomes[s.trial.name]["status"] == "finished" and not s.file.exists()
    ]
    scored = count(1)
    terminal.progress("evaluating", 0, len(pending))
    run_scorings(
        space,
        folder.root,
        pending,
        cuda,
        lambda: terminal.progress("evaluating", next(scored), len(pending)),
    )
    rows = [row | {"status": outcomes[s.trial.name]["status"]} for s in groups for row in s.rows()]
    if all(row["nll"] is None for row in rows):
        statuses = Counter(outcome["status"] for outcome in outcomes.values())
        raise SwagError(
            f"No trial gave a result: {', '.join(f'{n} {s}' for s, n in statuses.items())}."
        )
    summary = {
        "format_version": SWEEP_VERSION,
        "keys": list(space.dimensions),
        "trainings": len(trials),
    }
    summary |= choose(rows, space.settings.tolerance) | {
        "trials": list(outcomes.values()),
        "rows": rows,
    }
    write_json(folder.root / "sweep.json", summary)
    return summary


def _finish_winner(
    launcher: Launcher, space: Space, summary: dict[str, Any], folder: RunFolder, cuda: bool
) -> None:
    """Only here is the test set read."""
    configs: dict[str, Config] = {}
    for name in ("best", "recommended"):
        settings = {key: summary[name][key] for key in space.dimensions}
        configs[name] = space.config_of(settings | {"run.name": f"{folder.root.name[:100]}-{name}"})
        (folder.root / f"{name}.yaml").write_bytes(config_text(configs[name]).encode())
    config = change(configs["best"], {"tracking.uri": tracking_uri(space.base)})
    run, terminal = RunFolder(folder.root / "best"), launcher.terminal
    with holding(run) as token:
        claim(run, config)
        if not run.results.exists():
            dataset = prepare(config, launcher).dataset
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
                launcher.run(Job(config, dataset, run, token, cuda, evaluates=True), terminal.warn)
            publish_evaluation(run, run, config)
