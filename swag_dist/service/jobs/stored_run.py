"""What a driver does with a run's folder: hold it, check it, and publish an evaluation in it."""

from collections.abc import Iterator
from contextlib import contextmanager

from swag_dist.core.store.lease import lease
from swag_dist.core.store.predictor import verify_predictor
from swag_dist.core.store.publishing import current_evaluation, finish_publishing, publish
from swag_dist.core.store.run import RunFolder
from swag_dist.errors import FormatError
from swag_dist.inference.methods.registry import trainings_for
from swag_dist.service.report.page import write_report
from swag_dist.training.config.load import config_text
from swag_dist.training.config.schema import Calibration, Config
from swag_dist.training.config.stored import open_run


@contextmanager
def holding(run: RunFolder) -> Iterator[str]:
    """Take the run's lease, tidy up after a job that was killed, and give the lease's token."""
    with lease(run.root) as token:
        finish_publishing(run)
        for name in run.root.children():
            if name.endswith(".partial") and not name.startswith("lease.json"):
                (run.root / name).delete()
        _label_baselines(run)
        yield token


def _label_baselines(run: RunFolder) -> None:
    """A baseline that has no settings of its own on record has those of the run."""
    if trained := (run.root / "baselines").children():
        for training in trainings_for(open_run(run.root.uri)[1]):
            if training.name in trained:
                run.claim_baseline(training.name, training.changes)


def damage_of(run: RunFolder) -> str | None:
    """What is wrong with the results or the predictor of a run that has been evaluated."""
    evaluation = current_evaluation(run)
    try:
        evaluation.read_results()
        verify_predictor(run, evaluation)
    except FormatError as error:
        return str(error)
    return None


def publish_evaluation(
    run: RunFolder, out: RunFolder, config: Config | Calibration, *, replaces: bool = False
) -> None:
    """Add the report to what the workers left pending, and put it all in `out`."""
    if replaces and not run.first_config.exists():
        run.config.copy_to(run.first_config, durable=True)
    run.pending.config.write_bytes(config_text(config).encode())
    write_report(run, run.pending, config)
    publish(run, out)
