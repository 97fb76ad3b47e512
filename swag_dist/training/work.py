"""What each worker of a job does, under Ray, under torchrun or alone."""

import re
import traceback
from contextlib import suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from swag_dist.config.baselines import COLLECTING, baseline_changes, baseline_trainings
from swag_dist.config.load import change, own_modules
from swag_dist.config.schema import Config
from swag_dist.data.index import Dataset
from swag_dist.distributed.mesh import Axis, Mesh
from swag_dist.errors import DivergedError, SwagError
from swag_dist.evaluation.inference import Workbench
from swag_dist.evaluation.methods import Evaluator
from swag_dist.evaluation.results import evaluate_run
from swag_dist.redaction import redact
from swag_dist.store.checkpoint import is_finished
from swag_dist.store.documents import write_json
from swag_dist.store.location import Location
from swag_dist.store.run import RunFolder
from swag_dist.training.loop import Trainer
from swag_dist.training.reporter import FolderReporter, Reporter
from swag_dist.user_code import describe, use_code

_LOST_PEER = re.compile(r"gloo|nccl|connection (closed|reset)", re.IGNORECASE)


@dataclass(frozen=True)
class Job:
    config: Config
    dataset: Dataset
    run: RunFolder
    token: str  # of the lease on the run
    cuda: bool
    trains: bool = True
    results: RunFolder | None = None  # where the evaluation goes, if there is one
    burn_in: Location | None = None


def work(job: Job) -> None:
    """Call on every rank. An error that a retry wouldn't cure is left in the run's error file."""
    leads = not dist.is_initialized() or dist.get_rank() == 0
    reporter = FolderReporter(job.run, job.token, leads=leads)
    try:
        _work(job, reporter)
    except Exception as error:
        lost = isinstance(error, dist.DistError) or (
            isinstance(error, RuntimeError) and _LOST_PEER.search(str(error))
        )
        if lost:
            raise
        if "find_unused_parameters" in str(error):
            error = SwagError(
                "Some parameters got no gradient in a step. Set train.find_unused_parameters=true."
            )
        own = isinstance(error, SwagError)
        message = redact(
            str(error)
            if own
            else f"The job failed with {describe(error)}\nTraceback: {job.run.error}"
        )
        kind = type(error) if isinstance(error, SwagError) else SwagError
        with suppress(SwagError):
            reporter.check_ownership()
            details = redact(traceback.format_exc()).splitlines()
            write_json(
                job.run.error, {"kind": kind.__name__, "message": message, "traceback": details}
            )
        raise kind(message) from error
    finally:
        reporter.close()


def _work(job: Job, reporter: Reporter) -> None:
    use_code(job.run.code, own_modules(job.config))
    device = torch.device("cuda", torch.cuda.current_device()) if job.cuda else torch.device("cpu")
    bench = Workbench(job.config, job.dataset, device)
    world = Mesh.create().world
    if job.trains:
        mesh = Mesh.create(job.config.swag.chains)
        if not Trainer(job.config, bench, mesh, job.run, reporter, burn_in=job.burn_in).run():
            return
    if job.results is not None:
        _train_baselines(bench, job.run, reporter, world)
        evaluate_run(Evaluator(bench, world, job.run, reporter.progress), job.results)


def _train_baselines(bench: Workbench, run: RunFolder, reporter: Reporter, world: Axis) -> None:
    """Train side by side, in as many equal teams as there are trainings left to fill."""
    trainings, changes = baseline_trainings(bench.config), baseline_changes(bench.config)

    def due() -> list[str]:
        for name in trainings:
            run.claim_baseline(name, changes[name])
        return [
            name
            for name in trainings
            if not is_finished(run.baseline(name, changes[name]).checkpoints)
            and not run.pending.failure(name).exists()
        ]

    pending = [(name, trainings[name]) for name in world.first(due)]
    while pending:
        teams = max(n for n in range(1, len(pending) + 1) if world.size % n == 0)
        mesh = Mesh.create(teams)
        name, config = pending[mesh.chain]
        if bench.device.type == "cuda":  # fewer GPUs share the batch, but have no more memory
            more = max(1, teams // bench.config.swag.chains)
            config = change(config, {"train.accumulate": config.train.accumulate * more})
        try:
            Trainer(
                config,
                bench,
                Mesh.single(mesh.replicas),
                run.baseline(name, changes[name]),
                reporter,
                stage="baseline " + ", ".join(name for name, _ in pending[:teams]),
                collects=name in COLLECTING,
            ).run()
        except (DivergedError, MemoryError, torch.OutOfMemoryError) as error:
            write_json(run.pending.failure(name), {"message": f"Its training failed: {error}"})
        mesh.world.gather(None)  # every team has finished
        pending = pending[teams:]
