"""`swag-dist inspect`."""

from swag_dist.core.store.publishing import current_evaluation
from swag_dist.core.store.run import RunFolder, read_if_present
from swag_dist.core.store.snapshot import MANIFEST, Snapshot
from swag_dist.errors import FormatError
from swag_dist.service.jobs.stored_run import damage_of
from swag_dist.service.report.summary import show_results
from swag_dist.service.report.sweep import show_sweep
from swag_dist.service.report.tables import number
from swag_dist.service.sweeps.space import describe
from swag_dist.service.sweeps.trials import Trial
from swag_dist.terminal import Terminal
from swag_dist.training.config.schema import Calibration, Config


def inspect_run(run: RunFolder, config: Config | Calibration, terminal: Terminal) -> None:
    """Print a run's or a sweep's settings and results, and verify its files."""
    if isinstance(config, Config) and config.sweep:
        if run.report.exists():
            show_sweep(terminal, run, config)
            return
        terminal.say(f"Sweep      {run.root} (unfinished)")
        for outcome in (trial.outcome() for trial in Trial.stored(run.root)):
            terminal.say(
                f"  {describe(outcome['settings'])}: {outcome['status']}, epoch {outcome['epochs']}"
            )
        return
    evaluation, run = current_evaluation(run), run.trained
    finished = evaluation.results.exists()
    state = "finished" if finished else "unfinished"
    if isinstance(config, Calibration):
        terminal.say(f"Run        {run.root} ({state})")
        terminal.say("Training   in your own loop, and then `calibrate`")
        repair = "Call calibrate again."
    else:
        train, epochs = config.train, len(read_if_present(run.history, []))
        state += "" if finished else f", after epoch {epochs} of {train.epochs}"
        repair = f"The run's `train` command makes it again, and so does: swag-dist evaluate {run.root} --replace"
        terminal.say(f"Run        {run.root} ({state})")
        terminal.say(f"Model      {config.model.name} on {config.data.source}")
        terminal.say(
            f"Training   {train.epochs} epochs of {train.optimizer}, batch {train.batch_size}, {train.schedule} "
            f"schedule from {train.lr:g} to {config.swag_lr:g}, collecting after epoch {config.start_epoch}"
        )
    if failure := read_if_present(run.error):
        terminal.say(f"Error      {failure['message']}")
    if finished or (run.posterior / MANIFEST).exists():
        snapshot = Snapshot.open(run.posterior)
        snapshot.verify()
        mode = "independent" if snapshot.independent else "forked"
        chains = f" in {len(snapshot.counts)} {mode} chains" if len(snapshot.counts) > 1 else ""
        terminal.say(
            f"Snapshot   {snapshot.layout.size:,} weights, {sum(snapshot.counts)} iterates{chains}, "
            f"rank {snapshot.held}, {snapshot.bytes / 1e6:,.1f} MB, all checksums match"
        )
    if finished:
        if damage := damage_of(run):
            raise FormatError(f"{damage} {repair}")
        terminal.say("Predictor  whole, all checksums match")
        results = evaluation.read_results()
        terminal.say(
            "Health     "
            + ", ".join(f"{key} {number(value)}" for key, value in results.health.items())
        )
        for name, fitted in results.fitted.items():
            terminal.say(
                f"Fitted     {name}: " + ", ".join(f"{k} {v:.3g}" for k, v in fitted.items())
            )
        show_results(terminal, run, evaluation, in_full=True)
