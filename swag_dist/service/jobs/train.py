"""`swag-dist train` and `swag-dist evaluate`."""

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial

from swag_dist.core.store.checkpoint import newest_first, read_last
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.errors import UsageError
from swag_dist.service.jobs import torchrun
from swag_dist.service.jobs.claims import claim
from swag_dist.service.jobs.launch import Launcher
from swag_dist.service.jobs.origin import check_origin, check_same_order, record_origin
from swag_dist.service.jobs.plan import Plan, make_plan
from swag_dist.service.jobs.stored_run import damage_of, holding, publish_evaluation
from swag_dist.service.jobs.watch import watching
from swag_dist.service.mlflow.tracker import tracked
from swag_dist.service.report.page import write_report
from swag_dist.service.report.summary import show_results
from swag_dist.service.workers.job import Job
from swag_dist.terminal import Terminal
from swag_dist.training.config.load import data_module_of, user_modules_of
from swag_dist.training.config.schema import Config
from swag_dist.training.config.stored import folder_of, use_code_of
from swag_dist.training.data.datasets.source import forget_datasets
from swag_dist.training.sources import open_data
from swag_dist.user_code import store_code, use_code


def prepare(config: Config, launcher: Launcher, *, evaluated: RunFolder | None = None) -> Plan:
    """Prepare the data and check the plan: for a training, unless a run is named that is only to be `evaluated`."""
    trains = evaluated is None
    if trains and config.run.code:
        use_code(Location.of(config.run.code), user_modules_of(config))
    progress = partial(launcher.terminal.progress, "preparing the data")
    embedding = launcher.backbone_spread, partial(launcher.terminal.progress, "computing features")
    data = open_data(config, progress, launcher.spread, evaluated, embedding)
    return make_plan(config, data, trains=trains)


def _as_driver(launcher: Launcher, drive: Callable[[], None]) -> None:
    with ExitStack() as stack:
        stack.callback(forget_datasets)
        if not launcher.use_ray and stack.enter_context(torchrun.process_group(launcher.config)):
            torchrun.follow(launcher.terminal)
        else:
            drive()


def train(launcher: Launcher, *, just_packed: bool = False) -> None:
    """Train and evaluate a run, or go on with it from wherever it stopped.

    With `just_packed`, the user has seen the data's remarks and warnings already.
    """
    config, terminal, run = launcher.config, launcher.terminal, folder_of(launcher.config)

    def drive() -> None:
        plan = prepare(config, launcher)
        launcher.check(plan)
        with holding(run) as token:
            check_origin(config, plan.data, run, [run])
            check_same_order(config, plan.data, run)
            settings = claim(run, config)
            with tracked(run, settings, terminal) as tracker:
                if _is_finished(run, terminal):
                    terminal.say(f"{run.root} has already finished.")
                    torchrun.dismiss()
                    if not run.report.exists():
                        write_report(run, run, settings)
                else:
                    if settings != config:
                        plan = prepare(settings, launcher)
                    record_origin(settings, plan.data, run)
                    store_code(
                        config.run.code, user_modules_of(config), run.code, data_module_of(config)
                    )
                    _announce(plan, launcher, run, was_shown=just_packed)
                    job = Job(settings, plan.data, run, token, False, evaluates=True)
                    with (
                        launcher.cluster(plan, [run.config]) as cuda,
                        watching(run, config.train.epochs, terminal, tracker.start),
                    ):
                        launcher.run(dataclasses.replace(job, cuda=cuda), terminal.warn)
                    terminal.progress("writing the report")
                    publish_evaluation(run, run, settings)
        show_results(terminal, run, run)

    _as_driver(launcher, drive)


def _is_finished(run: RunFolder, terminal: Terminal) -> bool:
    if not run.results.exists():
        return False
    if damage := damage_of(run):
        terminal.warn(f"{damage} The run is evaluated again.")
    return not damage


def _announce(plan: Plan, launcher: Launcher, run: RunFolder, *, was_shown: bool) -> None:
    config, examples = plan.config, plan.data.sizes["train"]
    chains = f" in {config.swag.chains} {config.swag.mode} chains" if config.swag.chains > 1 else ""
    if config.folds:
        chains = f" for {config.swag.chains} folds"
    workers = f"{launcher.workers} worker{'s' * (launcher.workers > 1)}{chains}"
    length = f"{config.train.epochs} epochs, {plan.schedule.collections} collections"
    if config.train.stop_early:
        length = f"up to {config.train.epochs} epochs"
    launcher.terminal.say(
        f"{config.run.name}: {config.model.name} with {plan.weights:,} weights, {examples:,} examples, "
        f"{length}, {workers}"
    )
    for remark in () if was_shown else plan.data.remarks:
        launcher.terminal.explain(remark)
    for warning in plan.warnings:
        if not (was_shown and warning in plan.data.warnings):
            launcher.terminal.warn(warning)
    if history := read_if_present(run.history):
        launcher.terminal.say(f"Resuming after epoch {history[-1]['epoch']}.")


def evaluate(launcher: Launcher, run: RunFolder, *, replace: bool) -> None:
    """Evaluate a trained run into a new folder or, with `replace`, in place of its results."""
    config, terminal = launcher.config, launcher.terminal

    def drive() -> None:
        last = read_last(run.checkpoints) if newest_first(run.checkpoints) else None
        if (
            last is None
            or last["step"] < last["steps"]
            or not (config.train.stop_early or len(last["history"]) >= config.train.epochs)
        ):
            raise UsageError(
                f"{run.root} hasn't finished training. Its `train` command resumes it."
            )
        use_code_of(run, config)
        plan = prepare(config, launcher, evaluated=run)
        if plan.data.fingerprint != last["data"]:
            raise UsageError(f"{config.data.source} isn't the data that {run.root} was trained on.")
        with holding(run) as token:
            out = run if replace else run.next_evaluation()
            with (
                launcher.cluster(plan, [run.config]) as cuda,
                watching(run, config.train.epochs, terminal, lambda: None),
            ):
                launcher.run(
                    Job(config, plan.data, run, token, cuda, trains=False, evaluates=True),
                    terminal.warn,
                )
            publish_evaluation(run, out, config, replaces=replace)
            with tracked(run, config, terminal, evaluation=out):
                pass  # an evaluation is sent whole, as the context ends
        show_results(terminal, run, out)

    _as_driver(launcher, drive)
