"""Trains two chains on a job's workers, interrupts and resumes them, and checks their pooled posterior.

The workers also write down every iterate that they collect. The driver computes the posterior from those, densely and
in float64, and compares both what the workers pooled with collectives and what they stored.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from swag_dist.core.distributed.aggregator import ShardedMomentAggregator
from swag_dist.core.posterior.gaussian import Gaussian
from swag_dist.core.store.documents import read_json, write_json
from swag_dist.core.store.location import Location
from swag_dist.core.store.run import RunFolder
from swag_dist.core.store.snapshot import Snapshot
from swag_dist.errors import LostWorkerError, SwagError
from swag_dist.service.doctor.scratch_job import run_scratch_job
from swag_dist.service.findings import Finding
from swag_dist.service.ray.capacity import Needs
from swag_dist.service.workers.job import own_device
from swag_dist.service.workers.trainings import train_chains
from swag_dist.training.config.load import change, validate
from swag_dist.training.config.schema import Config
from swag_dist.training.config.sections.scaling import ScalingConfig
from swag_dist.training.config.stored import folder_of
from swag_dist.training.data.module import DataModule
from swag_dist.training.reporter import Reporter
from swag_dist.training.sources import open_data
from swag_dist.training.tasks.registry import build_task
from swag_dist.training.trainer import Hook, Trainer

CHAINS, _RANK = 2, 5
_TOLERANCE = 1e-4  # float32 gives about 1e-6, and a missed iterate 1e-2 or more


def tiny_config(storage: Location, scaling: ScalingConfig) -> Config:
    """A small network on scikit-learn's digits, as one chain on these workers."""
    return validate(
        {
            "run": {"name": "tiny", "storage": storage.uri},
            "data": {"source": "digits", "validation": 100, "test": 100},
            "model": {"name": "mlp", "args": {"hidden": [4]}},
            "train": {"epochs": 4, "batch_size": max(128, scaling.workers), "validate_every": 0},
            "swag": {"start_epoch": 0, "every": 0.25, "max_rank": _RANK},
            "scaling": scaling.model_dump() | {"sharding": "none", "blocks": None},
        }
    )


class _Witness(Hook):
    """Writes down the iterates and the pooled moments. It ends the first start in the middle of the third epoch."""

    def __init__(self, run: RunFolder, aggregator: ShardedMomentAggregator) -> None:
        self._folder, self._aggregator, self._is_resumed = run.root / "witness", aggregator, False

    def before_wrapping(self, trainer: Trainer) -> None:
        self._is_resumed = trainer.step > 0

    def after_step(self, trainer: Trainer) -> None:
        if trainer.schedule.collects(trainer.step) and trainer.mesh.replicas.rank == 0:
            weights = torch.nn.utils.parameters_to_vector(trainer.model.parameters())
            write_json(
                self._folder / f"chain{trainer.mesh.chain}/{trainer.step:06d}",
                weights.tolist(),
                durable=False,
            )
        if not self._is_resumed and trainer.step > 2.5 * trainer.schedule.epoch_steps:
            trainer.mesh.world.all_gather_object(None)
            raise LostWorkerError(
                "The tiny job began again instead of resuming."
            )  # if the user ever reads it

    def after_training(self, trainer: Trainer) -> None:
        share = self._aggregator.all_reduce()
        moments = torch.stack([share.mean, share.variance], 1).tolist()
        write_json(
            self._folder / f"pooled/{share.start:06d}-{share.stop:06d}", moments, durable=False
        )


def train_tiny_chains(data: DataModule, cuda: bool) -> None:
    """Train the two chains, up to the interruption or from the last checkpoint. Call on every rank."""
    config = change(data.config, {"swag.chains": CHAINS})
    run, data = folder_of(config), data.with_config(config).on(own_device(cuda))
    train_chains(
        data, build_task(None, data.spec), run, Reporter(), extra_hook=partial(_Witness, run)
    )


def _dense_posterior(chains: Sequence[Tensor]) -> list[Tensor]:
    """The mean (d,), the variance (d,) and L Lᵀ (d, d) of the chains' iterates (n, d), as in `gaussian.py`."""
    everything = torch.cat(list(chains))
    mean, low_rank = everything.mean(0), torch.zeros((), dtype=torch.float64)
    for iterates in chains:
        running_means = iterates.cumsum(0) / torch.arange(1, len(iterates) + 1)[:, None]
        deviations, offset = (iterates - running_means)[-_RANK:], iterates.mean(0) - mean
        covariance = deviations.T @ deviations / (len(deviations) - 1) + offset.outer(offset)
        low_rank = low_rank + len(iterates) / len(everything) * covariance
    return [mean, everything.var(0, correction=0), low_rank]


def _stored_posterior(run: RunFolder) -> list[Tensor]:
    snapshot = Snapshot.open(run.posterior)
    gaussian = Gaussian([snapshot.chain(chain) for chain in range(CHAINS)])
    block = gaussian.block(0, snapshot.layout.size)
    factor = gaussian.factor(block).double()
    return [block.mean, block.variance, factor.T @ factor]


def posterior_error(run: RunFolder) -> float:
    """The largest error in the finished run's mean, variance and covariance, relative to that one's largest entry."""

    def files_in(name: str) -> list[Tensor]:
        folder = run.root / "witness" / name
        return [
            torch.tensor(read_json(folder / file), dtype=torch.float64)
            for file in folder.children()
        ]

    expected = _dense_posterior([torch.stack(files_in(f"chain{chain}")) for chain in range(CHAINS)])
    found = [*_stored_posterior(run), *torch.cat(files_in("pooled")).T]
    errors = [
        (ours - dense).abs().max() / dense.abs().max()
        for ours, dense in zip(found, [*expected, *expected[:2]], strict=True)
    ]
    return float(torch.stack(errors).max())


def check_tiny_job(scratch: Location, scaling: ScalingConfig, needs: Needs) -> Finding:
    """Run the tiny job in the folder `scratch`."""
    remedy = "Run `make test-gpu` on one of the nodes, to see which part fails there."
    try:
        data = open_data(tiny_config(scratch, scaling))
        run = folder_of(data.config)
        run_scratch_job(data, run, needs, partial(train_tiny_chains, data), restarts=1)
        error = posterior_error(run)
    except SwagError as failure:
        return Finding("tiny job", str(failure), "FAILED", remedy)
    text = f"two chains were interrupted and resumed, and their posterior is within {error:.0e} of float64"
    if error < _TOLERANCE:
        return Finding("tiny job", text)
    return Finding(
        "tiny job",
        f"The posterior of two chains differs from float64 by {error:.0e}.",
        "FAILED",
        remedy,
    )
